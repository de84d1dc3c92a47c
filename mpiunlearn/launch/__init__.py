"""Start a run: open its folder, launch and supervise ranks, and wire each one up."""
