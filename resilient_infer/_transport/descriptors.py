"""The process's file descriptors, of which each socket takes one."""

from __future__ import annotations

import encodings.idna  # noqa: F401 (a lookup imports it when first used, by when no file may be left to read it)
import errno
import os
import socket
import sys
from math import inf

from .base import Reply

SHARE = 0.75  # that one target's sockets may take; the rest is for the program's own files and its other clients

_ALL_IN_USE = (errno.EMFILE, errno.ENFILE)


def most_sockets() -> float:
    if sys.platform == "win32":  # it has no such limit
        return inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return inf if limit == resource.RLIM_INFINITY else SHARE * limit


def ran_out(reply: Reply) -> bool:
    """Whether a failure to connect was for want of a descriptor. gRPC tells that only in the system's words."""
    if isinstance(reply.native, socket.gaierror):  # the resolver says only that it does not know the name
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno in _ALL_IN_USE
    if isinstance(reply.native, OSError):
        return reply.native.errno in _ALL_IN_USE
    return reply.status == "UNAVAILABLE" and os.strerror(errno.EMFILE) in reply.message
