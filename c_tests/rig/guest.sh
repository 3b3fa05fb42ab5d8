#!/usr/bin/env bash
# Process 1 of guests a and b. The launcher's traffic goes over ctl, and RDMA over the rails r0 and r1.
# Guest a runs the scripts that are named on its second serial port, and answers with each one's status.
export PATH=/run/rig:/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/tmp TMPDIR=/run/tmp
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
hostname "$RIG_NAME"
ulimit -l unlimited
ulimit -c 0
cd /run/tmp || exit
printf '127.0.0.1 localhost\n192.0.2.129 a\n192.0.2.130 b\n' >/run/hosts
echo 'hosts: files' >/run/nsswitch.conf
mount --bind /run/hosts /etc/hosts
mount --bind /run/nsswitch.conf /etc/nsswitch.conf
# Addresses then are there at once, and do not appear in the middle of a test.
echo 0 | tee /proc/sys/net/ipv6/conf/*/accept_dad >/dev/null
ip -batch - <<LINKS
link set lo up
link set eth0 name ctl up
link set eth1 name r0
link set eth2 name r1
address add 192.0.2.$((128 + RIG_NUMBER))/25 dev ctl
LINKS
rails.sh
rsh --serve &
[[ $RIG_NAME == b ]] && while :; do wait; done
until rsh b true 2>/dev/null; do sleep 0.2; done
exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3
while read -r script <&3; do
    bash "/run/rig/$script.sh" </dev/null >/run/out 2>/run/err 3>&-
    status=$?
    cp /run/out /run/err /run/rig/
    echo $status >&3
done
