"""A discrete-event simulation that drives the real core, in place of the runtime and the servers."""

import heapq
import itertools
from collections import Counter
from functools import partial
from math import inf
from random import Random

from resilient_infer import Outcome, Policy
from resilient_infer._core import effects
from resilient_infer._core.cluster import Cluster
from resilient_infer._core.one_address import Front, membership_for
from resilient_infer._core.parts import Part
from resilient_infer._core.probing import PROBE_TIMEOUT
from resilient_infer._core.retries import SHORTEST_KEEP_ALIVE
from resilient_infer._core.terms import (
    CallSpec,
    Finding,
    Kind,
    Listing,
    ProbeResult,
    Progress,
    Scope,
    Server,
    Verdict,
    Wire,
)
from resilient_infer._runtime.blocking import should_block
from resilient_infer._triton.core.new_call import new_call
from resilient_infer._triton.core.state import TritonState
from resilient_infer._triton.core.terms import UnknownSequence

from ..support.leftovers import leftovers

HTTP = Wire(cancel_stops_work=False, hides_drain=True, pools_sockets=True)
NETWORK = 0.0005
SUCCESS = Verdict(Outcome.SUCCESS)
LOST = Verdict(Outcome.LOST, Progress.LOST, Scope.CONNECTION, why="broken")
WORKER_DIED = Verdict(Outcome.LOST, Progress.LOST, Scope.MODEL, why="died")
FAULT = Verdict(Outcome.FAULT, scope=Scope.REQUEST_OR_MODEL)
REJECTED = Verdict(Outcome.CALLER_ERROR)
NO = Verdict(Outcome.NOT_READY, scope=Scope.MODEL, is_answer=True)
REFUSAL = {
    "down": Verdict(Outcome.NOT_SENT, Progress.NOT_RUN, Scope.ENDPOINT, True, "refused"),
    "loading": Verdict(Outcome.NOT_READY, Progress.NOT_RUN, Scope.MODEL, True, "loading"),
    "unloaded": Verdict(Outcome.NOT_READY, Progress.NOT_RUN, Scope.MODEL, True, "loading"),
    "missing": Verdict(Outcome.UNKNOWN_MODEL, Progress.NOT_RUN, Scope.MODEL, why="unknown"),
    "full": Verdict(Outcome.BUSY, Progress.NOT_RUN, Scope.QUEUE, True, retry_after=0.05),
    "resetting": LOST,
    # Its server only finishes the calls that it has.
    "bad gateway": Verdict(Outcome.LOST, Progress.LOST, Scope.ENDPOINT, why="502"),
    "bad certificate": Verdict(Outcome.CALLER_ERROR, Progress.NOT_RUN, Scope.ENDPOINT, why="bad TLS"),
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
        self.world.after(job.upload, job.written, attempt)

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
        elif job.bad or self.mode == "rejecting":
            self.reply(attempt, REJECTED)
        else:
            self._execute(attempt, job)

    def _execute(self, attempt, job):
        self.executions += 1
        job.executions += 1
        if job.poison:
            self.set("down")
        elif self.mode == "dead workers":
            self.world.after(1.0, self._finish, attempt, WORKER_DIED)
        elif self.mode == "raising" or job.raises:
            self.world.after(NETWORK, self._finish, attempt, FAULT)
        elif (step := getattr(job.spec, "sequence", None)) and not step.start and step.id not in self.totals:
            self.reply(attempt, UnknownSequence(Outcome.CALLER_ERROR))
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
        return 2 * NETWORK, ProbeResult(finding if probe.candidate else Finding.ANSWERED, self.traits)


class Job:
    """A call and its driver."""

    def __init__(self, world, spec, policy, timeout, can_block, **traits):
        self.world, self.spec = world, spec
        self.bad = self.poison = self.raises = self.duration = self.total = self.then = None
        self.value, self.upload, self.met_idle_connection = 1, 0, False
        vars(self).update(traits)
        self.began, self.ended = world.now, None
        self.deadline = inf if timeout is None else world.now + timeout
        self.sent, self.executions, self._timer = [], 0, inf
        self._can_block, self._blocked_in, self.blocked = can_block, None, False
        spec.has_own_timeout = timeout is not None
        self.call = new_call(world.triton, spec, policy, self.deadline, world.now)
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

    def step(self, is_woken=False):
        """A driver that is blocked in an attempt keeps no timer, and is advanced from elsewhere when it is woken."""
        world, call = self.world, self.call
        while (is_woken or self._blocked_in is None) and (attempt := call.advance(world.now)) is not None:
            assert self.ended is None
            self.sent.append(attempt)
            liveness = attempt.connection.liveness
            self.met_idle_connection |= liveness.answers > 0 and world.now - liveness.answered_at > SHORTEST_KEEP_ALIVE
            server = world.served_by[attempt] = world.connect(attempt.route)
            server.receive(attempt, self)
            if self._can_block and self._blocked_in is None and should_block(call, attempt):
                self._blocked_in, is_woken = attempt, False
                self.blocked |= len(self.sent) == 1
            if call.deadline < inf and not attempt.spared_for:
                world.at(call.deadline, self._expire, attempt)
            elif self.spec.reply_limit < inf:
                world.after(self.spec.reply_limit, self._expire, attempt)
        if call.ending is not None and self.ended is None:
            self.ended, self.first_ending = world.now, call.ending
            if self._blocked_in is not None:
                world.cluster.abort(self._blocked_in, world.now)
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
        self.step(is_woken=True)

    def written(self, attempt):
        if attempt.is_sending and not attempt.finished:
            self.world.cluster.request_sent(attempt, self.world.now)

    def cancel(self, reason):
        self.call.cancel(reason, self.world.now)
        self.step()


class World:
    def __init__(
        self, replicas=3, *, seed=0, latency=0.02, policy=None, dns=False, wire=None, front=None, standbys=(), **options
    ):
        """With a `front`, the target is one address, which ties each new connection to the next listed server."""
        self.seed, self.random = seed, Random(seed)
        self.now, self.latency, self.policy = 0.0, latency, policy or Policy()
        self.servers = {name: SimServer(self, name) for name in [*"abcdefgh", *map(str, range(replicas - 8))]}
        self.listed = list(self.servers)[:replicas]
        self.front, self.connections, self.dialled, self.served_by = front, {}, 0, {}
        self.listing = None  # instead of `listed`
        self.lookup_takes = NETWORK
        self.wake_lag = 0.0  # until a call that is woken runs, as on a busy event loop
        addresses = ["vip"] if front else None if dns else self.listed
        options = {"new_membership": membership_for(front or Front.NONE, addresses), **options}
        self.standbys = [list(each) for each in standbys]
        self.servers |= {name: SimServer(self, name) for each in standbys for name in each if name not in self.servers}
        parts = [Part("primary", addresses, **options)]
        parts += [Part(",".join(each), None if dns else each) for each in self.standbys]
        self.cluster = Cluster("target", parts, wire or Wire(), Random(seed))
        self.triton = TritonState(self.cluster)
        self.jobs, self.events, self.counted, self.lookups = [], [], [], 0
        self._queue, self._order, self._next_tick = [], itertools.count(), inf

    def __getitem__(self, name):
        return self.servers[name]

    def connect(self, route, *, fresh=False):
        """The server at the other end."""
        server = None if fresh else self.connections.get(route)
        if server is None or server.mode == "down":
            self.dialled += 1
            listed = self.listed or ["a"]
            is_balanced = route.address == "vip"
            server = self.servers[listed[(self.seed + self.dialled) % len(listed)] if is_balanced else route.address]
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
                self.after(self.wake_lag, effect.call.owner.step, True)
            elif isinstance(effect, effects.Abort):
                self.served_by[effect.attempt].cancel(effect.attempt)
            elif isinstance(effect, effects.StartTicks):
                self._tick_at(self.now)
            elif isinstance(effect, effects.Probe):
                delay, result = self.connect(effect.connection.route, fresh=effect.is_fresh).probe(effect)
                self.after(delay, self._now, self.triton.probed, effect, result)
            elif isinstance(effect, effects.LookUp) and effect.priority:
                listing = Listing(tuple(self.standbys[effect.priority - 1]))
                self.after(NETWORK, self._now, self.cluster.looked_up, effect.priority, listing, None)
            elif isinstance(effect, effects.LookUp):
                self.lookups += 1
                listing = Listing(None if self.listed is None else tuple(self.listed), is_doubtful=True)
                self.after(
                    self.lookup_takes,
                    self._now,
                    self.cluster.looked_up,
                    0,
                    self.listing or listing,
                    None if self.listed else "no name",
                )
            elif isinstance(effect, effects.Disconnect):
                self.connections = {
                    route: to for route, to in self.connections.items() if route[:2] != effect.route[:2]
                }
            elif isinstance(effect, effects.CountFailure):
                self.counted.append(effect)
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
            is_active = self.cluster.tick(self.now)
            self.triton.pins.expire(self.now)
            if is_active:
                self._tick_at(self.now + self.cluster.next_tick_in)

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
        assert not leftovers(self.triton)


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
