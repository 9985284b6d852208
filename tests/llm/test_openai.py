"""`resilient_infer.openai` beside the official classes."""

import asyncio
import json
import subprocess
import sys

import httpx
import openai
import pytest

from resilient_infer import Policy, Transport
from resilient_infer.openai import AsyncOpenAI, OpenAI

from ..support.raw_http import raw_http
from .scripted import MESSAGES, Script, after, replicas

WORDS = ["One", " two", " three"]
LISTING = {"object": "list", "data": []}


def sync_chat(**options):
    with OpenAI(api_key="none", **options) as llm:
        chunks = llm.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        return "".join(each.choices[0].delta.content or "" for each in chunks)


def async_chat(**options):
    async def main():
        async with AsyncOpenAI(api_key="none", **options) as llm:
            chunks = await llm.chat.completions.create(model="m", messages=MESSAGES, stream=True)
            return "".join([each.choices[0].delta.content or "" async for each in chunks])

    return asyncio.run(main())


@pytest.fixture(params=[sync_chat, async_chat])
def chat(request):
    return request.param


@pytest.fixture
def seen():
    """Yields the addresses of two servers, and the Host, path and port of each request but for probes."""
    requests = []

    def handle(exchange):
        if "X-Stainless-Lang" in exchange.headers:
            requests.append((exchange.headers["Host"], exchange.path, exchange.server.server_port))
        exchange.reply(200, LISTING, {"Content-Type": "application/json"})

    with raw_http(handle, 2) as target:
        yield target.split(","), requests


@pytest.mark.parametrize(
    "form", ["{0},{1}/v1", "{0}, {1}", "http://{0}/v1,http://{1}/v1/", "http://{0}/v1", "lb://{0}"]
)
def test_a_stream_is_resumed_whatever_the_form_of_base_url(chat, form):
    with replicas(Script(WORDS, faults=[after(2)])) as target:
        assert chat(base_url=form.format(*target.split(","))) == "One two three"


def test_a_list_a_file_and_the_environment_name_replicas_too(chat, tmp_path, monkeypatch):
    with replicas(Script(WORDS)) as target:
        (tmp_path / "replicas").write_text(target.replace(",", "\n"))
        monkeypatch.setenv("OPENAI_BASE_URL", f"{target}/v1")
        for base_url in (target.split(","), f"file://{tmp_path}/replicas", None):
            assert chat(base_url=base_url) == "One two three"


def test_a_cut_raises_the_sdks_error_and_says_how_much_was_delivered(chat):
    with replicas(Script(WORDS, faults=[after(3)])) as target, pytest.raises(openai.APIConnectionError) as caught:
        chat(base_url=target, policy=Policy(resume_streams=False))
    assert "cut after 7 characters" in str(caught.value)


def test_an_error_reply_raises_what_the_sdk_does_with_none_of_its_retries(chat):
    script = Script(WORDS, faults=[lambda exchange, _: exchange.reply(500, {"error": {"message": "no"}})] * 9)
    with replicas(script) as target, pytest.raises(openai.InternalServerError, match="no"):
        chat(base_url=target, policy=Policy(idempotent=False))
    assert len(script.requests) == 1


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, None])
@pytest.mark.parametrize("path", ["/chat/completions", "/responses", "/files"])
def test_what_the_official_class_retries_at_one_url_is_retried(path, status):
    faults = [lambda each: each.reply(status, {"error": {"message": "not now"}}) if status else each.cut()]

    def handle(exchange):
        exchange.read()
        (faults.pop() if faults and exchange.command == "POST" else lambda each: each.reply(200, LISTING))(exchange)

    with raw_http(handle) as address, OpenAI(base_url=f"http://{address}/v1", api_key="none") as llm:
        assert json.loads(llm.post(path, cast_to=str, body={"model": "m", "messages": MESSAGES})) == LISTING
    assert not faults


def test_a_servers_own_503_is_not_waited_out(chat):
    script = Script(WORDS, faults=[lambda exchange, _: exchange.reply(503, {"error": {"message": "overloaded"}})] * 9)
    with replicas(script, 1) as target, pytest.raises(openai.InternalServerError, match="overloaded"):
        chat(base_url=f"http://{target}/v1")
    assert len(script.requests) == Policy().max_attempts


