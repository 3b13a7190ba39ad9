"""Promises 1, 4 and 7, checked from outside: on what the processes hold and what crosses the network."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from evictd.job.status import snapshot

SILENCE = 5.0


@dataclass
class Watch:
    """What has been seen of one process."""

    cap: int | None = None
    """The most that it may grow to, going by the grants that reached it."""
    uncovered: int = 0
    """The most that it held before it had an allowance."""
    firm: bool = False
    grants: int = 0
    """Since its last step."""
    heard_at: float | None = None
    may_evict: bool = False
    evicting: bool = False
    unanswered: dict = field(default_factory=dict)
    applied: set = field(default_factory=set)


class Promises:
    def __init__(self, world):
        self.world, self.seen = world, world.seen
        self._watches = defaultdict(Watch)
        self._never_seen = set(world.scenario.specs)
        self._asked = defaultdict(set)
        self._bound = 0

    @property
    def ceiling(self):
        return self.world.config.ceiling_for(self.world.target)

    def check(self):
        """Promise 1. The allowances, grants on their way included, sum to no more than the ceiling.

        A lowered ceiling, or rows that were held before any allowance, may leave the sum above it. From
        there it may only fall, once the coordinator has heard from every rank.
        """
        world, ceiling = self.world, self.ceiling
        total = len(self._never_seen) * (ceiling // world.scenario.world_size)
        job = world.daemon and world.daemon.machine.job
        knows_all = job and job.roster.world_size and not job.roster.missing
        for rank in world.ranks:
            watch, allowance = self._watches[rank], rank.machine.allowance
            coming = [
                m.grant.allowance_bytes for m in (rank.link.down if rank.link else ()) if m.HasField("grant")
            ]
            if watch.cap is None:
                knows_all = False
                uncovered = rank.charged
                if rank.machine.has_grant and allowance.binds:
                    watch.cap = allowance.limit
                    if watch.cap > allowance.granted:
                        uncovered = watch.cap  # copies may also have set room aside for the step under way
                self._bound = max(self._bound, ceiling) + max(0, uncovered - watch.uncovered)
                watch.uncovered = max(watch.uncovered, uncovered)
            if watch.cap is not None:
                coming.append(allowance.limit)
                known = job and job.roster.workers.get(rank.number)
                knows_all = knows_all and known and job.allowances.accounts[known].booked >= allowance.limit
            total += max(coming, default=0)
        self._bound = max(self._bound, ceiling)
        assert total <= self._bound, f"allowances sum to {total}, past {self._bound} (ceiling {ceiling})"
        if knows_all:
            self._bound = max(ceiling, total)
        self.seen["checks"] += 1
        self.seen["checks at the ceiling itself"] += self._bound == ceiling

    def daemon_received(self, link, request):
        if request.HasField("hello") and not link.stream.ended:
            self._never_seen.discard(link.rank.number)

    def daemon_sent(self, link, response):
        rank = link.rank
        if response.HasField("command"):
            for table, keep in zip(response.command.tables, response.command.keep_ids, strict=True):
                self._asked[_shard(rank, rank.specs[table].name), response.command.id].add(keep)

    def rank_received(self, rank, response):
        watch = self._watches[rank]
        watch.heard_at = self.world.now
        if response.HasField("grant"):
            watch.firm, watch.grants = response.grant.firm, watch.grants + 1
            assert watch.grants < 500, "grants go round in circles"
            if watch.cap is not None:
                watch.cap = max(response.grant.allowance_bytes, min(watch.cap, rank.machine.allowance.limit))
        for table in response.command.tables:
            if not _has_copies(rank.specs[table]):
                earlier = watch.unanswered.setdefault(table, response.command.id)
                assert earlier == response.command.id, "a second command came on counts older than the first"

    def rank_sent(self, rank, request):
        watch = self._watches[rank]
        assert not (request.HasField("hello") and watch.evicting), (
            "a hello gave counts from before an eviction"
        )
        for eviction in request.report.evictions:
            for table in eviction.tables:
                if watch.unanswered.get(table) == eviction.command_id:
                    del watch.unanswered[table]

    def rank_lost_stream(self, rank):
        self._watches[rank].unanswered.clear()
        self._watches[rank].heard_at = None

    def rank_grew(self, rank, before):
        cap = self._watches[rank].cap
        assert cap is None or rank.charged <= max(cap, before), f"rank {rank.number} grew past its allowance"

    def rank_evicts(self, team, rank, request):
        """Promise 4, and the end of promise 1."""
        watch = self._watches[rank]
        watch.evicting = True
        if not request.command_id:
            self.seen["local evictions"] += 1
            assert any(self._watches[r].may_evict for r in team.ranks), (
                "a local eviction, neither allowed nor cut off"
            )
            return
        self.seen["commands carried out"] += 1
        for name, keep in request.keep.items():
            assert (name, request.command_id) not in watch.applied, "a command was applied twice"
            watch.applied.add((name, request.command_id))
            assert keep in self._asked[_shard(rank, name), request.command_id], (
                "a table went below what was asked"
            )

    def rank_stepped(self, rank):
        self._watches[rank].evicting = False

    def team_stepped(self, team):
        """Promise 7."""
        copied = [spec.name for spec in team.ranks[0].specs if _has_copies(spec)]
        if team.damage_shared_at is not None:
            copied = [spec.name for spec in team.ranks[0].specs if spec.name in copied and not spec.spill_of]
        assert len({tuple(rank.ids[name] for name in copied) for rank in team.ranks}) == 1, "copies disagree"

    def step_begins(self, rank):
        watch = self._watches[rank]
        cut_off = watch.heard_at is None or self.world.now - watch.heard_at > SILENCE
        watch.grants = 0
        watch.may_evict = watch.firm or cut_off or not rank.machine.has_grant

    def unsettled(self):
        """What still differs from a calm job, if anything."""
        world = self.world
        job = world.daemon.machine.job
        if sum(worker.live for worker in job.roster.workers.values()) < world.scenario.world_size:
            return "a rank is not live"
        if job.commands.pending:
            return "a command is out"
        shards = {_shard(rank, name): count for rank in world.ranks for name, count in rank.ids.items()}
        ids = Counter()
        for (name, _), count in shards.items():
            ids[name] += count
        if job.budget.totals() != dict(ids):
            return f"the coordinator counts {job.budget.totals()}, and the ranks hold {ids}"
        status = snapshot(job, world.now)
        if status.held_back:
            return "the settings are still held back"
        if world.config.scope == "job" and (verdicts := job.budget.rule().decide(ids)):
            return f"the rule still fires: {verdicts}"
        scopes = [(job.budget.scope_of(job.roster.workers[rank.number]), rank.ids) for rank in world.ranks]
        if any(job.budget.rule(scope).at_floor(own if scope else ids) for scope, own in scopes):
            return None  # bytes that cannot be evicted may keep the job over its target
        if (held := sum(rank.charged for rank in world.ranks)) > world.target + 2 * len(shards):
            return f"the tables hold {held} of {world.target}"
        allowances = [rank.machine.allowance for rank in world.ranks]
        if (total := sum(allowance.limit for allowance in allowances)) > self.ceiling:
            return f"allowances sum to {total}, past the ceiling of {self.ceiling}"
        needs_no_room = world.config.tight or any(status.hosts_under_pressure.values())
        if not needs_no_room and any(a.limit <= a.held for a in allowances):
            return "a rank has no room"
        return None


def _has_copies(spec):
    return spec.placement and spec.placement.copies > 1


def _shard(rank, name):
    placement = next(spec.placement for spec in rank.specs if spec.name == name)
    return name, placement.shard if placement else rank.number
