"""The settings that a command is given."""

from __future__ import annotations

import argparse

from .._settings import sources
from .._settings.terms import Settings


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the settings file, in place of RESILIENT_INFER_CONFIG")


def choose_file(given: str | None, parser: argparse.ArgumentParser) -> None:
    if given is not None and not given.strip():
        parser.error("--config needs the name of a file")
    if path := given or sources.file_path():
        sources.use_file(path)


def checked(parser: argparse.ArgumentParser) -> Settings:
    """Ends the command if any is bad, even a target that no client has asked for yet."""
    try:
        settings = sources.in_force()
        if settings.targets:
            from ..discovery._target import check_redirect  # slow to import

            for redirect in settings.targets:
                check_redirect(redirect)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: bad settings: {error}\n")
    return settings
