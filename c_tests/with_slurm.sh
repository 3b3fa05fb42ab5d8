#!/usr/bin/env bash
# Runs a command beside a Slurm of one node, named "one", whose files are in the current folder. It all runs in
# namespaces of its own, so it reaches no network and ends with the command.  Usage: with_slurm.sh COMMAND...
set -euo pipefail
[[ $$ == 1 ]] || exec unshare --net --uts --pid --mount-proc --kill-child "$0" "$@"
hostname one
ip link set lo up
# With only loopback, getaddrinfo gives Slurm no address at all.
ip link add v0 up type veth peer v1
ip link set v1 up
ip address add 192.0.2.1/24 dev v0
export SLURM_CONF=$PWD/slurm.conf
mkdir state spool
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=one(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmdParameters=config_overrides
NodeName=one NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=one Default=YES State=UP
CONF
/usr/sbin/slurmctld -D 2>slurmctld.log &
/usr/sbin/slurmd -D 2>slurmd.log &
for _ in {1..150}; do
    [[ $(sinfo -h -o %t 2>/dev/null) != idle ]] || { "$@"; exit; }
    sleep 0.2
done
cat slurmctld.log slurmd.log >&2
exit 1
