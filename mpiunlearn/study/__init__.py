"""Methods by settings by seeds: train once, branch every method, audit each against its twin."""
