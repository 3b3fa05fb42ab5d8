#!/usr/bin/env bash
# Runs a rank with its own network namespace, PID namespace and host name. A cable leads to the bridge br0, where the
# launcher listens.  Usage: container.sh SHARED COMMAND...
# SHARED says what the ranks have in common: "shm" is /dev/shm, "session" is the session directory, or "nothing".
set -e
rank=$OMPI_COMM_WORLD_RANK
ip netns add "rank$rank"
ip link add "cable$rank" up master br0 type veth peer name eth0 netns "rank$rank"
ip -n "rank$rank" address add "192.0.2.$((rank + 2))/24" dev eth0
ip -n "rank$rank" link set eth0 up
ip -n "rank$rank" link set lo up
# Open MPI's own shared memory crashes if two ranks have the same PID, so each skips some.
setup="hostname rank$rank; for _ in $(seq -s ' ' "$rank"); do env true; done"
[[ $1 == shm ]] || setup+="; mount -t tmpfs none /dev/shm"
[[ $1 == session ]] || setup+="; mount -t tmpfs none $PMIX_SERVER_TMPDIR"
# The shell stays as process 1, which no signal from inside the namespace could kill.
exec nsenter --net="/run/netns/rank$rank" unshare --uts --pid --mount-proc --kill-child \
    sh -ec "$setup; \"\$@\"; exit" - "${@:2}"
