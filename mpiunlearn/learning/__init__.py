"""What a client learns with: its `ClientState`, and the `Task`, `Algorithm` and `Executor` that work on it."""
