#!/usr/bin/env bash
# A remote shell for mpirun that stays on this machine, under another host name.  Usage: fake_host.sh HOST COMMAND...
while [[ $1 == -* ]]; do shift; done
exec unshare --uts sh -c "hostname \"\$0\"; ${*:2}" "$1"
