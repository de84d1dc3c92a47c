"""Step 3: what runs on each host."""
