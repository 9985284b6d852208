"""The process's file descriptors, of which each socket takes one."""

from __future__ import annotations

import errno
import os
import sys
from math import inf

from .base import Reply

SHARE = 0.5  # that one target's sockets may take; the rest is for the program's own files and its other clients

_ALL_IN_USE = (errno.EMFILE, errno.ENFILE)


def most_sockets() -> float:
    if sys.platform == "win32":  # it has no such limit
        return inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return inf if limit == resource.RLIM_INFINITY else SHARE * limit


def ran_out(reply: Reply) -> bool:
    """Whether a failure to connect was for want of a descriptor. gRPC tells that only in the system's words."""
    if isinstance(reply.native, OSError):
        return reply.native.errno in _ALL_IN_USE
    return reply.status == "UNAVAILABLE" and os.strerror(errno.EMFILE) in reply.message
