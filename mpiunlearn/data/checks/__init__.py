"""Step 2: find what is almost surely a mistake in them."""
