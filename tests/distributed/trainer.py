"""A rank's model and agent, which live on between the calls of a test."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch.distributed as dist

from evictd_worker import Agent
from evictd_worker.torchrec import dynamic_stores
from tests.distributed import models
from tests.support.waiting import wait_until

here = SimpleNamespace()


@contextmanager
def training(job, addresses, build, *arguments, **options):
    """`build` runs on each rank and returns its model, its stores and further arguments for its agent."""
    addresses = [addresses] * job.world_size if isinstance(addresses, str) else addresses
    job.run(_start, addresses, build, arguments, options)
    yield
    job.run(_stop)


def torchrec_model(kinds, **options):
    model = models.sharded(kinds, **options)
    return model, dynamic_stores(model), {}


def _start(addresses, build, arguments, options):
    if hasattr(here, "agent"):
        _stop()  # an earlier test failed
    here.model, here.stores, agent_options = build(*arguments, **options)
    here.agent = Agent(here.stores, addresses[dist.get_rank()], start_timeout=60, **agent_options)
    here.step = 0
    here.placement = (
        agent_options["topology"].placement(dist.get_rank()) if "topology" in agent_options else None
    )


def _stop():
    here.agent.close()
    vars(here).clear()


def train(steps, *, idle_rank=None, **stream):
    """Train on random batches, and check the copies after every step."""
    for _ in range(steps):
        bags = models.random_bags(here.step, dist.get_rank(), **stream)
        if dist.get_rank() == idle_rank:
            bags = {key: [[]] * len(samples) for key, samples in bags.items()}
        train_on(bags)
    return holdings()


def train_on(bags):
    models.loss_of(here.model(models.jagged(bags))).backward()
    return step()


def step():
    here.agent.step()
    here.step += 1
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own := holdings())
    for name, part in own.items():
        for rank in part.placement.copy_ranks:
            assert everyones[rank][name].ids == part.ids, f"step {here.step}: {name} differs on rank {rank}"
    return own


def holdings():
    held = {}
    for store in here.stores:
        for spec in store.table_specs():
            ids = store.ids(spec.name).tolist()
            held[spec.name] = SimpleNamespace(
                ids=ids,
                placement=spec.placement or here.placement,
                bytes=spec.fixed_bytes + len(ids) * spec.row_bytes,
                turned_away=store.stats()[spec.name].turned_away,
                evicted=sum(store.stats()[spec.name].age_buckets),
            )
    assert sum(part.bytes for part in held.values()) == sum(store.nbytes for store in here.stores)
    return held


def connected():
    return here.agent.connected


def totals(by_rank):
    """{table: (distinct IDs, bytes of one replica)}, from each rank's `holdings`."""
    names = {name for held in by_rank for name in held}
    parts = {name: [held[name] for held in by_rank if name in held] for name in names}
    return {
        name: (
            len({one for part in own for one in part.ids}),
            sum(part.bytes for part in own if part.placement.replica == 0),
        )
        for name, own in parts.items()
    }


def counted(daemon):
    return {name: (table.ids, table.bytes) for name, table in daemon.status().tables.items()}


def settle(job, daemon):
    """Step without training until the coordinator's books match the ranks', and no command is open."""

    def settled():
        held = totals(job.run(step))
        return all(each.state != "pending" for each in daemon.history()) and counted(daemon) == held and held

    return wait_until(settled, "the coordinator's counts and bytes to equal the ranks' own")
