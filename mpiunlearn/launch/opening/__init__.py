"""Step 1: get the run folder ready for a new run, a resume or a branch."""
