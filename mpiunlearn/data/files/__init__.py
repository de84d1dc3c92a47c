"""Step 1: read users' files into raw rows."""
