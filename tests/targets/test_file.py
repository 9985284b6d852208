"""`file://`, as editors, scripts and the kubelet write it."""

import os
from functools import partial
from types import SimpleNamespace

import pytest

from resilient_infer import InferenceError, Policy
from resilient_infer.discovery import _file
from resilient_infer.discovery._target import parse_url

from ..support.load import Load
from ..support.waiting import wait_until

OLD, NEW = "a:8001\nb:8001\n", "a:8001\nb:8001\nc:8001\n"


class Watched:
    """A file and its source, on a clock that moves only when the source sleeps."""

    def __init__(self, path):
        self.path, self.now, self._writes = path, 0.0, []
        self._source = parse_url(path.as_uri(), http=True).target.finder.source()

    def sleep(self, seconds):
        self.now += seconds
        while self._writes and self._writes[0][0] <= self.now:
            self.path.write_bytes(self._writes.pop(0)[1].encode())

    def poll(self, contents=None, later=()):
        """`later` holds pairs of a time and what the file holds from then on."""
        if contents is not None:
            self.path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        self.now, self._writes, published = 0.0, list(later), []
        self._source.follow(published.append, ())
        (listing,) = published
        return listing


@pytest.fixture
def file(tmp_path, monkeypatch):
    made = Watched(tmp_path / "replicas")
    clock = SimpleNamespace(monotonic=lambda: made.now, sleep=made.sleep, time=_file.time.time)
    monkeypatch.setattr(_file, "time", clock)
    return made


@pytest.mark.parametrize(
    "contents",
    [
        OLD.strip(),
        OLD.replace("\n", "\r\n").encode("utf-8-sig"),
        OLD.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{OLD}".encode("utf-16-be"),
        OLD.replace("\n", "\r"),
        "# café, me@example.test\n\n  b:8001\t# c:8001\n \nA:8001#new\n#d:8001\n".encode("cp1252"),
        "a:8001, b:8001,\n,,\na:8001\n",
        "a:8001 b:8001",
        '"a:8001";"b:8001"\t\n',
        "HTTP://a:8001/\nhttp://b:8001\n",
    ],
)
def test_every_way_of_saving_gives_the_same_addresses(file, contents):
    assert file.poll(contents).addresses == ("a:8001", "b:8001")


@pytest.mark.parametrize("length", [length for length in range(len(NEW)) if length != len(OLD)])
def test_a_file_that_is_caught_half_written_is_not_used(file, length):
    file.poll(OLD)
    pause = 0.15 if NEW[:length].endswith("\n") else 1.9
    assert file.poll(NEW[:length], later=[(pause, NEW)]).addresses == ("a:8001", "b:8001", "c:8001")


def test_nor_is_it_for_the_first_answer(file):
    assert file.poll("a:80", later=[(0.15, OLD)]).addresses == ("a:8001", "b:8001")


def test_an_old_or_unchanged_file_costs_no_wait(file):
    file.path.write_text(OLD.strip())
    os.utime(file.path, (0, 0))
    for _ in range(2):
        assert (file.poll().addresses, file.now) == (("a:8001", "b:8001"), 0)


@pytest.mark.parametrize(("contents", "addresses"), [("", ()), ("# none\n", ()), ("c:1", ("c:1",))])
def test_contents_that_last_are_believed(file, contents, addresses):
    file.poll(OLD)
    listing = file.poll(contents)
    assert (listing.addresses, listing.is_doubtful) == (addresses, False)


def test_a_file_that_never_rests_changes_nothing(file):
    listing = file.poll(OLD, later=[(step / 10, f"a:{step}\n") for step in range(1, 100)])
    assert (listing.addresses, listing.problem) == (None, f"{file.path} keeps changing")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b:http", "the port of 'b:http'"),
        ("address", "'address' has no port"),
        ("https://b:1", "pass ssl=True"),
        ("b:1/v", "cannot have a path"),
        ("http://me:sec#ret@b", "password"),
    ],
)
def test_a_bad_line_is_named(file, line, words):
    listing = file.poll(f"a:1\r\n\r\n{line}\r\n")
    assert (listing.addresses, listing.is_misconfigured) == (None, True)
    assert listing.problem.startswith(f"{file.path}, line 3: ")
    assert words in listing.problem


def test_what_is_no_list_is_refused(file):
    assert "too large" in file.poll(OLD * 100_000).problem
    file.path.unlink()
    file.path.mkdir()
    assert file.poll().is_misconfigured


def addresses_of(client):
    return {each.address for each in client.replicas()}


def test_calls_follow_a_config_map(clients, fleet, tmp_path):
    def project(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "replicas").write_text(text + "\n")
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    (tmp_path / "replicas").symlink_to("..data/replicas")
    project("..1", clients.url([fleet[0]]))
    client = clients.new((tmp_path / "replicas").as_uri())
    with Load(partial(clients.echo, client), callers=1) as load:
        load.wait_for(1)
        project("..2", clients.url([fleet[1], fleet[2]]))
        wait_until(lambda: fleet[1].executions and fleet[2].executions, "both new replicas are used")
    assert addresses_of(client) == set(clients.url([fleet[1], fleet[2]]).split(","))


def test_a_missing_file_is_waited_for_and_named(clients, fleet, tmp_path):
    path = tmp_path / "replicas"
    with pytest.raises(InferenceError, match=f"{path} does not exist"):
        clients.echo(clients.new(path.as_uri(), policy=Policy(max_wait=0.1)))
    with Load(partial(clients.echo, clients.new(path.as_uri(), deadline=50)), callers=1) as load:
        path.write_text(clients.url(fleet))
        load.wait_for(1)


def test_a_call_without_a_replica_is_told_of_the_bad_line(clients, tmp_path):
    (path := tmp_path / "replicas").write_text("# replicas\n127.0.0.1:grpc\n")
    with pytest.raises(InferenceError, match=f"{path}, line 2: the port of"):
        clients.echo(clients.new(path.as_uri(), policy=Policy(max_wait=0.1)))


@pytest.mark.parametrize("clients", ["grpc"], indirect=True)
def test_the_last_good_list_stands_and_the_problem_is_logged(clients, fleet, tmp_path, caplog):
    path = tmp_path / "replicas"
    path.write_text(clients.url(fleet))
    client = clients.new(path.as_uri())
    with Load(partial(clients.echo, client), callers=1) as load:
        load.wait_for(1)
        for spoil, words in ((partial(path.write_text, "a:b\n"), "line 1"), (path.unlink, "does not exist")):
            spoil()
            wait_until(lambda words=words: words in caplog.text, "the problem is logged")
            load.wait_for(5)
    assert addresses_of(client) == set(clients.url(fleet).split(","))
