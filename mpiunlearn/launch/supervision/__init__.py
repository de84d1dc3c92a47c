"""Step 4: watch the ranks, and launch them again when the job dies."""
