"""How a rank computes the local steps of its clients. The plain executor is the reference for the others."""
