"""Every decision, and nothing else.

No module here opens a socket, starts a thread, reads a clock or uses global randomness. A `Call` is
told what happened and what time it is, and answers with the next attempt. Whatever else must be done
is left in `Cluster.effects`. The caller holds one lock per cluster while it decides, and none while it acts.
"""
