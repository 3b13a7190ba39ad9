"""The limits on what a peer may send, and the checks that hold a message to them."""

from collections.abc import Sequence

from evictd.job.refusals import Code, Refusal, malformed
from evictd_core.errors import InputError
from evictd_core.tables import MAX_NAME_LENGTH, check_name
from evictd_core.units import LARGEST
from evictd_proto import OLDEST_PROTOCOL, PROTOCOL
from evictd_proto.v1 import coordinator_pb2 as pb

MAX_WORKERS = 65_536
MAX_TABLES = 4_096
MAX_SHARDS = 2**24
"""Ranks times tables."""
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_WORKER_BYTES = 2**46
"""64 TiB on one rank. Sums over all ranks then fit 64 bits."""
MAX_REPORTS_PER_SECOND = 2_000
MAX_EVICTIONS_IN_REPORT = 2 * MAX_TABLES
HELLO_TIMEOUT = 10.0


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise Refusal(Code.RESOURCE_EXHAUSTED, f"{what} is {value:,}, and the limit is {limit:,}")


def check_plausible(what: str, value: float, limit: int = MAX_WORKER_BYTES) -> None:
    if value > limit:
        raise malformed(f"{what} is {value:,.0f}, which is absurd; the limit is {limit:,}")


def check_hello(hello: pb.Hello) -> None:
    """Everything that can be checked without knowing the job."""
    if hello.protocol > PROTOCOL:
        reason = f"the worker speaks protocol {hello.protocol} and this daemon {PROTOCOL}; upgrade the daemon"
        raise Refusal(Code.UNIMPLEMENTED, reason)
    if hello.protocol == 0:
        raise malformed(f"the hello names no protocol; set it to {OLDEST_PROTOCOL}")
    check_limit("the world size", hello.world_size, MAX_WORKERS)
    if hello.rank >= hello.world_size:
        raise malformed(f"rank {hello.rank} does not exist in a world of {hello.world_size}")
    _check_name("job", hello.job, required=False)
    _check_name("host", hello.host, required=False)
    _check_name("memory limit", hello.memory_limit_id, required=False)
    _check_name("incarnation", hello.incarnation)
    check_plausible("last_command_id", hello.last_command_id, LARGEST)
    for tier in (hello.footprint.ddr, hello.footprint.hbm):
        check_plausible("the footprint", tier.static_bytes + tier.dense_bytes + tier.kjt_bytes)
    check_plausible("hbm_total_bytes", hello.footprint.hbm_total_bytes)

    check_limit("the number of TBEs", len(hello.tbes), MAX_TABLES)
    table_count = sum(len(tbe.tables) for tbe in hello.tbes)
    check_limit("the number of tables", table_count, MAX_TABLES)
    names = set()
    for tbe in hello.tbes:
        _check_name("TBE", tbe.name)
        for table in tbe.tables:
            _check_table(table, hello.world_size)
            if table.name in names:
                raise malformed(f"table {table.name!r} is declared twice; table names are unique in a job")
            names.add(table.name)
        _check_spilled_tables(tbe)
    if len(hello.report.ids) != table_count:
        raise malformed(f"the hello declares {table_count} tables but has {len(hello.report.ids)} counts")
    check_report(hello.report, table_count)


def check_report(report: pb.Report, table_count: int) -> None:
    """All but the statistics, and the size of the counts, which is checked where they are multiplied out."""
    if len(report.ids) not in (0, table_count):
        raise malformed(f"the report has {len(report.ids)} counts for {table_count} tables")
    total = report.host_memory.total_bytes
    largest = max(report.step, report.allowance_bytes, report.demand_bytes, report.needs_bytes, total)
    if largest > LARGEST:
        check_plausible("a figure in the report", largest, LARGEST)
    if evictions := report.evictions:
        check_limit("the number of evictions in a report", len(evictions), MAX_EVICTIONS_IN_REPORT)
        for eviction in evictions:
            if not len(eviction.tables) == len(eviction.freed_ids) == len(eviction.left_ids):
                raise malformed("an eviction's tables, freed_ids and left_ids differ in length")
            _check_table_numbers(eviction.tables, table_count)
            check_plausible("an eviction's count", max([0, *eviction.freed_ids, *eviction.left_ids]), 2**36)


