"""Membership, flooding, timeouts and the schedule. Nothing here has a clock, MPI or tensors.

A *tick* is a round of any kind. Neighbours swap one frame per tick, so news that rides ahead of
the frames moves at least a hop a tick. What the rest follows from:

1. The ledger only grows, and merging is commutative and idempotent.
2. The timeline is a pure function of the script and the ledger.
3. A notice changes what clients compute only from its `start` on.
4. Whoever hears a notice too late for that start reissues it with a later one.
5. A request that was under way when a notice arose is served again, together with it.
6. The timeline never reads data. A builder that finds it unfit for the method says so in a notice.
"""
