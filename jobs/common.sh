# Sourced by every job script.
source "$MPIUNLEARN_JOBS/site.sh"
site_environment

# SLURM sends USR1 shortly before the wall time. The run then stops with a checkpoint, and the job
# goes back into the queue, where the same command resumes it. TERM stops it without a requeue,
# unless the job is being preempted: the run itself sees to that.
run_and_requeue() {
    local out_of_time=false pid code
    "$@" &
    pid=$!
    trap 'out_of_time=true; kill -TERM $pid' USR1
    trap 'kill -TERM $pid' TERM
    # A trapped signal ends `wait` early.
    while wait $pid; code=$?; kill -0 $pid 2>/dev/null; do :; done
    if $out_of_time && [ $code -ne 0 ] && [ $code -ne 2 ] && [ $code -ne 3 ]; then
        # One task of an array has the array's own id, which would requeue them all.
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    fi
    exit $code
}
