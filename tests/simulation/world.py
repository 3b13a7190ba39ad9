"""A clock, a network and processes, all fake, around the real state machines."""

import heapq
import itertools
import math
from collections import Counter, deque
from operator import mul

from evictd.job.machine import CoordinatorMachine
from evictd_core.footprint import Footprint, TierUse
from evictd_core.summaries import SCORE_POINTS, MissCurve
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker.agent.binding import Stores
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.machine import Agree, WorkerMachine
from tests.simulation.disk import DiskPromises
from tests.simulation.floor import LATELY, Floor
from tests.simulation.promises import Promises
from tests.simulation.versions import RELEASED, SpillingStore, if_new
from tests.support.counting import SwappingStore

KEEPALIVE = 4.0
START_TIMEOUT = 5.0
NOTABLE = (
    "shares_moved",
    "settings_held_back",
    "decision_withdrawn",
    "host_pressure_incurable",
    "tables_at_floor",
)
"""Events in the daemon's log that a run counts."""


class World:
    def __init__(self, scenario, rng, trace=None):
        self.scenario, self.rng, self.trace = scenario, rng, trace
        self.now = 0.0
        self._events, self._order = [], itertools.count()
        self.delay = 0.01
        self.unreachable_until = dict.fromkeys(scenario.specs, 0.0)
        self.config, self.overrides, self.mark = scenario.config, operator.Overrides(), None
        self.job_name, self.idle = "first", set()
        limits = [Host(self) for _ in scenario.specs]
        self.hosts = {rank: limits[number] for rank, number in scenario.hosts.items()}
        self.daemon = None
        self.teams = {}
        self.growing = True
        self.is_calm, self.faults_end = False, 0.0
        self.seen = Counter()
        self.promises, self.floor, self.disk = Promises(self), Floor(self), DiskPromises(self)
        self._checkers = (self.floor,) if RELEASED else (self.promises, self.floor)
        if scenario.spills:
            self._checkers = (self.disk, *self._checkers)

    @property
    def target(self):
        return self.overrides.memory_target or self.config.memory_target

    @property
    def lacks_ranks(self):
        return self.daemon is not None and self.daemon.machine.job.roster.missing > 0

    def tell(self, event, *arguments):
        """The released code is run only to see it break the floor."""
        for checker in self._checkers:
            if handler := getattr(checker, event, None):
                handler(*arguments)

    @property
    def ranks(self):
        return [rank for team in self.teams.values() for rank in team.ranks]

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self.tell("check")
        self.now = end

    def note(self, *words):
        if self.trace:
            self.trace(f"{self.now:8.3f} " + " ".join(" ".join(map(str, words)).split()))


class Host:
    """One memory limit, and a neighbour under it."""

    def __init__(self, world):
        self.world, self.total, self.footprint = world, world.scenario.host_bytes, world.scenario.footprint
        self.neighbour = self.changes = 0

    @property
    def table_bytes(self):
        return sum(store.nbytes for rank in self.world.ranks if rank.host is self for store in rank.tables)

    @property
    def free(self):
        return max(0, self.total - self.neighbour - self.table_bytes)

    @property
    def room(self):
        """What the tables can grow by before the host is short, in either way."""
        footprints = self.footprint * sum(host is self for host in self.world.hosts.values())
        return min(self.free - 0.05 * self.total, 0.85 * self.total - footprints - self.table_bytes)

    @property
    def is_short(self):
        return self.free < 0.05 * self.total


class Process:
    """Something that can be killed, or stopped for a while."""

    def __init__(self, world):
        self.world = world
        self.alive = True
        self.stopped_until = 0.0
        self._alarm = math.inf

    def after(self, seconds, action):
        def when_running():
            if self.alive and self.world.now < self.stopped_until:
                self.world.after(self.stopped_until - self.world.now + 1e-9, when_running)
            elif self.alive:
                action()

        self.world.after(seconds, when_running)

    def wake_at(self, due, action):
        if due < self._alarm:
            self._alarm = due

            def ring():
                if self._alarm == due:
                    self._alarm = math.inf
                    action()

            self.after(max(0, due - self.world.now) + 1e-9, ring)


