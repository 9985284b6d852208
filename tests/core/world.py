"""A discrete-event simulation that drives the real core, in place of the runtime and the servers."""

import heapq
import itertools
from collections import Counter
from functools import partial
from math import inf
from random import Random

from resilient_infer import Outcome, Policy
from resilient_infer._core import effects
from resilient_infer._core.calls import new_call
from resilient_infer._core.cluster import TICK, Cluster
from resilient_infer._core.probing import PROBE_TIMEOUT
from resilient_infer._core.terms import CallSpec, Finding, Front, Kind, Listing, ProbeResult, Server, Verdict, Wire
from resilient_infer._runtime.blocking import should_block

from ..support.waiting import leftovers

HTTP = Wire(cancel_stops_work=False, hides_drain=True, pools_sockets=True)
NETWORK = 0.0005
SUCCESS = Verdict(Outcome.SUCCESS)
LOST = Verdict(Outcome.LOST, "broken")
NO = Verdict(Outcome.NOT_READY, is_answer=True)
REFUSAL = {
    "down": Verdict(Outcome.NOT_SENT, "refused"),
    "loading": Verdict(Outcome.NOT_READY, "loading"),
    "unloaded": Verdict(Outcome.NOT_READY, "loading"),
    "missing": Verdict(Outcome.UNKNOWN_MODEL, "unknown"),
    "full": Verdict(Outcome.BUSY, retry_after=0.05),
    "resetting": LOST,
    "bad gateway": Verdict(Outcome.LOST, "502", by_proxy=True),  # its server only finishes the calls that it has
    "bad certificate": Verdict(Outcome.CALLER_ERROR, "bad TLS", is_bad_tls=True),
}
FINDING = {
    "down": Finding.UNREACHABLE,
    "bad gateway": Finding.UNREACHABLE,
    "loading": Finding.NOT_READY,
    "unloaded": Finding.MISSING,
    "missing": Finding.MISSING,
}
MODES = ["up", "frozen", "dropping", "hung", "dead workers", "raising", *REFUSAL]


class SimServer:
    def __init__(self, world, address):
        self.world, self.address = world, address
        self.mode = "up"
        self.latency = world.latency
        self.traits = Server(survives_cancel=False, answers_while_busy=True)
        self.running = {}  # attempt -> what it will answer
        self.held = []  # what waits for a thaw
        self.totals = {}
        self.workers = None  # or, for each one, when it is next free; work is never taken off their queue
        self.queue_size = inf
        self.arrivals = []
        self.executions = self.cancellations = self.probes = self.most_running = 0

    def set(self, mode):
        self.mode = mode
        if mode == "down":
            self.totals.clear()
            for attempt in list(self.running):
                self.reply(attempt, LOST)
        if mode not in ("frozen", "hung"):
            held, self.held = self.held, []
            for resume in held:
                resume()

    def receive(self, attempt, job):
        self.arrivals.append(self.world.now)
        self.running[attempt] = job
        self.most_running = max(self.most_running, len(self.running))
        self.world.after(NETWORK, self._serve, attempt, job)

    def _serve(self, attempt, job):
        if attempt not in self.running:
            return
        if self.mode == "frozen":
            self.held.append(partial(self._serve, attempt, job))
        elif self.mode == "dropping":  # connecting times out
            self.world.after(5.0, self.reply, attempt, REFUSAL["down"])
        elif job.spec.kind is Kind.CHECK and self.mode not in ("down", "resetting", "bad gateway"):
            self.reply(attempt, NO if self.mode in FINDING else SUCCESS)
        elif self.mode in REFUSAL:
            self.reply(attempt, REFUSAL[self.mode])
        elif len(self.running) > self.queue_size:
            self.reply(attempt, REFUSAL["full"])
        elif job.bad:
            self.reply(attempt, Verdict(Outcome.CALLER_ERROR))
        else:
            self._execute(attempt, job)

    def _execute(self, attempt, job):
        self.executions += 1
        job.executions += 1
        if job.poison:
            self.set("down")
        elif self.mode == "dead workers":
            self.world.after(1.0, self._finish, attempt, Verdict(Outcome.LOST, "died", worker_died=True))
        elif self.mode == "raising" or job.raises:
            self.world.after(NETWORK, self._finish, attempt, Verdict(Outcome.FAULT))
        elif (step := job.spec.sequence) and not step.start and step.id not in self.totals:
            self.reply(attempt, Verdict(Outcome.CALLER_ERROR, sequence_unknown=True))
        else:
            if step:
                job.total = self.totals[step.id] = job.value + (0 if step.start else self.totals[step.id])
            duration = job.duration(self) if job.duration else self.latency * self.world.jitter()
            if self.workers:
                begins = max(self.world.now, heapq.heappop(self.workers))
                heapq.heappush(self.workers, begins + duration)
                duration += begins - self.world.now
            self.world.after(duration, self._finish, attempt, SUCCESS)

    def _finish(self, attempt, verdict):
        if self.mode in ("frozen", "hung"):
            self.held.append(partial(self._finish, attempt, verdict))
        else:
            self.reply(attempt, verdict)

    def reply(self, attempt, verdict):
        if (job := self.running.pop(attempt, None)) is not None:
            self.world.after(NETWORK, job.report, attempt, verdict, (self.address, verdict.outcome, job))

    def cancel(self, attempt):
        if (job := self.running.pop(attempt, None)) is not None:
            self.cancellations += 1
            self.world.after(NETWORK, job.report, attempt, LOST, None)  # as a closed channel would

    def probe(self, probe):
        self.probes += 1
        if self.mode in ("frozen", "dropping"):
            return PROBE_TIMEOUT, ProbeResult(Finding.SILENT)
        finding = FINDING.get(self.mode, Finding.READY)
        if finding is Finding.UNREACHABLE:
            return NETWORK, ProbeResult(finding, reply=(self.address, Outcome.NOT_SENT, None))
        return 2 * NETWORK, ProbeResult(finding if probe.standing else Finding.ANSWERED, self.traits)


