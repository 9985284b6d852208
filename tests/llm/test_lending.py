"""A sync caller reads the socket itself while it waits, and is freed and relieved as if a thread did."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from resilient_infer import Transport
from resilient_infer._runtime import lending

from ..support.waiting import PATIENCE, wait_until
from .scripted import CHAT, Heard, Script, after, replicas, request as chat_request, unbroken

WORDS = ["One", " two", " three"]


@pytest.fixture
def is_reading(monkeypatch):
    """Set once a caller has begun a read of its own."""
    event, read = threading.Event(), lending.Loan.read
    monkeypatch.setattr(lending.Loan, "read", lambda loan: event.set() or read(loan))
    return event


def silent_until_closed(closed):
    return Script(WORDS, faults=[after(2, lambda exchange, _: exchange.rfile.read(1) or closed.set())])


def test_closing_the_client_frees_it(is_reading):
    with replicas(silent_until_closed(closed := threading.Event())) as target, ThreadPoolExecutor() as pool:
        with httpx.Client(transport=Transport(target), base_url="http://llm", timeout=None) as http:
            call = pool.submit(http.post, CHAT, json=chat_request())
            assert is_reading.wait(PATIENCE)
        assert isinstance(call.exception(PATIENCE), httpx.ReadError)
        assert closed.wait(PATIENCE)


def test_ctrl_c_frees_it_and_closes_the_connection(is_reading, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        assert is_reading.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with (
        replicas(silent_until_closed(closed := threading.Event())) as target,
        httpx.Client(transport=Transport(target), base_url="http://llm", timeout=5) as http,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            http.post(CHAT, json=chat_request())
        assert closed.wait(PATIENCE)


def test_a_cut_is_mended_while_the_caller_is_away(monkeypatch):
    monkeypatch.setattr(lending, "RECALL_AFTER", 0.01)
    away, heard = threading.Event(), Heard()
    script = Script(WORDS, faults=[after(2, lambda exchange, _: away.wait(PATIENCE) and exchange.cut())])
    with (
        replicas(script) as target,
        httpx.Client(transport=Transport(target), base_url="http://llm") as http,
        http.stream("POST", CHAT, json=chat_request()) as response,
    ):
        heard.raw = next(pieces := response.iter_bytes())
        away.set()
        wait_until(lambda: len(script.requests) == 2, "another replica is asked")
        heard.raw += b"".join(pieces)
    assert heard.summary == unbroken(script).summary
