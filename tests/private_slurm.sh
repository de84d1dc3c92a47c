#!/bin/bash
# Run a command beside a private SLURM whose nodes are the two hosts of two_hosts.sh, and which ends with the command.
# Needs root, slurm-wlm, munge and iproute2.
set -euo pipefail
if [ ! -d /run/two-hosts ]; then
    exec "$(dirname "$0")/two_hosts.sh" "$0" "$@"
fi
state=/run/two-hosts/slurm
mkdir -p $state/{controller,first,second}
# Stand-in GPUs must be character devices.
ln -s /dev/null $state/gpu0
ln -s /dev/zero $state/gpu1
echo "Name=gpu File=$state/gpu[0-1]" >$state/gres.conf
echo "CgroupPlugin=cgroup/v1" >$state/cgroup.conf
cat >$state/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=first
SlurmUser=root
AuthInfo=socket=$state/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/%n.log
NodeName=first,second CPUs=32 Gres=gpu:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=test Nodes=ALL Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
CONF
export SLURM_CONF=$state/slurm.conf
(umask 077 && head -c 256 /dev/urandom >$state/munge.key)
munged --force --key-file=$state/munge.key --socket=$state/munge.socket --pid-file=$state/munge.pid \
    --log-file=$state/munge.log --seed-file=$state/munge.seed
slurmctld
slurmd
on-second slurmd
for _ in $(seq 60); do
    [ "$(sinfo -h -p test -o %t)" = idle ] && break
    sleep 0.5
done
"$@"
