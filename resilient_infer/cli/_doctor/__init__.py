"""`resilient-infer doctor`: looks at a target as a client would, and says what is wrong. It runs no model."""

from __future__ import annotations

import argparse
import contextlib
import json
import time

from ..._native.headers import checked
from ..._native.http_options import HttpOptions
from ..._native.sessions import open_session
from ..._native.tls import Tls
from ...discovery._target import parse_url
from . import report, survey
from .advice import advise
from .exam import Exam

WATCH_EVERY = 2.0


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    try:
        exam = _prepare(options)
    except (ValueError, TypeError, OSError) as error:
        parser.error(str(error))
    shown = None
    with contextlib.closing(exam.session):
        while True:
            findings = survey.take(exam)
            document = report.document(exam, findings, advise(exam, findings))
            if (essence := report.essence(document)) != shown:
                shown = essence
                heading = f"--- {document['time']}\n" * options.watch
                print(json.dumps(document) if options.json else heading + report.text(document), flush=True)
            if not options.watch:
                return report.EXIT_STATUSES[document["status"]]
            time.sleep(WATCH_EVERY)


def _prepare(options: argparse.Namespace) -> Exam:
    if not 0 < options.timeout <= 3600:
        raise ValueError("--timeout must be above 0 and at most 3600 seconds")
    if options.model == "":
        raise ValueError("--model needs a name")
    if (options.cert is None) != (options.key is None):
        raise ValueError("--cert and --key must be given together")
    pairs = [header.partition(":") for header in options.header]
    if not all(colon for _, colon, _ in pairs):
        raise ValueError("--header must look like 'name: value'")
    headers = checked({name.strip(): value.strip() for name, _, value in pairs})
    target = options.target.strip()
    protocol = options.protocol or ("v2-http" if target.lower().startswith(("http://", "https://")) else "v2-grpc")
    given = Tls(ca=options.ca, certificate=options.cert, key=options.key, server_name=options.server_name)
    uses_tls = options.tls or given != Tls() or parse_url(target, http=not protocol.endswith("grpc")).tls
    tls = given if uses_tls else None
    session, codec = open_session(target, protocol, None, tls or False, None, None, HttpOptions())
    return Exam(session, codec, tls, headers, options.model or "", options.timeout)
