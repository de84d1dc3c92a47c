#!/bin/bash
# The report on a run or a study: sbatch jobs/report.sbatch DIR
#SBATCH --job-name=mpiunlearn-report
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
export MPIUNLEARN_JOBS="${MPIUNLEARN_JOBS:-$SLURM_SUBMIT_DIR/jobs}"
source "$MPIUNLEARN_JOBS/common.sh"
mpiunlearn report "$@"
