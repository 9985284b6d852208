"""Tells a command from a Python script, and lets it take the place of this process."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
from typing import NoReturn

_OF_PYTHON = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_HEAD = 256  # bytes; as much of a "#!" line as Linux reads


def find(name: str) -> str | None:
    """The file to execute. None for what this interpreter should run, and for what is not there."""
    if os.path.isfile(name):
        if not (os.access(name, os.X_OK) or name.endswith(_OF_PYTHON)) and (command := shutil.which(name)):
            return command  # a project may have a file named as its server is
        return os.path.abspath(name) if _is_command(name) else None
    if os.path.isdir(name):
        is_program = any(os.path.exists(os.path.join(name, f"__main__{end}")) for end in (".py", ".pyc"))
        return None if is_program else shutil.which(name)  # a project may have a folder named as its server is
    return None if os.path.exists(name) else shutil.which(name)


def _is_command(path: str) -> bool:
    if path.endswith(_OF_PYTHON):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return True  # a program can be executable and not readable; if it is neither, exec says so
    if not head.startswith(b"#!"):
        return b"\0" in head or path.endswith(".sh")
    line = os.fsdecode(head[2:].partition(b"\n")[0]).strip()
    # What an environment has installed beside its interpreter needs that interpreter.
    is_installed = os.path.dirname(line.partition(" ")[0]) == os.path.dirname(os.path.abspath(path))
    return not any("python" in os.path.basename(word) for word in line.split()) or is_installed


def become(path: str, arguments: list[str], parser: argparse.ArgumentParser) -> NoReturn:
    """Signals and the exit status are then the program's own."""
    # Python ignores these two, and the program would inherit that.
    ignored = [getattr(signal, name) for name in ("SIGPIPE", "SIGXFSZ") if hasattr(signal, name)]
    for each in ignored:
        signal.signal(each, signal.SIG_DFL)
    # Python finds its environment by the name that it is called by, and a bare name means one on PATH.
    name = arguments[0] if shutil.which(arguments[0]) == path else path
    try:
        os.execv(path, [name, *arguments[1:]])
    except OSError as error:
        hint = "A script must be executable, and begin with a #! line that names its interpreter"
        parser.error(f"{arguments[0]!r} cannot be run: {error.strerror}. {hint}")