class Job:
    """A call and its driver."""

    def __init__(self, world, spec, policy, timeout, can_block, **traits):
        self.world, self.spec = world, spec
        self.bad = self.poison = self.raises = self.duration = self.total = self.then = None
        self.value = 1
        vars(self).update(traits)
        self.began, self.ended = world.now, None
        self.deadline = inf if timeout is None else world.now + timeout
        self.sent, self.executions, self._blocked_in, self._timer = [], 0, None, inf
        spec.patient = timeout is not None
        self.call = new_call(world.cluster, spec, policy, self.deadline)
        self._can_block, self.blocked = can_block, False
        self.call.owner = self
        self.step()

    @property
    def reason(self):
        assert self.ended is not None, "the call has not ended"
        return self.call.ending.reason

    @property
    def took(self):
        return self.ended - self.began

    @property
    def route(self):
        return [self.world.served_by[attempt].address for attempt in self.sent]

    @property
    def kinds(self):
        return [attempt.kind for attempt in self.sent]

    def wake(self):
        self._can_block &= self._blocked_in is None
        self.step(self._blocked_in is not None)

    def step(self, assisted=False):
        world, call = self.world, self.call
        while (assisted or self._blocked_in is None) and (attempt := call.advance(world.now)) is not None:
            assert self.ended is None
            self.sent.append(attempt)
            server = world.served_by[attempt] = world.connect(attempt.route)
            server.receive(attempt, self)
            if self._can_block and not assisted and should_block(call, attempt):
                self.blocked = True
                self._blocked_in = attempt
            if self.deadline < inf and not attempt.spared_for:
                world.at(self.deadline, self._expire, attempt)
        if call.ending is not None and self.ended is None:
            self.ended, self.first_ending = world.now, call.ending
            if (held := self._blocked_in) and not (held.finished or held.aborted):
                world.cluster.abort(held, world.now)
            if self.then:
                self.then()
        elif self._blocked_in is None and call.wake_at < inf and call.wake_at != self._timer:
            assert call.wake_at > world.now, "the driver would spin"
            self._timer = call.wake_at
            world.at(call.wake_at, self.step)
        world.carry_out()

    def _expire(self, attempt):
        self.world.served_by[attempt].running.pop(attempt, None)
        self.report(attempt, Verdict(Outcome.DEADLINE), None)

    def report(self, attempt, verdict, reply):
        self.world.cluster.report(attempt, verdict, reply, self.world.now)
        if self._blocked_in is attempt:
            self._blocked_in = None
        self.step()

    def cancel(self, reason):
        self.call.cancel(reason, self.world.now)
        self.step()


