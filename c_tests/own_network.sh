#!/usr/bin/env bash
# A remote shell for mpirun that enters the network namespace of that name.  Usage: own_network.sh HOST COMMAND...
while [[ $1 == -* ]]; do shift; done
exec nsenter --net="/run/netns/$1" unshare --uts sh -c "hostname \"\$0\"; ${*:2}" "$1"
