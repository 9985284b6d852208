"""Lets a caller that waits for a stream's next item read it from the socket itself.

Otherwise each item wakes the attempt's thread and then the caller's, which adds a tenth to the CPU that a token costs.
The attempt's thread still connects, ends the attempt, and reads for a caller that stays away.
"""

from __future__ import annotations

import threading

from .._transport.base import Reply
from .._transport.streamed import Read

# Nobody listens while the caller is away, so twice this must be less than the gap that counts as a stall.
RECALL_AFTER = 1.0


class Loan:
    def __init__(self, read: Read) -> None:
        self._read: Read | None = read
        self._reading, self._over = threading.Lock(), threading.Event()
        self._was_used = False
        self._ending: Reply | None = None

    def read(self) -> bool:
        """For the caller. False if the loan is over."""
        with self._reading:
            if (read := self._read) is None:
                return False
            self._read, self._was_used = None, True
            try:
                self._ending = read()
                self._read = read if self._ending is None else None
            except Exception as error:
                self._ending = Reply("", raised=error)
            finally:
                if self._read is None:
                    self._over.set()
        return True

    def recall(self) -> None:
        self._over.set()

    def wait(self) -> Reply | None:
        """For the attempt's thread. Returns how the exchange has ended, or None if that thread is to read on."""
        while not self._over.wait(RECALL_AFTER) and (self._was_used or self._reading.locked()):
            self._was_used = False
        with self._reading:
            self._read = None
            return self._ending