class World:
    def __init__(self, replicas=3, *, seed=0, latency=0.02, policy=None, dns=False, wire=None, front=None):
        """With a `front`, the target is one address, which ties each new connection to the next listed server."""
        self.seed, self.random = seed, Random(seed)
        self.now, self.latency, self.policy = 0.0, latency, policy or Policy()
        self.servers = {name: SimServer(self, name) for name in [*"abcdefgh", *map(str, range(replicas - 8))]}
        self.listed = list(self.servers)[:replicas]
        self.front, self.connections, self.dialled, self.served_by = front, {}, 0, {}
        self.listing = None  # instead of `listed`
        self.wake_lag = 0.0  # until a call that is woken runs, as on a busy event loop
        addresses = ["vip"] if front else None if dns else self.listed
        self.cluster = Cluster("target", addresses, wire or Wire(), Random(seed), front or Front.NONE)
        self.jobs, self.events, self.lookups = [], [], 0
        self._queue, self._order, self._next_tick = [], itertools.count(), inf

    def __getitem__(self, name):
        return self.servers[name]

    def connect(self, route, *, fresh=False):
        """The server at the other end."""
        server = None if fresh else self.connections.get(route)
        if server is None or server.mode == "down":
            self.dialled += 1
            listed = self.listed or ["a"]
            server = self.servers[listed[(self.seed + self.dialled) % len(listed)] if self.front else route.address]
        if not fresh:
            self.connections[route] = server
        return server

    def jitter(self):
        return self.random.uniform(0.9, 1.1)

    def set_all(self, mode):
        for server in self.servers.values():
            server.set(mode)

    def at(self, when, action, *args):
        heapq.heappush(self._queue, (when, next(self._order), action, args))

    def after(self, delay, action, *args):
        self.at(self.now + delay, action, *args)

    def start(self, *, timeout=None, policy=None, can_block=False, spec=None, size=0, model="m", **traits):
        spec = spec or CallSpec(Kind.INFER, model, size=size)
        self.jobs.append(Job(self, spec, policy or self.policy, timeout, can_block, **traits))
        return self.jobs[-1]

    def call(self, **options):
        """Starts a call, and runs until it has ended."""
        job = self.start(**options)
        self.run(3600, until=lambda: job.ended is not None)
        return job

    def calls(self, count, **options):
        return [self.call(**options) for _ in range(count)]

    def traffic(self, rate, seconds, **options):
        """Calls that arrive at a steady rate from now on. The list fills as time passes."""
        jobs = []
        for number in range(int(rate * seconds)):
            self.after(number / rate, lambda: jobs.append(self.start(**options)))
        return jobs

    def arrivals(self, rate, seconds, **options):
        """Like `traffic`, at random moments."""
        jobs, delay = [], 0.0
        while (delay := delay + self.random.expovariate(rate)) < seconds:
            self.after(delay, lambda: jobs.append(self.start(**options)))
        return jobs

    def callers(self, count, seconds, **options):
        """Each makes its next call as soon as the last has ended."""
        jobs, end = [], self.now + seconds

        def call_again():
            if self.now < end:
                jobs.append(self.start(then=lambda: self.after(0, call_again), **options))

        for _ in range(count):
            self.after(0, call_again)
        return jobs

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end and not until():
            self.now, _, action, args = heapq.heappop(self._queue)
            action(*args)
            self.carry_out()
        if not until():
            self.now = end

    def next_event(self):
        return self._queue[0][0] if self._queue else inf

    def carry_out(self):
        pending = self.cluster.effects.copy()
        self.cluster.effects.clear()
        for effect in pending:
            if isinstance(effect, effects.Wake):
                self.after(self.wake_lag, effect.call.owner.wake)
            elif isinstance(effect, effects.Abort):
                self.served_by[effect.attempt].cancel(effect.attempt)
            elif isinstance(effect, effects.Attend):
                self._tick_at(self.now)
            elif isinstance(effect, effects.Probe):
                delay, result = self.connect(effect.node.route, fresh=self.cluster.wire.hides_drain).probe(effect)
                self.after(delay, self._now, self.cluster.probed, effect, result)
            elif isinstance(effect, effects.LookUp):
                self.lookups += 1
                listing = Listing(None if self.listed is None else tuple(self.listed), is_doubtful=True)
                self.after(
                    NETWORK,
                    self._now,
                    self.cluster.looked_up,
                    self.listing or listing,
                    None if self.listed else "no name",
                )
            elif isinstance(effect, effects.Disconnect):
                self.connections = {
                    route: to for route, to in self.connections.items() if route[:2] != effect.route[:2]
                }
            else:
                self.events.append(effect)

    def _now(self, decision, *args):
        decision(*args, self.now)

    def _tick_at(self, when):
        if when < self._next_tick:
            self._next_tick = when
            self.at(when, self._tick, when)

    def _tick(self, when):
        if when == self._next_tick:
            self._next_tick = inf
            if self.cluster.tick(self.now):
                self._tick_at(self.now + TICK)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def status(self, address):
        return next(each for each in self.cluster.snapshot(self.now) if each.address == address)

    @property
    def executions(self):
        return sum(server.executions for server in self.servers.values())

    def assert_at_rest(self):
        self.run(1000)
        assert not self._queue, "something still ticks"
        assert not leftovers(self.cluster)


def shares(jobs):
    return Counter(job.route[-1] for job in jobs)


def failed(jobs):
    return [(job.began, job.reason, job.call.ending.attempts) for job in jobs if job.reason is not None]


def run_together(worlds, seconds):
    """Several processes that call the same servers: their queues of work are shared."""
    for other in worlds[1:]:
        for name, server in other.servers.items():
            server.workers = worlds[0][name].workers
    end = worlds[0].now + seconds
    while (first := min(worlds, key=World.next_event)).next_event() <= end:
        first.run(first.next_event() - first.now + 1e-9)
    for world in worlds:
        world.run(max(0.0, end - world.now))
