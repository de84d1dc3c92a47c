#!/bin/bash
# One run on GPU nodes, a rank per client: jobs/submit gpu NODES CLIENTS CONFIG [KEY=VALUE ...] --out DIR
#SBATCH --job-name=mpiunlearn
#SBATCH --nodes=2
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=2
#SBATCH --gres=gpu:2
#SBATCH --no-kill
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
export MPIUNLEARN_JOBS="${MPIUNLEARN_JOBS:-$SLURM_SUBMIT_DIR/jobs}"
source "$MPIUNLEARN_JOBS/common.sh"
# The launcher starts one helper per node through srun, whose ranks need all of the node's share.
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
export SLURM_WHOLE=1 SLURM_CPU_BIND=none SLURM_KILL_BAD_EXIT=0
run_and_requeue mpiunlearn run "$@"