def _check_name(kind: str, name: str, *, required: bool = True) -> None:
    if len(name) > MAX_NAME_LENGTH:
        check_limit(f"the length of the {kind} name {name[:20]!r}...", len(name), MAX_NAME_LENGTH)
    if required and not name:
        raise malformed(f"the {kind} name is empty")
    try:
        if name:
            check_name(kind, name)
    except InputError as error:
        raise malformed(str(error)) from None


def _check_table(table: pb.Table, world_size: int) -> None:
    _check_name("table", table.name)
    if not 1 <= table.row_bytes <= 2**24:
        raise malformed(f"table {table.name!r} has row_bytes {table.row_bytes}; allowed: 1 to 2^24")
    if max(table.fixed_bytes, table.trigger_count) > MAX_WORKER_BYTES:
        raise malformed(f"table {table.name!r} has an absurd fixed_bytes or trigger_count; the limit is 2^46")
    if table.keep_count > table.trigger_count:
        raise malformed(
            f"table {table.name!r} has keep_count {table.keep_count} above trigger_count {table.trigger_count}"
        )
    if table.HasField("placement"):
        part = table.placement
        shards, blocks, replicas = part.shards or 1, part.blocks or 1, part.replicas or 1
        exists = part.shard < shards and part.block < blocks and part.replica < replicas
        if not exists or shards * blocks * replicas > world_size:
            raise malformed(
                f"table {table.name!r}: shard {part.shard} of {shards}, block {part.block} of {blocks} and "
                f"replica {part.replica} of {replicas} do not fit a world of {world_size}"
            )


def _check_spilled_tables(tbe: pb.Tbe) -> None:
    unclaimed: dict[str, pb.Table] = {}
    for table in tbe.tables:
        if not table.spill_of:
            if table.disk_row_bytes:
                raise malformed(f"table {table.name!r} has disk_row_bytes but no spill_of")
            unclaimed[table.name] = table
            continue
        _check_name("table", table.spill_of)
        subject = f"the spilled rows of table {table.spill_of!r}"
        if (owner := unclaimed.pop(table.spill_of, None)) is None:
            raise malformed(f"{subject} must be declared once, after that table and in its TBE")
        if not 1 <= table.disk_row_bytes <= 2**24:
            raise malformed(f"{subject} have disk_row_bytes {table.disk_row_bytes}; allowed: 1 to 2^24")
        if not table.not_evictable:
            raise malformed(f"{subject} must be declared as not_evictable")
        if (table.HasField("placement"), table.placement) != (owner.HasField("placement"), owner.placement):
            raise malformed(f"{subject} must have the placement of that table")


def _check_table_numbers(numbers: Sequence[int], table_count: int) -> None:
    if numbers and max(numbers) >= table_count:
        raise malformed(f"unknown table number {max(numbers)}; the hello declared {table_count} tables")
    if len(set(numbers)) < len(numbers):
        raise malformed("a table number is repeated")


class RateLimit:
    """A token bucket, deep enough for the backlog that builds up while the daemon is stopped."""

    __slots__ = ("_refilled", "_tokens")
    _DEPTH = 5.0 * MAX_REPORTS_PER_SECOND

    def __init__(self, now: float) -> None:
        self._tokens = self._DEPTH
        self._refilled = now

    def spend(self, now: float) -> None:
        tokens = self._tokens + (now - self._refilled) * MAX_REPORTS_PER_SECOND
        self._tokens, self._refilled = (tokens if tokens < self._DEPTH else self._DEPTH) - 1, now
        if self._tokens < 0:
            reason = f"more than {MAX_REPORTS_PER_SECOND:,} reports a second; follow the pace"
            raise Refusal(Code.RESOURCE_EXHAUSTED, reason)
