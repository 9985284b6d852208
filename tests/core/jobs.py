"""A simulation of jobs on servers that queue and batch as Triton does, to drive the real `Concurrency`."""

import heapq
import itertools
from collections import deque
from random import Random

from resilient_infer import Reason
from resilient_infer._core.concurrency import Concurrency
from resilient_infer._core.terms import Ending

NETWORK = 0.0005
SENDING = 0.0004  # of the client's time, for each request
BATCH_DELAY = 0.02
CLOSED_AHEAD = 2  # batches for each instance, which take no more requests while they wait


class Server:
    """A batch of n takes `seconds + n * per_row`, times a log-normal spread."""

    def __init__(self, seconds, *, per_row=0.0, batch=1, instances=1, sigma=0.05, queue=None):
        self.seconds, self.per_row, self.batch, self.sigma, self.queue_size = seconds, per_row, batch, sigma, queue
        self.instances = self.idle = instances
        self.queue, self.closed, self.in_flight = deque(), deque(), 0

    @property
    def capacity(self):
        return self.instances * self.batch / (self.seconds + self.batch * self.per_row)

    def receive(self, clock, answer):
        if self.queue_size is not None and len(self.queue) + len(self.closed) >= self.queue_size:
            return False
        self.in_flight += 1
        self.queue.append((clock.now, answer))
        clock.after(BATCH_DELAY, self._serve, clock)
        self._serve(clock)
        return True

    def _serve(self, clock):
        while self.queue and len(self.closed) < CLOSED_AHEAD * self.instances + self.idle:
            if len(self.queue) < self.batch and clock.now < self.queue[0][0] + BATCH_DELAY - 1e-9:
                break
            self.closed.append([self.queue.popleft()[1] for _ in range(min(self.batch, len(self.queue)))])
        while self.idle > 0 and self.closed:
            batch = self.closed.popleft()
            self.idle -= 1
            spread = clock.random.lognormvariate(-(self.sigma**2) / 2, self.sigma)
            clock.after((self.seconds + len(batch) * self.per_row) * spread, self._finish, clock, batch)

    def _finish(self, clock, batch):
        self.idle += 1
        self.in_flight -= len(batch)
        for answer in batch:
            clock.after(NETWORK, answer)
        self._serve(clock)


class Clock:
    def __init__(self, seed):
        self.now, self.random, self._queue, self._order = 0.0, Random(seed), [], itertools.count()

    def after(self, delay, action, *args):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, args))

    def run(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self._queue)
            action(*args)
        self.now = end


class Job:
    """An endless one. With `is_balanced`, all the servers stand behind one address."""

    def __init__(self, clock, servers, *, timeout=None, is_balanced=False, sending=SENDING):
        self.clock, self.servers, self.timeout, self.is_balanced = clock, servers, timeout, is_balanced
        self.concurrency, self.sending = Concurrency(timeout), sending
        self.in_flight = self.refusals = self.late = 0
        self.answers, self._is_busy = [], False
        self._fill()

    @property
    def limit(self):
        return self.concurrency.limit(self._endpoints)

    @property
    def _endpoints(self):
        return 1 if self.is_balanced else len(self.servers)

    def rate(self, since=0.0):
        return sum(at >= since for at, _ in self.answers) / (self.clock.now - since)

    def latency(self, since=0.0):
        took = [took for at, took in self.answers if at >= since]
        return sum(took) / len(took)

    def _fill(self, is_free=False):
        self._is_busy &= not is_free
        if not self._is_busy and self.in_flight < self.limit:
            self.in_flight, self._is_busy = self.in_flight + 1, True
            self._send(self.concurrency.sent(self.in_flight, self._endpoints, self.clock.now), was_refused=False)
            self.clock.after(self.sending, self._fill, True)

    def _send(self, ticket, was_refused):
        clock, began = self.clock, self.clock.now

        def answer():
            is_late = self.timeout is not None and clock.now - ticket.sent_at > self.timeout
            self.in_flight, self.late = self.in_flight - 1, self.late + is_late
            self.answers.append((clock.now, clock.now - ticket.sent_at))
            reason = Reason.DEADLINE if is_late else None
            ending = Ending(reason, None, duration=clock.now - began, met_overload=was_refused or is_late)
            self.concurrency.ended(ticket, ending, clock.now)
            self._fill()

        if not min(self.servers, key=lambda server: server.in_flight).receive(clock, answer):
            self.refusals += 1
            clock.after(clock.random.uniform(0, 0.1), self._send, ticket, True)
