"""Which protocol to examine a target in, when the user has named none."""

from __future__ import annotations

from ..._native.pasted import protocols_of
from ...discovery._target import parse_url, redirects_of
from . import survey
from .exam import OPENAI, Exam, Result
from .survey import Findings


def likely_protocols(target: str) -> list[str]:
    """The first is assumed, unless only the second is answered."""
    pasted = protocols_of(target)
    # TorchServe's route could also be a gateway's prefix.
    return pasted if pasted and "torchserve-http" not in pasted else [*pasted, *_by_spelling(target)][:2]


def _by_spelling(target: str) -> list[str]:
    spellings = [target, *(each.new for each in redirects_of(target, http=True))]
    usual = "v2-http" if any(each.lower().startswith(("http://", "https://")) for each in spellings) else "v2-grpc"
    try:
        base_path = parse_url(target, http=True).base_path
    except ValueError:  # it is for gRPC alone, or for no client
        return [usual]
    if usual == "v2-grpc" and base_path:  # gRPC has no paths
        return [OPENAI]
    return [OPENAI, usual] if base_path.endswith("/v1") else [usual, OPENAI]


def survey_in_turn(exams: list[Exam]) -> tuple[Exam, Findings]:
    first, *others = exams
    findings = survey.take(first)
    if not _is_understood(first, findings) and any(map(_speaks_http, findings.replicas)):
        for exam in others:
            if _is_understood(exam, second := survey.take(exam)):
                return exam, second
    return first, findings


def _is_understood(exam: Exam, findings: Findings) -> bool:
    if exam.protocol == OPENAI:
        return any(each.speaks_openai or each.has_openai_below for each in findings.replicas)
    # While it loads, llama.cpp says "not ready" on every path.
    return any(each.round_trip is not None and not each.speaks_openai for each in findings.replicas)


def _speaks_http(replica: Result) -> bool:
    return replica.port.speaks_http if replica.port else bool(replica.status) or replica.round_trip is not None
