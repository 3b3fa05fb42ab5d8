#!/usr/bin/env bash
# Puts this guest's rails as they start: r0 is 192.0.2.0/25 and r1 is 198.51.100.0/24, with a at .1 and b at .2.
# Usage: rails.sh [COMMAND...]. The commands, with $N for the guest's number, run before the RDMA devices are made.
set -eu
export N=$RIG_NUMBER
for device in /sys/class/infiniband/*; do
    [[ ! -e $device ]] || rdma link delete "${device##*/}"
done
ip -force -batch - <<LINKS
address flush dev r0 scope global
address flush dev r1 scope global
neighbour flush dev r0
neighbour flush dev r1
link set r0 mtu 9000 up
link set r1 mtu 9000 up
address add 192.0.2.$N/25 dev r0
address add 198.51.100.$N/24 dev r1
LINKS
for rail in r0 r1; do tc qdisc replace dev $rail root pfifo limit 10000; done
rails=(r0 r1)
eval "$*"
for number in "${!rails[@]}"; do rdma link add "$RIG_DEVICE$number" type "$RIG_DEVICE" netdev "${rails[number]}"; done
# There is no udev.
chmod 666 /dev/infiniband/*
