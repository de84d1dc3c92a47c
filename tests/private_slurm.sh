#!/bin/bash
# Run a command beside a private one-node SLURM. Needs root, slurm-wlm, munge and iproute2.
# It has its own network, with loopback only, and its own processes, which all end with the command.
set -euo pipefail
if [ $$ -ne 1 ]; then
    exec unshare --net --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
ip link set lo up
# Without a second address, SLURM cannot resolve 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs tmpfs /run
state=/run/slurm-test host=$(hostname -s)
mkdir -p $state/{controller,node}
for gpu in 0 1; do ln -s "$([ $gpu = 0 ] && echo /dev/null || echo /dev/zero)" $state/gpu$gpu; done
echo "Name=gpu File=$state/gpu[0-1]" >$state/gres.conf
echo "CgroupPlugin=cgroup/v1" >$state/cgroup.conf
cat >$state/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/node.log
NodeName=$host NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
export SLURM_CONF=$state/slurm.conf
(umask 077 && head -c 256 /dev/urandom >$state/munge.key)
munged --force --key-file=$state/munge.key --socket=$state/munge.socket --pid-file=$state/munge.pid \
    --log-file=$state/munge.log --seed-file=$state/munge.seed
slurmctld
slurmd
for _ in $(seq 60); do
    [ "$(sinfo -h -o %t)" = idle ] && break
    sleep 0.5
done
"$@"
