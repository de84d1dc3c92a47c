#!/bin/bash
# A target of the Makefile on one GPU: jobs/submit papers|bench-gpu [NAME=VALUE ...]
#SBATCH --job-name=mpiunlearn-make
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
export MPIUNLEARN_JOBS="${MPIUNLEARN_JOBS:-$SLURM_SUBMIT_DIR/jobs}"
source "$MPIUNLEARN_JOBS/common.sh"
# A compute node may have no network, so `make setup` is left to the login node.
run_and_requeue make --directory "$MPIUNLEARN_JOBS/.." --assume-old setup PLACE="device=cuda ranks=1" "$@"
