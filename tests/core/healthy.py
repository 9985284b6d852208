"""Healthy servers of several kinds, and workloads for them, run through our core and through plain round robin."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from math import inf
from random import Random
from types import SimpleNamespace

from resilient_infer._core.one_address import Front
from resilient_infer._core.probing import PROBE_TIMEOUT
from resilient_infer._core.terms import Finding, ProbeResult, Server, Wire

from .world import HTTP, NETWORK, SUCCESS, World

LONGEST_COST = 60.0
CALL_SECONDS = 2500  # the most work in a run, since the core ticks ten times a second for as long as a call lasts


class Clock:
    """One queue of events for all processes and servers."""

    def __init__(self):
        self.now, self._events, self._order = 0.0, [], itertools.count()

    def at(self, when, action):
        heapq.heappush(self._events, (when, next(self._order), action))

    def after(self, delay, action):
        self.at(self.now + delay, action)

    def run(self):
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


class Queue:
    """Workers take requests in order. Whatever arrives is run, even if its caller has gone."""

    traits = Server(survives_cancel=False, answers_while_busy=True)
    batch = 1

    def __init__(self, clock, workers):
        self.clock, self.idle, self.waiting, self.executions = clock, workers, deque(), 0

    def submit(self, cost, done):
        self.executions += 1
        self.waiting.append((cost, done))
        self._start()

    def _start(self):
        if self.idle and self.waiting:
            self.idle -= 1
            taken = [self.waiting.popleft() for _ in range(min(self.batch, len(self.waiting)))]
            self.clock.after(max(cost for cost, _ in taken), partial(self._finish, taken))

    def _finish(self, taken):
        self.idle += 1
        for _, done in taken:
            done()
        self._start()

    def probe_delay(self):
        return 0.0


class Batcher(Queue):
    """A batch takes as long as its costliest request."""

    batch = 8


class Blocking(Queue):
    """One request at a time, on the thread that would answer probes."""

    traits = Server(survives_cancel=True, answers_while_busy=False)
    _free_at = 0.0

    def submit(self, cost, done):
        self._free_at = max(self._free_at, self.clock.now) + cost
        super().submit(cost, done)

    def probe_delay(self):
        return max(0.0, self._free_at - self.clock.now)


class Link:
    """An uplink that all processes share, divided equally among their uploads."""

    def __init__(self, clock, rate):
        self.clock, self.rate, self.left, self._updated_at, self._version = clock, rate, {}, 0.0, 0

    def send(self, size, done):
        self._update()
        self.left[done] = size
        self._schedule()

    def _update(self):
        for upload in self.left:
            self.left[upload] -= (self.clock.now - self._updated_at) * self.rate / len(self.left)
        self._updated_at = self.clock.now

    def _schedule(self):
        self._version += 1
        if self.left:
            first = min(self.left, key=self.left.get)
            delay = max(0.0, self.left[first]) * len(self.left) / self.rate
            self.clock.after(delay, partial(self._finish, first, self._version))

    def _finish(self, upload, version):
        if version == self._version:
            self._update()
            del self.left[upload]
            self._schedule()
            upload()


@dataclass
class Scenario:
    server: type
    replicas: int
    workers: int
    link_rate: float | None
    front: Front | None
    wire: Wire
    processes: int
    cost: float
    costly_share: float
    costly_factor: float
    load: float
    burst: int
    arrivals: list = field(default_factory=list, repr=False)  # when, from which process, size and cost


def scenario(seed):
    random = Random(seed)
    kind = ["queue", "batcher", "blocking", "narrow link", "one address"][seed % 5]
    server = {"batcher": Batcher, "blocking": Blocking, "one address": random.choice([Queue, Batcher, Blocking])}
    server = server.get(kind, Queue)
    made = Scenario(
        server=server,
        replicas=random.choice([1, 2, 3, 5]),
        workers=random.choice([1, 4]) if server is Queue else 1,
        link_rate=random.choice([2.5e6, 12e6]) if kind == "narrow link" else None,
        front=Front.POSSIBLE if kind == "one address" else None,
        wire=random.choice([Wire(), HTTP]),
        processes=random.choice([1, 1, 4, 16, 64]),
        cost=0.001 * (1000 if kind == "narrow link" else 60_000) ** random.random(),
        costly_share=random.choice([0, 0.02, 0.1]),
        costly_factor=random.choice([10, 100, 2000]),
        load=random.uniform(0.1, 0.7),
        burst=random.choice([1, 1, 5, 30]),
    )
    sizes = (
        random.choice([[8e6], [2e5, 8e6], [6e5], [2e6]]) if made.link_rate else random.choice([[100], [100, 1e4, 1e6]])
    )
    requests, work = [], 0.0
    while len(requests) < 600 and (work < CALL_SECONDS / made.burst**0.5 or len(requests) < 60):
        size, factor = random.choice(sizes), made.costly_factor if random.random() < made.costly_share else 1
        cost = min(LONGEST_COST, made.cost * factor * random.lognormvariate(0, 0.2))
        requests.append((int(size), cost))
        work += cost + size / (made.link_rate or inf)
    busy_for = sum(cost for _, cost in requests) / (made.replicas * made.workers)
    sending_for = sum(size for size, _ in requests) / (made.link_rate or inf)
    gap, when = max(busy_for, sending_for) / made.load / len(requests), 0.0
    for number, request in enumerate(requests):
        if number % made.burst == 0:
            when += random.expovariate(1 / (gap * made.burst))
        made.arrivals.append((when, random.randrange(made.processes), *request))
    return made


class Site:
    """The servers of a scenario, and the way to them."""

    def __init__(self, scenario):
        self.clock = Clock()
        self.servers = [scenario.server(self.clock, scenario.workers) for _ in range(scenario.replicas)]
        self.link = Link(self.clock, scenario.link_rate) if scenario.link_rate else None

    def send(self, server, size, cost, written, answered):
        def arrive():
            written()
            self.clock.after(NETWORK, lambda: server.submit(cost, lambda: self.clock.after(NETWORK, answered)))

        self.link.send(size, arrive) if self.link else self.clock.after(0, arrive)

    @property
    def executions(self):
        return sum(server.executions for server in self.servers)


def round_robin(scenario):
    """How long each call takes. Behind one address, a process keeps the server that its connection reached."""
    site, took = Site(scenario), {}
    turns = [itertools.count(process) for process in range(scenario.processes)]

    def start(number, when, process, size, cost):
        server = site.servers[(process if scenario.front else next(turns[process])) % scenario.replicas]
        site.send(server, size, cost, lambda: None, lambda: took.update({number: site.clock.now - when}))

    for number, arrival in enumerate(scenario.arrivals):
        site.clock.at(arrival[0], partial(start, number, *arrival))
    site.clock.run()
    return [took[number] for number in range(len(took))]


class _Remote:
    """A server as one process sees it, in the place of a `SimServer`."""

    mode = "up"

    def __init__(self, site, server, address):
        self.site, self.server, self.address, self.running, self.uploads = site, server, address, {}, {}

    def receive(self, attempt, job):
        self.running[attempt], self.uploads[attempt] = job, job.spec.size

        def written():
            del self.uploads[attempt]
            job.written(attempt)
            job.world.carry_out()

        def answered():
            if self.running.pop(attempt, None):
                job.report(attempt, SUCCESS, None)

        self.site.send(self.server, job.spec.size, job.cost, written, answered)

    def cancel(self, attempt):
        if job := self.running.pop(attempt, None):
            job.world.after(NETWORK, job.report, attempt, SUCCESS, None)  # ignored, but it frees a blocked driver

    def probe(self, probe):
        delay, link = 2 * NETWORK + self.server.probe_delay(), self.site.link
        if link and not probe.is_fresh:  # it waits behind what its connection has yet to send
            ahead = [size for attempt, size in self.uploads.items() if attempt.route == probe.connection.route]
            delay += max(ahead, default=0) * len(link.left) / link.rate
        if delay >= PROBE_TIMEOUT:
            return PROBE_TIMEOUT, ProbeResult(Finding.SILENT)
        return delay, ProbeResult(Finding.READY if probe.candidate else Finding.ANSWERED, self.server.traits)


class _Process(World):
    def __init__(self, site, scenario, seed, **options):
        self._clock = site.clock
        super().__init__(scenario.replicas, seed=seed, wire=scenario.wire, front=scenario.front, **options)
        self.servers = {name: _Remote(site, each, name) for name, each in zip(self.listed, site.servers, strict=True)}

    now = property(lambda self: self._clock.now, lambda self, _: None)

    def at(self, when, action, *args):
        def act():
            action(*args)
            self.carry_out()

        self._clock.at(when, act)


def ours(scenario, timeout, **options):
    site, jobs = Site(scenario), []
    processes = [_Process(site, scenario, seed, **options) for seed in range(scenario.processes)]

    def start(process, size, cost):
        jobs.append(processes[process].start(timeout=timeout, size=size, cost=cost, can_block=process % 2 == 0))

    for when, *request in scenario.arrivals:
        site.clock.at(when, partial(start, *request))
    site.clock.run()
    return SimpleNamespace(jobs=jobs, executions=site.executions)
