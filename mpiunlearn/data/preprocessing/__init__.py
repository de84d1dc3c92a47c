"""Step 3: decide, from the clients' surveys, how rows become a model's inputs."""
