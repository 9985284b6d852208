"""Large jobs on real Triton."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from resilient_infer import AsyncClient, Client, Policy

from ..support.waiting import wait_until

pytestmark = pytest.mark.triton

EXAMPLES = Path(__file__).parents[2] / "examples"
# It may have 256 descriptors, and keeps `spare` of them free. It prints the failures, the replicas that were blamed,
# the warnings, and the reasons of calls that are made with no descriptor free and then with a few.
FEW_DESCRIPTORS = """
import asyncio, json, os, resource, sys
import numpy as np
from resilient_infer import AsyncClient, Client, InferenceError, events

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
target, grpc_target, spare, seen, held = *sys.argv[1:3], int(sys.argv[3]), [], []
events.subscribe(seen.append)
ROW = {"X": np.ones((1, 1), np.float32)}

def keep_free(count):
    try:
        while True:
            held.append(os.dup(0))
    except OSError:
        for _ in range(min(count, len(held))):
            os.close(held.pop())

def reason(call):
    try:
        call()
    except InferenceError as error:
        return error.reason.name

async def main():
    async with AsyncClient(target, "v2-http") as client:
        await client.infer("rows", ROW)
        # gRPC aborts if it has to start with no descriptor, and it stops when its last channel is closed.
        (keeps_grpc := Client(grpc_target.split(",")[0])).infer("rows", ROW)
        keep_free(spare)
        results = await asyncio.gather(*(client.infer("rows", ROW) for _ in range(1000)), return_exceptions=True)
        warnings = [str(each) for each in seen if isinstance(each, events.Waiting)]
        keep_free(0)
        http, grpc = Client(target.split(",")[1], "v2-http"), Client(grpc_target.split(",")[1])
        calls = [lambda: http.infer("rows", ROW), lambda: grpc.infer("rows", ROW)]
        reasons = list(map(reason, [*calls, http.is_ready]))
        keep_free(10)
        reasons += map(reason, calls)
    blamed = [str(each) for each in seen if isinstance(each, events.ReplicaChanged)]
    print(json.dumps([[repr(each) for each in results if not isinstance(each, dict)], blamed, warnings, reasons]))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["rows"]) as made:
        yield made


def target(replicas, kind="address"):
    return ",".join(getattr(each, kind) for each in replicas)


def row(number):
    return {"X": np.array([[number]], np.float32)}


def test_a_gather_longer_than_max_waiters_queues_behind_max_in_flight(replicas):
    async def main():
        async with AsyncClient(target(replicas), policy=Policy(max_in_flight=4, max_waiters=100)) as client:
            return await asyncio.gather(*(client.infer("rows", row(number)) for number in range(500)))

    assert [each["Y"].item() for each in asyncio.run(main())] == list(range(0, 1000, 2))


@pytest.mark.parametrize("spare", [256, 30])
def test_sockets_are_bounded_and_running_out_of_descriptors_is_reported_as_that(replicas, spare):
    command = [sys.executable, "-c", FEW_DESCRIPTORS, target(replicas, "http_address"), target(replicas), str(spare)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    failures, blamed, warnings, reasons = json.loads(done.stdout)
    assert (failures, blamed, reasons) == ([], [], ["NO_DESCRIPTORS"] * 3 + [None] * 2)
    assert ["run out of file descriptors" in each for each in warnings] == [True] * (spare == 30)


def test_the_example_goes_on_from_a_file_that_was_cut_off(replicas, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f'{{"X": [{number}]}}\r\n' for number in range(200)) + "\r\n", encoding="utf-8-sig")
    output.write_text("".join(f'{{"Y": [{2.0 * number}]}}\n' for number in range(70)) + '{"Y": [1')
    command = [sys.executable, EXAMPLES / "file_to_file.py", target(replicas), "rows", source, output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "5/5" in done.stderr, done.stderr
    assert [json.loads(line)["Y"] for line in output.read_text().splitlines()] == [[2 * each] for each in range(200)]
    assert sum(each.count("rows") for each in replicas) == 5


def test_map_through_a_rolling_restart(replicas):
    def restart():
        for replica, how in zip(replicas, (signal.SIGKILL, signal.SIGTERM), strict=True):
            wait_until(lambda: replica.count("rows") > 50, "it has work")  # noqa: B023
            replica.stop(how)
            replica.start().wait_ready().forget()

    def requests():
        for number in itertools.count():
            if not restarting.is_alive():
                return
            sent.append(number)
            yield row(number)

    restarting, sent = threading.Thread(target=restart), []
    restarting.start()
    with Client(target(replicas)) as client:
        got = [each["Y"].item() for each in client.map("rows", requests(), parameters={"seconds": "0.1"}, timeout=60)]
    assert got == [2 * each for each in sent] and len(got) > 100


def test_a_job_on_dask_through_the_death_of_a_replica(replicas):
    command = [sys.executable, EXAMPLES / "dask_batch.py", target(replicas), "rows"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        wait_until(lambda: replicas[0].count("rows") > 10 or job.poll() is not None, "the job runs")
        replicas[0].stop()
        before = replicas[1].count("rows")
        assert "all calls succeeded" in job.communicate()[0]
    assert replicas[1].count("rows") > before
