"""What the findings mean, and what to do about them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._core.one_address import Front
from ..._protocols import triton
from ..._transport.port import Port
from . import openai_advice
from .exam import OPENAI, UNAUTHORIZED, UNROUTED, Exam, Result
from .survey import Findings
from .terms import EXAMPLES, Advice, problem, some

_WRONG_NAME = r"Hostname Verification|not in peer cert|[Hh]ostname mismatch|IP address mismatch"
_OUR_CERTIFICATE = r"_ALERT_|the server refused the TLS connection|client certificate|SSL certificate"


def advise(exam: Exam, findings: Findings) -> list[Advice]:
    """Replicas that need the same advice share it."""
    shared: dict[Advice, list[str]] = {}
    for replica in findings.listed:
        for advice in (
            *_on_failure(exam, replica),
            *_on_cancelling(exam, replica),
            *openai_advice.on_replica(exam, replica),
        ):
            shared.setdefault(advice, []).append(replica.address)
    found = [advice._replace(replicas=tuple(addresses)) for advice, addresses in shared.items()]
    found += [
        *_on_target(exam, findings),
        *_on_versions(findings.listed),
        *openai_advice.on_fleet(exam, findings.listed),
    ]
    return sorted(found, key=lambda advice: advice.level != "problem")


def _on_target(exam: Exam, findings: Findings) -> Iterator[Advice]:
    target, listed = exam.session.runtime.target, findings.listed
    if findings.lookup_problem or not listed:
        yield problem(
            "lookup", f"The target gives no usable list of replicas: {findings.lookup_problem or 'it is empty'}"
        )
    is_heard = any(each.round_trip is not None for each in listed)
    if is_heard and target.front is Front.BALANCER:
        yield Advice("note", "behind-balancer", "Only the replica that the balancer chose for one connection was seen.")
    elif is_heard and target.front is Front.POSSIBLE and len(listed) == 1:
        yield Advice(
            "note",
            "one-address",
            "The target has one address. If that is a load balancer or a ClusterIP Service, calls are resent and "
            "spread, but not hedged, and only one server behind it was seen. Prefer a headless Service or a k8s:// "
            "target, or put lb:// before the address to say that several replicas are behind it.",
        )
    if is_heard and not exam.can_ask_about_model:
        text = f"{exam.protocol} cannot ask about a model, so only the server was checked. torchserve-http can."
        yield Advice("note", "model-not-checked", text)


def _on_failure(exam: Exam, replica: Result) -> Iterator[Advice]:
    if replica.state == "ready":
        return
    if mismatches := list(_on_port(exam, replica.port or Port())):
        yield from mismatches
    else:
        yield _on_tls(exam, replica) or openai_advice.on_state(exam, replica) or _on_state(exam, replica)


def _on_port(exam: Exam, port: Port) -> Iterator[Advice]:
    family = "torchserve" if exam.protocol.startswith("torchserve") else "v2"
    if port.has_tls and exam.tls is None:
        yield problem("tls-needed", "The port expects TLS. Add --tls or --ca here, and turn TLS on in the client.")
    if port.is_plain and exam.tls is not None:
        yield problem("tls-unexpected", "The port does not speak TLS. Turn TLS off, or use the port that has it.")
    if port.speaks_only_other(is_grpc=False) and exam.protocol == OPENAI:
        yield problem("grpc-port", "This is a gRPC port. OpenAI's protocol is served over HTTP, on another port.")
    elif port.speaks_only_other(is_grpc=False) and not exam.is_grpc:
        yield problem(
            "grpc-port",
            f"This is a gRPC port, used as HTTP. Use a gRPC client (--protocol {family}-grpc), or the HTTP port, "
            "which by default is 8000 for Triton and 8080 for KServe, MLServer and TorchServe.",
        )
    if port.speaks_only_other(is_grpc=True) and exam.is_grpc:
        yield problem(
            "http-port",
            f"This is an HTTP port, used as gRPC. Use an HTTP client (--protocol {family}-http), or the gRPC port, "
            "which by default is 8001 for Triton, 8081 for KServe and MLServer, and 7070 for TorchServe.",
        )


def _on_tls(exam: Exam, replica: Result) -> Advice | None:
    if exam.tls is None:
        return None
    if re.search(_WRONG_NAME, replica.error):
        text = "The server's certificate is for another name. Use that name in the target, or give it as --server-name."
        return problem("tls-name", text)
    if "CERTIFICATE_VERIFY_FAILED" in replica.error:
        text = "The server's certificate is not trusted, or has expired. Name the authority that signed it with --ca."
        return problem("tls-untrusted", text)
    if re.search(_OUR_CERTIFICATE, replica.error):
        text = "The server refuses us. It most likely wants a client certificate that it trusts: --cert and --key."
        return problem("tls-client", text)
    return None


def _on_state(exam: Exam, replica: Result) -> Advice:
    if replica.state == "not checked":
        return problem("not-checked", "There was no time left to check these. Raise --timeout.")
    if replica.state == "not ready" and replica.models == {} and exam.model:
        text = f"The model {exam.model!r} is not ready: it is loading, has failed to load, or has another name."
        return problem("model-not-ready", text)
    if replica.state == "not ready":
        return problem("not-ready", "The server is not ready: it is starting or stopping, or a model is not loaded.")
    if replica.other_protocol:
        text = f"The server does not speak {exam.protocol}. Use --protocol {replica.other_protocol}."
        return problem("wrong-protocol", text)
    if replica.status in UNAUTHORIZED or "Token Authorization failed" in replica.error:
        return problem(
            "unauthorized", "The server refuses the credentials. Give them as --header 'authorization: ...'."
        )
    if replica.status in UNROUTED:
        text = "Something answers, but not as a model server. Check the port, the base path and any proxy's routes."
        return problem("not-a-model-server", text)
    if replica.port is not None and not replica.port.is_open:
        text = "No connection can be made. Check that the server runs, the port, and any firewall or network policy."
        return problem("unreachable", text)
    if replica.state == "no answer" or replica.port == Port(is_open=True):
        text = "It takes connections and does not answer. It is frozen or busy, or a proxy with no server behind it."
        return problem("no-answer", text)
    return problem("error", "Its health check fails with the error shown.")


def _on_cancelling(exam: Exam, replica: Result) -> Iterator[Advice]:
    if exam.is_grpc and replica.server == "triton" and not triton.traits(replica.version).survives_cancel:
        fixed = ".".join(map(str, triton.FIRST_TO_SURVIVE_CANCEL))
        yield Advice(
            "note",
            "cancel-unsafe",
            f"Triton before {fixed} can crash when a cancellation crosses its reply. Hedges that lose are left to "
            "finish, but your own cancels and deadlines still reach it. Upgrade, and until then keep deadlines "
            "generous and leave Policy.cancel_losers unset.",
        )


def _on_versions(replicas: list[Result]) -> Iterator[Advice]:
    telling = {each.address: each.models for each in replicas if each.models is not None}
    holders: dict[str, dict[str, list[str]]] = {}
    for address, models in telling.items():
        for name, versions in models.items():
            holders.setdefault(name, {}).setdefault("+".join(versions), []).append(address)
    differing = [name for name, groups in holders.items() if len(groups) > 1]
    for name in differing[:EXAMPLES]:
        groups = "; ".join(f"{versions or 'no version'} on {some(where)}" for versions, where in holders[name].items())
        text = f"Replicas have different versions of {name!r}: {groups}."
        yield problem("model-versions", f"{text} A call that names no version may be answered by any of them.")
    if differing[EXAMPLES:]:
        yield problem("model-versions", f"Versions also differ for {some(differing[EXAMPLES:])}.")
    ready = {each.address for each in replicas if each.state == "ready"} & telling.keys()
    partial = [name for name, groups in holders.items() if ready.difference(*groups.values())]
    if partial and not any(each.takes_any_name for each in replicas):  # or else calls do not find them
        text = f"Only some replicas have {some(partial)}. Calls find those that do, which take all of that load."
        yield Advice("note", "models-differ", text)
