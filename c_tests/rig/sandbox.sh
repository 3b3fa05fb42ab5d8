#!/usr/bin/env bash
# Runs a command through this guest's proxy, and in whole mode without the device files.
# Usage: sandbox.sh MODE_ON_A MODE_ON_B COMMAND... A mode is whole, bulk or direct.
mode=${*:RIG_NUMBER:1}
[[ $mode == direct ]] || export FERRULE_PROXY=/run/proxy.sock FERRULE_PROXY_MODE=$mode
[[ $mode == whole ]] || exec "${@:3}"
exec unshare --mount bash -c 'mount -t tmpfs hidden /dev/infiniband && exec "$@"' - "${@:3}"
