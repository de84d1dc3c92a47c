#!/bin/bash
# One run on one CPU node: jobs/submit cpu CONFIG [KEY=VALUE ...] --out DIR
#SBATCH --job-name=mpiunlearn
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
export MPIUNLEARN_JOBS="${MPIUNLEARN_JOBS:-$SLURM_SUBMIT_DIR/jobs}"
source "$MPIUNLEARN_JOBS/common.sh"
run_and_requeue mpiunlearn run "$@"
