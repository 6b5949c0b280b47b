#!/usr/bin/env bash
# in_slurm.sh DEBIAN COMMAND...: runs it beside a real single-node Slurm, whose packages are
# unpacked in DEBIAN. Call it in a network namespace of its own.
set -euo pipefail
debian=$1
shift
plugins=$(echo "$debian"/usr/lib/*/slurm-wlm)
export PATH=$debian/usr/bin:$PATH:/usr/sbin SLURM_CONF=$PWD/slurm.conf
export LD_LIBRARY_PATH=$plugins:${plugins%/*}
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
PluginDir=$plugins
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
"$debian"/usr/sbin/slurmctld-wlm -D >slurmctld.log 2>&1 &
"$debian"/usr/sbin/slurmd-wlm -D -d "$debian"/usr/sbin/slurmstepd-wlm >slurmd.log 2>&1 &
trap 'scancel --user=root; kill $(jobs -p)' EXIT
for _ in $(seq 100); do
    [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ] && break
    sleep 0.2
done
"$@"
