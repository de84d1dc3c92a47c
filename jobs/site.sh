# Your site's settings. This is the only file in jobs/ that you should need to edit.

# Passed to sbatch, and stronger than the #SBATCH lines of the scripts.
SITE_OPTIONS=()        # for every job:  (--account=myproject --time=12:00:00)
SITE_CPU_OPTIONS=()    # for CPU jobs:   (--partition=cpu --cpus-per-task=32)
SITE_GPU_OPTIONS=()    # for GPU jobs:   (--partition=gpu --gres=gpu:4)

# Runs at the start of each job, to put `mpiunlearn` and MPI on the PATH.
site_environment() {
    # module load mpich
    PATH="$MPIUNLEARN_JOBS/../.venv/bin:$PATH"
}
