"""Promise 1: byte allowances that follow demand, and whose sum never passes the ceiling.

Each worker is *booked* at the most that it may hold: the larger of what it last confirmed and any grant since.
A rise is paid for only out of what is not booked, so bytes move to one worker only after another has
confirmed giving them up. A silent worker confirms nothing, and so keeps what it has.
"""

from collections.abc import Callable

from evictd.job.roster import Roster, Stream, Worker
from evictd_proto.v1 import coordinator_pb2 as pb

LEARNING_TIME = 3.0
"""Seconds after the daemon's start in which workers that hold an earlier daemon's grants will have called."""
PATIENCE = 2.0
"""Seconds that a worker has to give bytes up, before the others plan without them."""
PLENTY_OF_STEPS = 256
EVEN_PART = 0.2
"""The part of the free room that is shared evenly, so that an idle worker can start to grow."""


class Allowances:
    def __init__(self, roster: Roster, started: float, wake: Callable[[Stream], None]) -> None:
        self._roster = roster
        self._wake = wake
        self._learned_at = started + LEARNING_TIME
        self._inherited: int | None = None
        """The sum of the allowances that workers brought from an earlier daemon, if any did."""
        self.stale = False
        """Set when something calls for `rebalance`."""
        self._waiting = False
        self._passed_at = started

    def join(self, worker: Worker, report: pb.Report, *, was_missing: bool) -> None:
        """Start a stream's books from its hello. Grants on the last stream can no longer arrive."""
        worker.granted = report.allowance_bytes if report.HasField("allowance_bytes") else None
        worker.booked = max(worker.granted or 0, worker.held)
        worker.granted_room = worker.booked - worker.held
        worker.demand, worker.needs, worker.refused_step = report.demand_bytes, report.needs_bytes, -1
        if worker.granted is None:
            worker.restored = any(report.ids)
        elif was_missing:
            self._inherited = (self._inherited or 0) + worker.granted
        self.stale = True

    def note(self, worker: Worker, report: pb.Report, stream: Stream) -> None:
        worker.demand, worker.needs = report.demand_bytes, report.needs_bytes
        evictions = report.evictions
        if (
            evictions
            and worker.granted is not None
            and any(eviction.command_id == 0 for eviction in evictions)
        ):
            # A worker that evicts by itself keeps the room that it frees, even if it had been told to shrink.
            worker.granted = max(
                worker.granted, report.allowance_bytes * (report.grant_serial == stream.grant_serial)
            )
        before = worker.booked
        confirmed = max(report.allowance_bytes, worker.held, worker.granted or 0)
        worker.booked = confirmed if report.grant_serial == stream.grant_serial else max(before, confirmed)
        running_low = 2 * (worker.booked - worker.held) < worker.granted_room
        if running_low:
            worker.granted_room = worker.booked - worker.held
        if running_low or worker.needs or (self._waiting and (worker.booked < before or evictions)):
            self.stale = True

    def look_again(self, now: float, heartbeat: float) -> None:
        """Timeouts end without a report. While none is running, a rare pass is enough to even things out."""
        if self._waiting or self._roster.missing or now - self._passed_at >= 2 * heartbeat:
            self.stale, self._passed_at = True, now

    def lift(self) -> None:
        """Tell workers that there is no allowance."""
        self.stale = False
        for worker in self._roster.workers.values():
            if worker.stream and worker.stream.grant_serial == 0:
                self._send(worker.stream, pb.Grant(unlimited=True))

    def freeze(self, now: float) -> None:
        """Admit nothing. Nobody is refused either, since evicting would not help."""
        self.stale, self._waiting = False, True
        for worker in self._roster.workers.values():
            if worker.live and (worker.granted != 0 or self._wants_an_answer(worker, now)):
                self._grant(worker, 0, now)

    def rebalance(self, ceiling: int, now: float, *, relief_is_coming: bool, even: bool) -> None:
        """With `even`, each rank is held to an even part of the ceiling, whatever its demand."""
        self.stale = False
        pool = self._pool(ceiling, now)
        if pool is None or not self._roster.workers:
            return
        everyone = self._roster.workers.values()
        unbooked = pool - sum(worker.booked for worker in everyone)
        movable = [w for w in everyone if w.live and (w.needs or not self._is_dragging(w, now))]
        free = unbooked + sum(worker.booked - worker.held for worker in movable)
        if even:
            part = ceiling // self._roster.world_size
            rooms = {w: max(0, min(part - w.held, _host_room(w))) for w in movable}
        else:
            rooms = _share_out(free, movable)

        rising = [w for w in movable if _should_rise(w, rooms[w], free // len(movable))]
        shortfall = sum(max(0, w.held + rooms[w] - w.booked) for w in rising) - unbooked
        reclaiming = self._reclaim(shortfall, rooms, now)
        self._waiting = shortfall > 0 or any(worker.needs for worker in movable)
        for worker in sorted(rising, key=lambda w: -w.needs):
            allowance = max(0, min(worker.held + rooms[worker], worker.booked + unbooked))
            if worker.granted is None and reclaiming and 2 * (allowance - worker.held) < rooms[worker]:
                continue  # it is waiting to start, and a fuller first allowance is moments away
            if worker.granted is None or allowance > max(worker.granted, worker.held):
                unbooked -= max(0, allowance - worker.booked)
                self._grant(worker, allowance, now)

        for worker in movable:
            if not worker.needs or worker.granted is None:
                continue
            # Restored rows are for the rule to judge, and the room reserved for a missing rank may yet come free.
            spared = relief_is_coming or (worker.restored and self._roster.missing and free < 0)
            if rooms[worker] < worker.needs and not spared and worker.step > worker.refused_step:
                worker.refused_step = worker.step
                self._grant(worker, worker.granted, now, refused=True)
            elif self._wants_an_answer(worker, now):
                self._grant(worker, worker.granted, now)

    def _pool(self, ceiling: int, now: float) -> int | None:
        """The bytes that the ranks seen so far may be booked at in all. None while that cannot be known."""
        missing = self._roster.missing
        if not missing:
            return ceiling
        if self._inherited is not None:
            return min(ceiling, self._inherited)  # the missing ranks may hold all the rest
        if now < self._learned_at:
            return None
        return ceiling * (self._roster.world_size - missing) // self._roster.world_size

    def _reclaim(self, shortfall: int, rooms: dict[Worker, int], now: float) -> bool:
        """Take room back from those with most to spare. Returns whether any is on its way."""
        returning = sum(_returning(worker) for worker in rooms)
        surplus = {w: (w.granted or 0) - w.held - room for w, room in rooms.items()}
        for worker in sorted((w for w in rooms if surplus[w] > 0), key=lambda w: -surplus[w]):
            if returning < shortfall or surplus[worker] > _host_room(worker):
                returning += surplus[worker]
                self._grant(worker, worker.held + rooms[worker], now)
        return returning > 0

    def _is_dragging(self, worker: Worker, now: float) -> bool:
        return _returning(worker) > 0 and now - worker.granted_at > PATIENCE

    def _wants_an_answer(self, worker: Worker, now: float) -> bool:
        """A full worker that hears nothing takes the coordinator for dead, and evicts by itself."""
        return worker.needs > 0 and now - worker.granted_at >= 1

    def _grant(self, worker: Worker, allowance: int, now: float, *, refused: bool = False) -> None:
        assert worker.stream is not None
        if not _returning(worker) or allowance >= worker.booked or worker.needs:
            worker.granted_at = now  # a second cut does not renew a slow worker's time for the first
        worker.granted, worker.booked = allowance, max(worker.booked, allowance)
        worker.granted_room = allowance - worker.held
        self._send(worker.stream, pb.Grant(allowance_bytes=allowance, refused=refused))

    def _send(self, stream: Stream, grant: pb.Grant) -> None:
        stream.grant_serial += 1
        grant.serial = stream.grant_serial
        stream.grant = grant
        self._wake(stream)


def _share_out(free: int, workers: list[Worker]) -> dict[Worker, int]:
    """The room to grow that each worker should have: what the full ones need, and the rest mostly by demand."""
    needs = sum(worker.needs for worker in workers)
    met = needs <= free
    spare = max(0, free - needs if met else free)
    demand = sum(worker.demand for worker in workers)
    even = spare * (EVEN_PART if demand else 1) / max(1, len(workers))
    per_demand = spare * (1 - EVEN_PART) / max(1, demand)
    return {w: min(w.needs * met + int(even + w.demand * per_demand), _host_room(w)) for w in workers}


def _host_room(worker: Worker) -> int:
    """A host's ranks together may grow into half of its free memory, however far off the ceiling is."""
    host = worker.host
    if not host.total:
        return 2**62
    return max(0, host.free - host.untouchable) // (2 * len(host.workers) * worker.holding.most_replicas)


def _should_rise(worker: Worker, room: int, even_room: int) -> bool:
    """Small corrections are not worth a message, nor is more room for a worker that has plenty."""
    if worker.granted is None:
        return True
    has = max(0, worker.granted - worker.held)
    if worker.needs:
        return has < room
    return has < 0.7 * room and has < max(even_room // 2, PLENTY_OF_STEPS * worker.demand)


def _returning(worker: Worker) -> int:
    """The bytes that a worker was told to give up and has not confirmed."""
    return max(0, worker.booked - max(worker.granted or 0, worker.held))
