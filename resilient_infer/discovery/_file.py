"""A file of addresses that something else keeps up to date."""

from __future__ import annotations

import codecs
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from .._core.terms import Listing
from ._address import Dialect, parse_listed
from ._source import Polled

POLL_EVERY = 0.5  # reading a small file costs microseconds
# A writer that does not rename leaves the file empty or cut off for a moment, so new contents must last this long.
SETTLE = 0.2
# A file that is empty or lacks a final newline may still be being written, as by `slow_command > file`.
SETTLE_IF_UNFINISHED = 2.0
SAMPLE_EVERY = 0.05  # a file that is rewritten often could look the same at both ends of the wait
# Stop waiting for the file to settle before the lookup would be taken for hung.
GIVE_UP_AFTER = 4.0
MAX_SIZE = 1 << 20  # tens of thousands of addresses

# A "#" within a password starts no comment. An error would then quote the first half of the password.
_COMMENT = re.compile(r"(^|\s)#.*|#(?!\S*@).*")
# Besides commas, kubectl and spreadsheets put these between addresses.
_BETWEEN_ADDRESSES = re.compile(r'[\s;"]+')


@dataclass(frozen=True, slots=True)
class AddressFile:
    path: str
    dialect: Dialect

    def source(self) -> Polled:
        return Polled(_Reader(self).poll)

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            return file.read(MAX_SIZE + 1)

    def parse(self, contents: bytes) -> Listing:
        if len(contents) > MAX_SIZE:
            return Listing(None, problem=f"{self.path} is too large to be a list of addresses", is_misconfigured=True)
        addresses: set[str] = set()
        for number, line in enumerate(re.split(r"\r\n?|\n", _decode(contents)), 1):
            try:
                addresses.update(parse_listed(_BETWEEN_ADDRESSES.split(_COMMENT.sub("", line)), self.dialect))
            except ValueError as error:
                return Listing(None, problem=f"{self.path}, line {number}: {error}", is_misconfigured=True)
        return Listing(tuple(sorted(addresses)), problem="" if addresses else f"{self.path} lists no address")


class _Reader:
    def __init__(self, file: AddressFile) -> None:
        self._file = file
        self._accepted: tuple[bytes, Listing] | None = None

    def poll(self, down: Collection[str]) -> Listing:
        try:
            return self._settled()
        except FileNotFoundError:
            return Listing((), problem=f"{self._file.path} does not exist", is_doubtful=True)
        except OSError as error:
            is_misconfigured = isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError)
            return Listing(
                None, problem=f"cannot read {self._file.path}: {error.strerror}", is_misconfigured=is_misconfigured
            )

    def _settled(self) -> Listing:
        began = since = time.monotonic()
        contents = self._file.read()
        # The first call should not wait for a file that was written long ago.
        if self._accepted is None and time.time() - os.stat(self._file.path).st_mtime > SETTLE_IF_UNFINISHED:
            since -= SETTLE
        while self._accepted is None or contents != self._accepted[0]:
            if time.monotonic() - began > GIVE_UP_AFTER:
                return Listing(None, problem=f"{self._file.path} keeps changing")
            is_doubted = self._accepted is not None and not _decode(contents).endswith(("\n", "\r"))
            has_lasted = time.monotonic() - since >= (SETTLE_IF_UNFINISHED if is_doubted else SETTLE)
            if not has_lasted:
                time.sleep(SAMPLE_EVERY)
            if (latest := self._file.read()) != contents:
                contents, since = latest, time.monotonic()
            elif has_lasted:
                self._accepted = contents, self._file.parse(contents)
        return self._accepted[1]


def _decode(contents: bytes) -> str:
    is_utf_16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    return contents.decode("utf-16" if is_utf_16 else "utf-8-sig", errors="replace")
