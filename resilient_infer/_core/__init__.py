"""Every decision, and nothing else. docs/architecture.md follows one call through these modules.

No module here opens a socket, starts a thread, reads a clock or uses global randomness. A `Call` is told what
happened and what time it is, and answers with the next attempt. Whatever else must be done is left in
`Cluster.effects`. The runtime holds one lock for each cluster while the core decides, and none while it acts.

Each field is written only by the module that defines it. Other modules read it, or call a method.
"""
