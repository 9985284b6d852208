"""`resilient-infer doctor`: looks at a target as a client would, and says what is wrong. It runs no model."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import time

from ..._native.headers import checked
from ..._native.http_options import HttpOptions
from ..._native.sessions import open_session
from ..._native.tls import Tls
from ..._settings.terms import Settings
from ..._settings.variables import CONFIG
from ...discovery._target import parse_url, redirects_of
from .. import _settings
from . import choice, report, settings
from .advice import advise
from .exam import ALL_PROTOCOLS, OPENAI, Exam
from .native_exam import NativeExam
from .openai_exam import OpenAiExam, open_openai

WATCH_EVERY = 2.0


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    with contextlib.ExitStack() as stack:
        stack.callback(_restore_file, os.environ.get(CONFIG))
        _settings.choose_file(options.config, parser)
        in_force = _settings.checked(parser)
        exams = []
        try:
            for protocol in [options.protocol] if options.protocol else choice.likely_protocols(options.target.strip()):
                exams.append(_prepare(options, protocol))
                stack.callback(exams[-1].session.close)
        except (ValueError, TypeError, OSError) as error:
            parser.error(str(error))
        return _report(options, exams, in_force)


def _restore_file(earlier: str | None) -> None:
    os.environ.pop(CONFIG, None)
    if earlier is not None:
        os.environ[CONFIG] = earlier


def _report(options: argparse.Namespace, exams: list[Exam], in_force: Settings) -> int:
    shown, first = None, exams[0]
    applied = redirects_of(options.target, http=not first.is_grpc, tls=first.tls is not None)
    while True:
        exam, findings = choice.survey_in_turn(exams)
        if exam is not exams[0]:
            exams = [exam]
        document = report.document(exam, findings, advise(exam, findings), settings.document(in_force, applied))
        if (essence := report.essence(document)) != shown:
            shown = essence
            heading = f"--- {document['time']}\n" * options.watch
            print(json.dumps(document) if options.json else heading + report.text(document), flush=True)
        if not options.watch:
            return report.EXIT_STATUSES[document["status"]]
        time.sleep(WATCH_EVERY)


def _prepare(options: argparse.Namespace, protocol: str) -> Exam:
    if protocol not in ALL_PROTOCOLS:
        raise ValueError(f"protocol must be one of {', '.join(map(repr, ALL_PROTOCOLS))}, not {protocol!r}")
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
    given = Tls(ca=options.ca, certificate=options.cert, key=options.key, server_name=options.server_name)
    uses_tls = options.tls or given != Tls() or parse_url(target, http=not ALL_PROTOCOLS[protocol]().is_grpc).tls
    tls = given if uses_tls else None
    if protocol == OPENAI:
        session, base_url = open_openai(target, tls)
        return OpenAiExam(session, protocol, tls, headers, options.model or "", options.timeout, base_url)
    session, codec = open_session(target, protocol, None, tls or False, None, None, HttpOptions())
    return NativeExam(session, protocol, tls, headers, options.model or "", options.timeout, codec)
