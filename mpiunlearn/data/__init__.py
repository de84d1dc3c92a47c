"""Data sets, partitions and the backdoor marker, as numpy arrays."""
