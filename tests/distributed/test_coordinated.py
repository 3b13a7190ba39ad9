"""Sharded jobs under a real daemon."""

import pytest
import torch
import torch.distributed as dist

from evictd_core.accounting import SHARDING_TYPES
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import DynamicTBE, Table, Topology
from evictd_worker.distributed import ReplicatedTBE, row_shard
from tests.distributed import models, trainer
from tests.distributed.models import DIM
from tests.distributed.trainer import here, settle, torchrec_model, totals, train, train_on, training
from tests.support.daemon import Daemon
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("ranks")

TARGET = 600_000
FAULTY = 1


def ask(daemon, request):
    with daemon.client() as client:
        return client.call(request)


def replicated_model():
    tables = [Table(name, DIM, features=models.FEATURES[name]) for name in models.DYNAMIC]
    tbe = ReplicatedTBE("sparse", tables)
    return models.Model(models.KeyedTBE(tbe)), [tbe], {}


@pytest.mark.parametrize("kind", [*SHARDING_TYPES, "plain replicas"])
def test_ids_count_once_and_copies_agree_through_faults(jobs, kind):
    job = jobs[4]
    build = (replicated_model,) if kind == "plain replicas" else (torchrec_model, kind)
    with Daemon("--memory-target", TARGET) as daemon, Relay(daemon.address) as relay:
        addresses = [relay.address if rank == FAULTY else daemon.address for rank in range(4)]
        with training(job, addresses, *build):
            job.run(train, 3)
            batches = [models.random_bags(step, rank) for step in range(3) for rank in range(4)]
            users = {one for bags in batches for bag in bags["user"] + bags["friend"] for one in bag}
            assert settle(job, daemon)["user"][0] == len(users)

            # A command reaches one rank late, and meanwhile another rank has no IDs to look up.
            relay.hold()
            for table in models.DYNAMIC:
                ask(daemon, operator.EvictRequest(table=table, keep=20))
            wait_until(
                lambda: min(ids for ids, _ in totals(job.run(train, 1, idle_rank=2, span=1)).values()) < 45,
                "the other ranks to evict",
            )
            relay.resume()
            assert {ids for ids, _ in settle(job, daemon).values()} <= {20, 21}  # ID 0 may have come back

            # One rank loses the coordinator, and new IDs use up its allowance.
            relay.cut()
            wait_until(lambda: not job.run(trainer.connected)[FAULTY], "the rank to notice")
            before = job.run(trainer.holdings)[FAULTY]
            for _ in range(15):
                held = job.run(train, 2, span=200, drift=200)
                assert sum(size for _, size in totals(held).values()) <= 1.1 * TARGET
            assert any(
                part.turned_away or part.evicted > before[name].evicted for name, part in held[FAULTY].items()
            )
            assert all(max(part.ids) > 25 * 200 * 2**40 for part in held[FAULTY].values()), "it learns on"

            relay.resume()
            wait_until(lambda: job.run(trainer.connected)[FAULTY], "the rank to return")
            wait_until(lambda: sum(size for _, size in settle(job, daemon).values()) <= TARGET, "the target")


def test_patterned_ids_are_not_evicted_while_the_job_has_room(jobs):
    bags = {"user": [list(range(0, 4000, 4))]}
    with Daemon("--memory-target", 1100 * models.SPEC.row_bytes + 4 * models.SPEC.fixed_bytes) as daemon:
        with training(jobs[4], daemon.address, torchrec_model, "row_wise", tables=["user"]):
            wait_until(lambda: totals(jobs[4].run(train_on, bags))["user"][0] == 1000, "all IDs to have rows")
            assert settle(jobs[4], daemon)["user"][0] == 1000
        assert daemon.status().tables["user"].evicted == 0


def test_a_keep_limit_is_divided_exactly(jobs):
    tables = [Table("user", DIM, trigger_count=5000, keep_count=4091)]
    with (
        Daemon("--memory-target", "1GiB") as daemon,
        training(jobs[2], daemon.address, torchrec_model, "row_wise", tables=tables),
    ):
        jobs[2].run(train_on, {"user": [list(range(5001))]})
        wait_until(lambda: settle(jobs[2], daemon)["user"][0] == 4091, "4,091 rows")


def test_per_rank_counts_are_multiplied_by_the_row_shards(jobs):
    tables = [Table(name, DIM, trigger_count=100, counts_per_rank=True) for name in models.DYNAMIC]
    with (
        Daemon("--memory-target", "1GiB") as daemon,
        training(
            jobs[4], daemon.address, torchrec_model, ["row_wise", "grid_shard", "column_wise"], tables=tables
        ),
    ):
        triggers = {name: table.trigger_count for name, table in daemon.status().tables.items()}
    assert triggers == {"user": 400, "item": 200, "seller": 100}


def staged_model(order, sizes, gathers):
    topology = Topology(4, order, **sizes)
    here.position = topology.coordinates(dist.get_rank())
    here.shards = topology.sizes["tp"]
    names = [["user"], ["item"]][here.position["pp"]] if "pp" in sizes else ["user", "item"]
    tables = [Table(name, 4, trigger_count={"user": 100, "item": 200}[name]) for name in names]
    name = "+".join(names)
    tbe = ReplicatedTBE(name, tables, topology=topology) if gathers else DynamicTBE(name, tables)
    here.ids = torch.arange(160) + 100 * here.position["dp"] if gathers else torch.arange(260)
    return tbe, [tbe], {"topology": topology}


def look_up_own_part():
    own = here.ids[row_shard(here.ids, here.shards) == here.position["tp"]]
    sum(rows.sum() for rows in here.model(dict.fromkeys(here.model.tables, own)).values()).backward()


@pytest.mark.parametrize(
    ("sizes", "orders", "gathers"),
    [({"pp": 2}, ("tp-dp-pp", "tp-pp-dp"), True), ({"tp": 2}, ("tp-dp-pp", "dp-tp-pp"), False)],
    ids=["stages own different tables", "the agent places plain tables"],
)
def test_the_same_model_gets_the_same_decisions_under_either_order(jobs, sizes, orders, gathers):
    def outcome(order):
        with (
            Daemon("--memory-target", "1GiB") as daemon,
            training(jobs[4], daemon.address, staged_model, order, sizes, gathers),
        ):
            ask(daemon, operator.SetPausedRequest(paused=True))  # so that it decides on all reports at once
            jobs[4].run(look_up_own_part)
            assert {name: ids for name, (ids, _) in settle(jobs[4], daemon).items()} == {
                "user": 260,
                "item": 260,
            }
            ask(daemon, operator.SetPausedRequest(paused=False))
            wait_until(
                lambda: [ids for _, (ids, _) in sorted(settle(jobs[4], daemon).items())] == [180, 90],
                "evictions",
            )
            held = jobs[4].run(trainer.holdings)
            kept = {(name, one) for parts in held for name, part in parts.items() for one in part.ids}
            decisions = daemon.history()
            return kept, {d.tbe: (list(d.reasons), dict(d.counts), dict(d.victims)) for d in decisions}

    assert outcome(orders[0]) == outcome(orders[1])