class Link:
    """One stream. Each direction keeps its order; when it breaks, each end finds out in its own time."""

    def __init__(self, rank, daemon):
        self.rank, self.daemon, self.world = rank, daemon, rank.world
        self.stream = None
        self.up, self.down = deque(), deque()
        self.broken = False

    def send(self, queue, message):
        if not self.broken:
            queue.append(message)
            self._carry(queue, self.world.rng.expovariate(1 / self.world.delay))

    def _carry(self, queue, seconds):
        receiver = self.daemon if queue is self.up else self.rank

        def arrive():
            if (blocked := self.world.unreachable_until[self.rank.number] - self.world.now) > 0:
                self._carry(queue, blocked + 1e-9)
            elif queue:
                receiver.receive(self, queue.popleft())

        receiver.after(seconds, arrive)

    def sever(self, *, daemon_notices=None):
        if not self.broken:
            self.broken, rng = True, self.world.rng
            for queue in (self.up, self.down):  # some of what is on its way still arrives
                for _ in range(rng.randint(0, len(queue))):
                    queue.pop()
            self.rank.after(rng.uniform(0, 0.3), lambda: self.rank.lose(self))
            self.daemon.after(daemon_notices or rng.uniform(0, 0.3), lambda: self.daemon.lose(self))


class Daemon(Process):
    def __init__(self, world):
        super().__init__(world)
        self._decisions = []
        mark = if_new(running=world.mark, remember=lambda mark: setattr(world, "mark", mark))
        self.machine = CoordinatorMachine(world.config, world.now, log=self._log, **mark)
        self.machine.override(world.overrides)
        self.links = {}
        self.pump()

    def _log(self, _level, event, fields):
        self.world.note("daemon:", event, fields)
        if event == "decision":
            self._decisions.append(fields)
        elif event == "job_started":
            self.world.tell("job_started")
        elif event == "rank_removed":
            self.world.tell("rank_removed", fields["rank"])
        elif event in NOTABLE or event.startswith("disk_"):
            self.world.seen[event] += 1

    def receive(self, link, request):
        if link.stream is None:
            link.stream = self.machine.open(self.world.now)
            self.links[link.stream] = link
        if link.stream in self.links:
            self.world.note(
                "daemon <-",
                link.rank.number,
                request.report if request.HasField("report") else request.hello.report,
            )
            self.machine.receive(link.stream, request, self.world.now)
            self.world.tell("daemon_received", link, request)
            self.pump()

    def lose(self, link):
        link.up.clear()
        if self.links.pop(link.stream, None):
            self.machine.close(link.stream)
            self.pump()

    def pump(self):
        if self.machine.next_due <= self.world.now:
            self.world.tell("before_decisions", self)
            self.machine.advance(self.world.now)
        while self._decisions:
            self.world.tell("decided", self, self._decisions.pop(0))
        for stream in self.machine.take_woken():
            if link := self.links.get(stream):
                while (response := self.machine.next_message(stream)) is not None:
                    self.world.note("daemon ->", link.rank.number, response)
                    self.world.tell("daemon_sent", link, response)
                    link.send(link.down, response)
                if stream.ended:
                    link.sever()
        self.wake_at(self.machine.next_due, self.pump)


