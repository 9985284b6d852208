"""The findings as a JSON document, and that document as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from datetime import datetime
from typing import Any

from ..._core.events import brief
from . import settings
from .exam import OPENAI, Exam, Result
from .survey import Findings
from .terms import Advice, some

EXIT_STATUSES = {"healthy": 0, "degraded": 1, "down": 3}  # 2 is for bad arguments
MAX_ROWS = 40
MAX_ERROR = 300  # characters
WIDTH = 100
# A Triton whose Python workers have all died is still live and ready, and lists its models as ready. Its statistics
# only count failures since it started, those of bad requests among them. So nothing short of a call would show it.
NOT_CHECKED = (
    'whether calls succeed. No model was run, so "ready" is only what a replica says of itself, and Triton says it '
    "even when a model's Python workers are dead."
)

Document = dict[str, Any]


def document(exam: Exam, findings: Findings, advice: list[Advice], in_force: Document) -> Document:
    can_serve = any(each.state == "ready" for each in findings.replicas)
    has_problem = any(each.level == "problem" for each in advice)
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "target": exam.session.runtime.target.label,
        "protocol": exam.protocol,
        "tls": exam.tls is not None,
        "model": exam.model or None,
        "status": "down" if not can_serve else "degraded" if has_problem else "healthy",
        "replicas": [_replica(exam, each) for each in findings.replicas],
        "advice": [each._asdict() for each in advice],
        "settings": in_force,
        "not_checked": NOT_CHECKED,
    }


def _replica(exam: Exam, result: Result) -> Document:
    return {
        "address": result.address,
        "state": result.state,
        "server": result.server or None,
        "version": result.version or None,
        "round_trip": result.round_trip,
        "models": result.models,
        "error": result.error or None,
    } | ({"cut_streams": result.cut_streams} if exam.protocol == OPENAI else {})


def essence(document: Document) -> object:
    """The parts of a report that must change for it to be printed again."""
    replicas = [each | {"round_trip": None, "error": None} for each in document["replicas"]]
    return replicas, document["advice"]


def text(document: Document) -> str:
    replicas, count = document["replicas"], len(document["replicas"])
    how = document["protocol"] + " with TLS" * document["tls"]
    lines = [f"{brief(document['target'])} ({how}) resolves to {count} address{'es' * (count != 1)}."]
    if replicas:
        lines += ["", *_table(replicas)]
    lines += ["", *settings.lines(document["settings"])]
    for each in document["advice"]:
        where = f" ({some(each['replicas'])})" if each["replicas"] else ""
        lines += _paragraph(f"{each['level'].capitalize()}{where}: {each['text']}")
    if document["status"] != "down":
        lines += _paragraph(f"Not checked: {document['not_checked']}")
    states = ", ".join(f"{number} {state}" for state, number in Counter(each["state"] for each in replicas).items())
    lines += ["", f"{document['status'].capitalize()}: {states or 'no replicas'}."]
    # The text quotes servers, whose control characters must not reach the terminal.
    return "\n".join("".join(each if each.isprintable() else "?" for each in line) for line in lines)


def _paragraph(words: str) -> list[str]:
    return ["", *textwrap.wrap(words, WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)]


def _table(replicas: list[Document]) -> list[str]:
    shown = sorted(replicas, key=lambda each: each["state"] == "ready")[:MAX_ROWS]
    rows = [["REPLICA", "STATE", "SERVER", "ROUND TRIP", "MODELS"], *map(_row, shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, error in zip(rows, [None, *(each["error"] for each in shown)], strict=True):
        lines.append("  ".join(map(str.ljust, row, widths)).rstrip())
        if error:
            lines.append(f"  {' '.join(error.split())[:MAX_ERROR]}")
    if len(replicas) > MAX_ROWS:
        lines.append(f"... and {len(replicas) - MAX_ROWS} more, which --json lists")
    return lines


def _row(replica: Document) -> list[str]:
    server = " ".join(filter(None, (replica["server"], replica["version"])))
    round_trip = "" if replica["round_trip"] is None else f"{replica['round_trip'] * 1000:.1f} ms"
    models = [f"{name}/{'+'.join(versions)}".rstrip("/") for name, versions in (replica["models"] or {}).items()]
    return [cell or "-" for cell in (replica["address"], replica["state"], server, round_trip, some(models))]
