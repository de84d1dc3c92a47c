"""Read what earlier releases stored as if this one had. No other module knows of formats 1 and 2."""