class Rank(Process):
    def __init__(self, world, team, number, restored):
        super().__init__(world)
        self.team, self.number, self.host = team, number, world.hosts[number]
        self.host.changes += 1
        tbes = world.scenario.specs[number]
        kind = SpillingStore if world.scenario.spills else SwappingStore
        self.memory = [
            kind(tbe, specs, ids={spec.name: restored.get(spec.name, 0) for spec in specs})
            for tbe, specs in tbes.items()
        ]
        self.disks = [store.disk for store in self.memory] if world.scenario.spills else []
        self.tables = (
            [*itertools.chain(*zip(self.memory, self.disks, strict=True))] if self.disks else self.memory
        )
        """All that has counts, in the order of the hello."""
        self.stores = Stores(self.memory)
        declaration = Declaration(
            tbes=self.stores.tbes,
            rank=number,
            world_size=world.scenario.world_size,
            incarnation=str(world.rng.random()),
            job=world.job_name,
            host=world.scenario.host_names[number],
            footprint=Footprint(ddr=TierUse(dense=self.host.footprint)),
            **if_new(memory_limit_id=str(world.scenario.hosts[number])),
        )
        self.machine = WorkerMachine(
            declaration, self.stores.counts(), **if_new(steerable=getattr(self.stores, "steerable", ()))
        )
        self.machine.take_stats(self.stores.measures(), world.now)
        self.specs = declaration.specs
        self.link, self._charged = None, (None, 0)
        self.after(0, self.dial)

    @property
    def ids(self):
        return {name: count for store in self.tables for name, count in store.ids.items()}

    @property
    def charged(self):
        """Asked after every event, so it is kept until the counts change."""
        counts = [count for store in self.tables for count in store.ids.values()]
        if counts != self._charged[0]:
            sizes = (
                (spec.fixed_bytes + count * spec.row_bytes, spec.placement.replicas if spec.placement else 1)
                for spec, count in zip(self.specs, counts, strict=True)
            )
            self._charged = counts, sum(-(-size // replicas) for size, replicas in sizes)
        return self._charged[1]

    @property
    def is_heard(self):
        link, now = self.link, self.world.now
        reachable = link and not link.broken and now >= self.world.unreachable_until[self.number]
        return bool(
            reachable and self.machine.answered and now >= max(self.stopped_until, link.daemon.stopped_until)
        )

    def measure(self):
        """Made-up curves and scores. They change at random, so adaptive shares keep moving."""
        if self.machine.wants_stats(self.world.now):
            rng, adapts = (
                self.world.rng,
                self.world.config.split == "adaptive" and self.world.growing,
            )
            for store in self.memory:
                names = list(store.ids) if adapts else []
                store.curves = {
                    n: MissCurve(steps=1, rows=[3000] * 3, hits=[rng.random() ** 4 * 500] * 3) for n in names
                }
                store.scores = {n: sorted(rng.random() for _ in range(SCORE_POINTS)) for n in names}
            self.machine.take_stats(
                self.stores.measures(with_scores=self.machine.wants_scores), self.world.now
            )

    def dial(self):
        daemon = self.world.daemon
        if daemon is None or self.world.now < self.world.unreachable_until[self.number]:
            self.after(self.world.rng.uniform(0.5, 1), self.dial)
            return
        self.link = Link(self, daemon)
        self.machine.connect()
        self.pump()

    def lose(self, link):
        link.down.clear()
        if link is self.link:
            self.link = None
            self.machine.disconnect()
            self.world.tell("rank_lost_stream", self)
            self.after(self.world.rng.uniform(0.05, 1), self.dial)

    def receive(self, link, response):
        if link is self.link:
            self.machine.receive(response, self.world.now)
            self.world.tell("rank_received", self, response)
            self.pump()

    def pump(self):
        if (
            self.link
            and self.world.now >= self.stopped_until
            and (request := self.machine.poll(self.world.now))
        ):
            memory = (request.hello.report if request.HasField("hello") else request.report).host_memory
            memory.total_bytes, memory.free_bytes = self.host.total, self.host.free
            self.world.tell("rank_sent", self, request)
            self.link.send(self.link.up, request)
        self.wake_at(self.machine.next_due, self.pump)


class Team(Process):
    """The training loop of ranks that step together. Time passes inside a step, so messages race with it."""

    def __init__(self, world, numbers, restored):
        super().__init__(world)
        self.ranks = [Rank(world, self, number, restored) for number in numbers]
        self.rate = world.rng.choice([10, 50, 200, 500])
        self.burst = 1
        self.failing_until = self.seconds_trained = 0.0
        self.failing_disks, self.damage_shared_at = {}, None
        if world.scenario.spills:
            for copies in zip(*(rank.memory for rank in self.ranks), strict=True):
                narrowest = {name: min(store.row_bytes[name] for store in copies) for name in copies[0].ids}
                for store in copies:
                    store.row_bytes = narrowest
        self._rooms, self._asked = {}, []
        self._begin_by = world.now + START_TIMEOUT
        self.after(0, self._await_grants)

    @property
    def is_failing(self):
        return self.world.now < self.failing_until

    def _await_grants(self):
        if self.world.now < self._begin_by and not all(rank.machine.has_grant for rank in self.ranks):
            self.after(0.2, self._await_grants)
            return
        for rank in self.ranks:
            rank.stores.set_gate(rank.machine)
        self._drive(
            [rank.machine.start(rank.stores.counts()) for rank in self.ranks], [None] * len(self.ranks)
        )

    def _add(self, wanted):
        admitted, returning = (
            {},
            {"restored": self._on_disk_among(wanted)} if self.world.scenario.spills else {},
        )
        for rank in self.ranks:
            charged, admitted[rank] = rank.charged, dict.fromkeys(wanted, 0)
            for store in rank.memory:
                refused = dict(store.turned_away)
                store.add({name: wanted[name] for name in store.ids}, **returning)
                admitted[rank] |= {n: wanted[n] - store.turned_away[n] + refused[n] for n in store.ids}
            self.world.tell("rank_grew", rank, charged)
        self.world.note("ranks", [rank.number for rank in self.ranks], "ask", wanted, "get", admitted[rank])
        self.world.tell("team_asked", self, wanted, admitted)
        self._asked.append(wanted)

    def _on_disk_among(self, wanted):
        part, specs = self.world.rng.random(), (spec for spec in self.ranks[0].specs if spec.spill_of)
        return {
            spec.spill_of: min(
                int(part * wanted[spec.spill_of]), *(rank.ids[spec.name] for rank in self.ranks)
            )
            for spec in specs
        }

    def _look_at_the_disks(self):
        """Copies settle what their disks have done between steps."""
        now = self.world.now
        failing = {rank for rank, until in self.failing_disks.items() if now < until}
        for rank in self.ranks:
            for disk in rank.disks:
                disk.trouble, disk.copy_is_failing = "on purpose" * (rank in failing), bool(failing)
        if self.damage_shared_at is not None and now >= self.damage_shared_at:
            self.damage_shared_at = None
            for copies in zip(*(rank.disks for rank in self.ranks), strict=True):
                for spec in copies[0].specs:
                    least = min(disk.ids[spec.name] for disk in copies)
                    for disk in copies if spec.placement else ():
                        disk.ids[spec.name] = least

    @property
    def was_full(self):
        return any(map(self._was_full, self.ranks))

    def _was_full(self, rank):
        """Whether the rank lacked room for each table's largest recent or repeated step, with some to spare."""
        widest = (max(other.specs[n].row_bytes for other in self.ranks) for n in range(len(rank.specs)))
        asks = ([0, 0, *(step[spec.name] for step in self._asked)] for spec in rank.specs)
        largest = (max(*own[-LATELY:], sorted(own)[-2]) for own in asks)
        return self._rooms[rank] < 1.2 * sum(map(mul, widest, largest)) + 64

    def _train(self):
        world = self.world
        if world.scenario.spills:
            self._look_at_the_disks()
        if world.growing:
            most, self.burst = self.rate * self.burst, 1
            rates = {
                s.name: most if s.evictable else world.scenario.vocabulary_rate for s in self.ranks[0].specs
            }
            if world.scenario.spills:
                rates |= {spec.name: 0 for spec in self.ranks[0].specs if spec.spill_of}
            self._add(
                {name: world.rng.randint(0, rate) * (name not in world.idle) for name, rate in rates.items()}
            )
        self._rooms = {rank: rank.machine.allowance.granted - rank.charged for rank in self.ranks}
        world.tell("step_ends", self)
        steps = []
        for rank in self.ranks:
            rank.measure()
            world.tell("step_begins", rank)
            for disk in rank.disks:
                rank.machine.note_room_made(disk.take_room_made(), rank.stores.counts())
            swapping = rank.memory if getattr(world.config, "tight", False) else ()
            for store in swapping:
                world.seen["rows swapped"] += sum((swapped := store.take_swapped()).values())
                rank.machine.note_room_made(swapped, rank.stores.counts())
            step = rank.machine.step(rank.stores.counts(), world.now, **if_new(free_bytes=rank.host.free))
            for store in swapping:
                store.steer(rank.machine.steering)
            steps.append(step or _finished())
        self._drive(steps, [None] * len(steps))

    def _drive(self, steps, answers):
        """Move each rank on to its next request. One that waits at a collective stays there."""
        requests = []
        for rank, step, answer in zip(self.ranks, steps, answers, strict=True):
            try:
                requests.append(answer if isinstance(answer, Agree) else step.send(answer))
            except StopIteration:
                requests.append(None)
                self.world.tell("rank_stepped", rank)
            if requests[-1] and not isinstance(requests[-1], Agree):
                self.world.tell("rank_evicts", self, rank, requests[-1])
            rank.pump()
        if any(requests):
            self.after(self.world.rng.expovariate(100), lambda: self._answer(steps, requests))
        else:
            self.world.tell("team_stepped", self)
            self.seconds_trained += (seconds := self.world.rng.uniform(0.1, 0.9))
            self.after(seconds, self._train)

    def _answer(self, steps, requests):
        if all(isinstance(request, Agree) for request in requests):
            smallest = [min(values) for values in zip(*(request.values for request in requests), strict=True)]
            self._drive(steps, [list(smallest) for _ in requests])
            return
        assert any(request and not isinstance(request, Agree) for request in requests), (
            "a rank hangs in a collective"
        )
        answers = []
        for rank, request in zip(self.ranks, requests, strict=True):
            if request is None or isinstance(request, Agree):
                answers.append(request)
            elif self.is_failing:
                answers.append((rank.stores.counts(), "RuntimeError('on purpose')"))
            else:
                before = rank.ids
                answers.append(rank.stores.evict(request.keep))
                for name, left in rank.ids.items():
                    if left < before[name]:
                        self.world.note("rank", rank.number, "trims", name, before[name], "to", left)
                        self.world.tell("rows_dropped", rank, name, before[name], left, request.command_id)
        self._drive(steps, answers)


def _finished():
    yield from ()