def test_a_host_in_no_proxy_is_still_ours(chat, monkeypatch):
    with replicas(Script(WORDS, faults=[after(2)]), 1) as target:
        host = target.replace("127.0.0.1", "localhost")
        monkeypatch.setenv("no_proxy", host)
        assert chat(base_url=f"http://{host}/v1") == "One two three"


def test_each_replica_is_sent_its_own_name(seen):
    addresses, requests = seen
    with OpenAI(base_url=f"{','.join(addresses)}/openai/v1", api_key="none") as llm:
        for _ in range(4):
            llm.models.list()
    assert {(host, path) for host, path, _ in requests} == {(each, "/openai/v1/models") for each in addresses}


@pytest.mark.parametrize("form", ["http://{}/v1", "http://{}", "http://user:secret@{}/a/b/", "HTTP://{}/v1"])
def test_one_url_works_as_in_the_official_class(seen, form):
    (address, _), requests = seen
    for kind in (openai.OpenAI, OpenAI):
        with kind(base_url=form.format(address), api_key="none", default_query={"version": "1"}) as llm:
            assert llm.models.list().data == []
            requests.append(str(llm.base_url))
    assert requests[:2] == requests[2:]


def test_one_url_follows_the_environments_proxy(seen, monkeypatch):
    (proxy, _), requests = seen
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{proxy}")
    with OpenAI(base_url="http://127.0.0.1:1/v1", api_key="none") as llm:
        llm.models.list()
    assert requests[0][:2] == ("127.0.0.1:1", "http://127.0.0.1:1/v1/models")


def test_a_redirect_to_another_host_goes_there(seen):
    (elsewhere, _), requests = seen
    moved = {"Location": f"http://{elsewhere}/moved"}
    with raw_http(lambda each: each.reply(307, b"", moved), 2) as target, OpenAI(base_url=target, api_key="k") as llm:
        assert llm.models.list().data == []
    assert requests[0][:2] == (elsewhere, "/moved")


def test_a_copy_keeps_the_replicas_unless_it_is_given_others(seen):
    (first, second), requests = seen
    with OpenAI(base_url=f"{first}/v1", api_key="none") as llm:
        llm.with_options(timeout=30).models.list()
        with llm.copy(base_url=f"{second}/v1") as other:
            other.models.list()
        assert isinstance(other, OpenAI) and isinstance(other, openai.OpenAI)
        assert llm.max_retries == other.max_retries == 0
    assert [host for host, _, _ in requests] == [first, second]


def test_without_a_base_url_or_with_an_http_client_it_is_the_official_class(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with openai.OpenAI(api_key="none") as theirs, OpenAI(api_key="none") as ours, httpx.Client() as http:
        assert (ours.base_url, ours.max_retries, ours.timeout) == (theirs.base_url, theirs.max_retries, theirs.timeout)
        assert OpenAI(api_key="none", base_url="http://127.0.0.1:1", http_client=http).max_retries == theirs.max_retries
        with pytest.raises(ValueError, match="http_client is used as it is"):
            OpenAI(api_key="none", base_url="a:1,b:1/v1", http_client=http)
    with pytest.raises(ValueError, match="need a base_url"):
        OpenAI(api_key="none", policy=Policy())
    with pytest.raises(ValueError, match="port"):
        OpenAI(api_key="none", base_url="a:1,b:x/v1")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_class_resumes_over_our_transport():
    with replicas(Script(WORDS, faults=[after(2)])) as target, httpx.Client(transport=Transport(target)) as http:
        llm = openai.OpenAI(base_url="http://llm/v1", api_key="none", http_client=http)
        chunks = llm.completions.create(model="m", prompt="Question:", stream=True)
        assert "".join(each.choices[0].text for each in chunks) == "One two three"


def test_without_the_sdk_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['openai'] = None; from resilient_infer import Transport; import resilient_infer.openai"
    )
    assert (
        "resilient-infer[openai]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
