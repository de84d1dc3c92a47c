"""Measurements against the retrained twin, made offline from checkpoints."""
