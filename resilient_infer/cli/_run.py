"""`resilient-infer run`: starts a program so that all of its Python processes are patched."""

from __future__ import annotations

import argparse
import os

from .. import _startup
from .._patch import patch
from .._settings import sources
from .._settings.terms import Redirect
from .._startup.hook import is_disabled
from . import _command, _script, _settings

USAGE = "%(prog)s [--config FILE] [--target OLD=NEW]... (script.py | -m module | command) [ARGS ...]"
_WITH_A_VALUE = ("--config", "--target")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _settings.add_config_argument(parser)
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        type=_redirect,
        metavar="OLD=NEW",
        help="use the target NEW wherever the program has the url OLD; may be repeated",
    )


def run(arguments: list[str], parser: argparse.ArgumentParser) -> int:
    ours, program = _split(arguments)
    options = parser.parse_args(ours)
    if not program or program == ["-m"]:
        parser.error("name a script, -m and a module, or a command")
    _settings.choose_file(options.config, parser)
    if options.target:
        sources.add_redirects(reversed(options.target))  # the last one wins, as with most commands
    if not is_disabled():  # which must let a program start even if its settings are broken
        _settings.checked(parser)
        _reach_children()
    if program[0] != "-m" and (command := _command.find(program[0])):
        _command.become(command, program, parser)
    patch()
    _script.run(program, parser)
    return 0


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own, whatever those look like."""
    at = 0
    while at < len(arguments) and (word := arguments[at]).startswith("-") and word != "-m":
        if word == "--":
            return arguments[:at], arguments[at + 1 :]
        if os.path.isfile(word):
            break
        at += 2 if word in _WITH_A_VALUE else 1
    return arguments[:at], arguments[at:]


def _redirect(text: str) -> Redirect:
    old, _, new = (part.strip() for part in text.partition("="))
    if not (old and new):
        raise argparse.ArgumentTypeError("it must be OLD=NEW, such as localhost:8001=k8s://triton.ml:grpc")
    return Redirect(old, new, "--target", os.getcwd())


def _reach_children() -> None:
    given = os.environ.get("PYTHONPATH", "")
    others = [each for each in given.split(os.pathsep) if each != _startup.FOLDER] if given else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_startup.FOLDER, *others])
