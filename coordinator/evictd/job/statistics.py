"""The slow part of a report. Control does not depend on it, so what makes no sense is dropped and counted."""

from evictd.job.catalog import Catalog
from evictd.job.journal import Journal
from evictd.job.roster import Worker
from evictd.job.shards import Shards
from evictd.job.tuner import Tuner
from evictd_core.summaries import MAX_EVENTS, are_sound_scores, is_sound_cost, is_sound_curve
from evictd_core.tables import AGE_BOUNDS
from evictd_proto.v1 import coordinator_pb2 as pb


def take_statistics(
    worker: Worker, report: pb.Report, catalog: Catalog, journal: Journal, tuner: Tuner, shards: Shards | None
) -> None:
    """`shards` takes the scores, if they are wanted."""
    columns, pieces = worker.assignment.columns.tolist(), worker.assignment.pieces.tolist()
    dropped = int(not worker.assignment.spilling and report.HasField("disk"))
    restored = {own.table: min(own.restored, MAX_EVENTS) for own in report.disk.tables}
    for stats in report.stats:
        table = catalog.tables[columns[stats.table]] if stats.table < len(columns) else None
        if table is None or table.definition.spill_of or not _has_sane_totals(stats):
            dropped += 1
            continue
        dropped += _drop_bad_summaries(stats)
        shard, copy = divmod(pieces[stats.table], table.copies)
        if stats.miss_curve.HasField("cost"):
            tuner.note_cost(table.name, stats.miss_curve.cost, table.copies)
        if copy == 0:  # the first copy speaks for all
            journal.tables[table.name].add(stats)
            stats.misses += restored.get(stats.table, 0)  # To the curves, they are misses of memory.
            tuner.note(table, stats, shard)
            if shards and stats.scores:
                shards.record_scores(table, shard, stats.scores[:])
    journal.statistics_dropped(worker.rank, by_daemon=dropped, by_worker=report.dropped_statistics)


def _has_sane_totals(stats: pb.TableStats) -> bool:
    largest = max(stats.lookups, stats.misses, stats.turned_away, stats.returns, stats.non_finite)
    return largest <= MAX_EVENTS and len(stats.age_buckets) in (0, len(AGE_BOUNDS) + 1)


def _drop_bad_summaries(stats: pb.TableStats) -> int:
    dropped = 0
    if not is_sound_curve(stats.miss_curve.rows[:], stats.miss_curve.hits[:]):
        stats.ClearField("miss_curve")
        dropped += 1
    cost = stats.miss_curve.cost
    if not is_sound_cost(cost.samples, cost.first_order, cost.second_order):
        stats.miss_curve.ClearField("cost")
        dropped += 1
    if stats.scores and not are_sound_scores(stats.scores[:]):
        stats.ClearField("scores")
        dropped += 1
    return dropped
