"""The `resilient-infer` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import _run, _settings


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="resilient-infer", description="Tools for resilient_infer.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('resilient-infer')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="break a small local fleet under load, with and without resilient_infer")
    doctor = commands.add_parser(
        "doctor",
        help="check a target's replicas and say what is wrong, without running a model",
        epilog="Exit status: 0 healthy, 1 degraded, 2 bad arguments or settings, 3 no replica is ready.",
    )
    _add_doctor_arguments(doctor)
    run = commands.add_parser(
        "run",
        help="run a program with tritonclient's clients replaced by ours",
        usage=_run.USAGE,
        allow_abbrev=False,
        epilog="RESILIENT_INFER_DISABLE=1 runs the program unchanged.",
    )
    _run.add_arguments(run)
    if given[:1] == ["run"]:
        return _run.run(given[1:], run)  # argparse would take the program's options for ours
    options = parser.parse_args(given)
    try:
        # The commands are slow to import, so that waits until the arguments have been checked.
        if options.command == "doctor":
            from . import _doctor

            return _doctor.run(options, doctor)
        from . import _demo

        return _demo.run()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would report that again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", help="as a client takes it: host:port, a list, dns:///, k8s://, file://, lb:// or unix:")
    add("--model", help="check this model, in place of the server as a whole")
    add(
        "--protocol",
        help="v2-grpc (the default), v2-http (the default for http:// and https://), kserve-v1, torchserve-grpc, "
        "torchserve-http, torchserve-management or openai (which is also recognised without this)",
    )
    add("--watch", action="store_true", help="keep checking, and report each change")
    add("--json", action="store_true", help="print each report as one line of JSON")
    add(
        "--timeout", type=float, default=5.0, metavar="SECONDS", help="for the lookup, and for each replica (default 5)"
    )
    add("--header", action="append", default=[], metavar="'NAME: VALUE'", help="send this with each request")
    _settings.add_config_argument(parser)
    add = parser.add_argument_group("TLS", "Any of these turns it on.").add_argument
    add("--tls", action="store_true", help="trust the usual authorities")
    add("--ca", metavar="PEM", help="trust these authorities")
    add("--cert", metavar="PEM", help="the client's certificate")
    add("--key", metavar="PEM", help="its key")
    add("--server-name", metavar="NAME", help="the name in the server's certificate, if not the target's")
