#!/usr/bin/env bash
# Cuts or repairs a rail at one guest, from guest a.  Usage: cable.sh set_link|ip GUEST RAIL on|off
if [[ $4 == off ]]; then
    # Packets are lost for a moment before the port notices, so something is sure to be in flight when it does.
    rsh "$2" "tc qdisc replace dev $3 root netem limit 10000 loss 100%; sleep 0.7"
else
    rsh "$2" tc qdisc replace dev "$3" root netem limit 10000 loss 0%
fi
if [[ $1 == ip ]]; then
    exec rsh "$2" ip link set "$3" "$([[ $4 == on ]] && echo up || echo down)"
fi
echo "$2 $3 $4" >/run/rig/cable
while [[ -e /run/rig/cable ]]; do sleep 0.05; done
