#!/usr/bin/env bash
# Runs a command beside a real single-node Slurm. Call it in a network namespace of its own.
set -euo pipefail
export PATH=$PATH:/usr/sbin SLURM_CONF=$PWD/slurm.conf
ip link set lo up
# Slurm resolves no address on a host that has only loopback.
ip link add here type veth peer name nowhere
ip address add 10.77.0.1/24 dev here
ip link set here up
mkdir spool state
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
trap 'scancel --user=root; kill $(jobs -p)' EXIT
for _ in $(seq 100); do
    [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ] && break
    sleep 0.2
done
"$@"
