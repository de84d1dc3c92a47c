"""Step 2: find the launcher and the hosts, and place the clients on them."""
