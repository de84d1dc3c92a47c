"""Step 4: give each client its encoded samples."""
