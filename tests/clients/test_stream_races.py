"""Races on a stream, with the wire played by hand."""

import queue

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.terms import Kind
from resilient_infer._transport.base import Reply
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer._triton.stream import Stream
from resilient_infer._triton.stream_request import Response, StreamRequest
from resilient_infer.grpc._requests import open_session

from ..support.waiting import PATIENCE, wait_until

BROKEN = Reply("UNAVAILABLE", message="Stream removed (Socket closed)")


class Wires:
    """Requests are their own ids, and responses are passed undecoded."""

    def __init__(self, url):
        session = open_session(url, False, (None, None, None), None, None, None, Policy())
        self.sent, self.delivered = {}, queue.SimpleQueue()
        self.stream = Stream(session, tuple, None, self._open, lambda item: item, self.delivered.put, self._ask)

    def _ask(self, query, tell_if_decoupled):
        tell_if_decoupled(True)

    def _open(self, wire, headers):
        sent = self.sent

        class Duplex:
            def send(self, body, when_sent):
                sent[body] = wire

            finish = cancel = list

        return Duplex()

    def submit(self, name, model="m", sequence=None):
        self.stream.submit(TritonSpec(Kind.STREAM, model, sequence=sequence), name, name, name)

    def answer(self, name, payload=None, is_final=True):
        wait_until(lambda: name in self.sent, f"{name} is sent")
        self.sent[name].received(Response(name, is_final, "", payload or name))

    def next(self):
        delivery = self.delivered.get(timeout=PATIENCE)
        return delivery.failure.reason if delivery.failure else delivery.response.payload


@pytest.fixture
def wires(fleet):
    made = Wires(fleet[0].address)
    yield made
    made.stream.cancel()


def test_a_step_does_not_overtake_one_whose_loss_has_yet_to_be_reported(wires, monkeypatch):
    wires.submit("start", sequence=SequenceStep(1, True, False))
    wires.answer("start")
    wires.submit("second", sequence=SequenceStep(1, False, False))
    report = StreamRequest.report

    def report_late(request, attempt, reply):
        if request.id == "second":
            wires.submit("third", sequence=SequenceStep(1, False, False))
        report(request, attempt, reply)

    monkeypatch.setattr(StreamRequest, "report", report_late)
    wires.sent["second"].ended(BROKEN)
    assert [wires.next() for _ in range(3)] == ["start", Reason.SEQUENCE_LOST, Reason.SEQUENCE_LOST]
    assert "third" not in wires.sent


def test_answers_wait_for_a_request_that_was_sent_again_unless_their_model_is_decoupled(wires):
    wires.submit("refused", "other")
    wires.submit("one")
    wires.submit("two")
    wires.sent.pop("refused").received(Response("refused", True, "Exceeds maximum queue size", None))
    wires.answer("one")
    assert wires.delivered.empty()
    wires.answer("two", "part of two", is_final=False)
    wires.answer("two", "more of two", is_final=False)
    wires.answer("refused")
    assert [wires.next() for _ in range(4)] == ["one", "part of two", "more of two", "refused"]


def test_a_stream_that_is_cut_short_delivers_nothing_that_would_be_taken_for_an_earlier_answer(wires):
    wires.submit("refused")
    wires.submit("next")
    wires.sent.pop("refused").received(Response("refused", True, "Exceeds maximum queue size", None))
    wires.answer("next")
    wait_until(lambda: "refused" in wires.sent, "it has been sent again")
    wires.stream.cancel(Reason.DEADLINE)
    assert wires.next() is Reason.DEADLINE


def test_a_stream_that_is_rejected_as_a_whole_ends(wires):
    wires.submit("one")
    wires.sent["one"].ended(Reply("UNAUTHENTICATED", message="the token has expired"))
    assert (wires.next(), wires.stream.has_ended) == (Reason.CALLER_ERROR, True)


class Copied:
    """A request whose replica froze before it answered, so that it has attempts on two wire streams."""

    def __init__(self, wires, fleet):
        wires.submit("stuck")
        wires.submit("next")
        self.first = wires.sent["stuck"]
        next(replica for replica in fleet if replica.address == self.first.route.address).freeze()
        wait_until(lambda: self.first not in wires.sent.values(), "both have been copied")
        self.copy = wires.sent["stuck"]
        assert len(self.first.wanted) == 2, "the first attempts run on"


@pytest.fixture
def copied(fleet):
    wires = Wires(fleet.url)
    yield wires, Copied(wires, fleet)
    wires.stream.cancel()


@pytest.mark.parametrize("winner", ["first", "copy"])
def test_only_the_first_attempt_to_respond_is_heard(copied, winner):
    wires, attempts = copied
    won, lost = (attempts.first, attempts.copy) if winner == "first" else (attempts.copy, attempts.first)
    won.received(Response("stuck", False, "", "won 1"))
    for response in (Response("stuck", False, "", "lost 1"), Response("stuck", True, "", "lost 2")):
        lost.received(response)
    won.received(Response("stuck", True, "", "won 2"))
    wires.answer("next")
    attempts.first.received(Response("next", True, "", "next again"))
    assert [wires.next() for _ in range(3)] == ["won 1", "won 2", "next"]
    assert wires.delivered.empty()


def test_an_answer_to_a_later_request_waits_for_the_copy_of_an_earlier_one(copied):
    wires, attempts = copied
    attempts.first.received(Response("stuck", True, "Exceeds maximum queue size", None))
    attempts.first.received(Response("next", True, "", "next"))
    assert wires.delivered.empty()
    for name in [pending.owner.id for pending in attempts.copy.pending]:
        wires.answer(name)
    assert [wires.next() for _ in range(2)] == ["stuck", "next"]


def test_a_stream_that_is_cut_short_delivers_nothing_of_an_attempt_that_has_lost(copied):
    wires, attempts = copied
    attempts.copy.received(Response("stuck", False, "", "won"))
    attempts.first.received(Response("stuck", True, "", "lost"))
    wires.stream.cancel(Reason.DEADLINE)
    assert [wires.next() for _ in range(2)] == ["won", Reason.DEADLINE]


def test_a_request_does_not_join_a_copied_one_with_the_same_id(copied):
    wires, attempts = copied
    wires.submit("stuck")
    assert wires.sent["stuck"] not in (attempts.first, attempts.copy)
