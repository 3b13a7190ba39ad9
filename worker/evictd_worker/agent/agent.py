"""The trainer's handle on evictd."""

import atexit
import os
import socket
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from evictd_core.errors import InputError
from evictd_core.footprint import Footprint
from evictd_core.units import LARGEST, parse_count, parse_size
from evictd_proto.channel import DEFAULT_ADDRESS, Credentials
from evictd_worker.agent.binding import Stores
from evictd_worker.agent.connection import Connection
from evictd_worker.agent.copies import Copies
from evictd_worker.agent.declaration import Declaration
from evictd_worker.agent.machine import Agree, WorkerMachine
from evictd_worker.agent.start import is_required, seconds_to_wait
from evictd_worker.host_memory import memory_limit_id, read_host_memory
from evictd_worker.stores import Store
from evictd_worker.topology import Topology

if TYPE_CHECKING:
    from evictd_worker.distributed.calls import Calls

_STEP = "agent.step()"


class Agent:
    """Reports a rank's tables to the coordinator, holds them to its allowance, and carries out its commands.

    Make one on every rank, after any checkpoint is loaded, and call `step()` after each backward pass. Only the
    constructor waits for the coordinator, and unless it is `required`, nothing that the coordinator does raises.
    On ranks that hold replicas or column shards, the constructor and `step()` are collectives among those ranks.

    Args:
        stores: The rank's TBEs: `DynamicTBE`s, or anything that fits `evictd_worker.stores.Store`.
        address: `host:port` or `unix:PATH`. Default: `EVICTD_ADDRESS`, or 127.0.0.1:7451.
        rank, world_size: Default: from torchrun's environment, or torch.distributed, or a single process.
        topology: Places the tables that declare no placement. Without it, each rank holds its own row shard.
        footprint: The rank's other uses of memory, for the picture of its host.
        job: A coordinator serves one job, and refuses other names. Default: `EVICTD_JOB`.
        host: Names the rank's host, in `status` and in metrics. Default: the host name.
        credentials: Default: from the environment, as `Credentials.from_environment` reads it.
        start_timeout: Seconds to wait for the first allowance. Default: `EVICTD_START_TIMEOUT`, or 10.
        required: If no allowance comes, raise InputError with the cause, instead of warning and training without
            a budget. A coordinator that is lost later never raises. Default: `EVICTD_REQUIRED`, or False.
        offline_limit: Bytes that the tables may hold until a coordinator has been reached, such as "2GiB". Their own
            trigger counts hold until then too; a table restored with over twice as many rows stays near its size.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        address: str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        topology: Topology | None = None,
        footprint: Footprint | None = None,
        job: str | None = None,
        host: str | None = None,
        credentials: Credentials | None = None,
        start_timeout: float | None = None,
        required: bool | None = None,
        offline_limit: int | str | None = None,
    ) -> None:
        start_timeout, required = seconds_to_wait(start_timeout), is_required(required)
        rank, world_size = _find_rank(
            rank, topology.world_size if topology and not world_size else world_size
        )
        if topology and topology.world_size != world_size:
            raise InputError(f"{topology!r} does not fit a world of {world_size}")
        self._stores = Stores(stores, topology.placement(rank) if topology else None)
        declaration = Declaration(
            tbes=self._stores.tbes,
            rank=rank,
            world_size=world_size,
            incarnation=uuid.uuid4().hex,
            job=os.environ.get("EVICTD_JOB", "") if job is None else job,
            host=host or socket.gethostname(),
            memory_limit_id=memory_limit_id(),
            footprint=footprint or Footprint(),
        )
        limit = None if offline_limit is None else parse_size(offline_limit)
        self._machine = WorkerMachine(
            declaration, self._stores.counts(), offline_limit=limit, steerable=self._stores.steerable
        )
        self._machine.take_stats(self._stores.measures(), time.monotonic())
        credentials = credentials or Credentials.from_environment()
        credentials.check()
        address = address or os.environ.get("EVICTD_ADDRESS") or DEFAULT_ADDRESS
        copies = Copies(stores)
        self._free_bytes = partial(_free_bytes, copies)
        self._connection = Connection(self._machine, copies, address, credentials)

        self._pid: int | None = os.getpid()
        atexit.register(self.close)
        try:
            self._connection.open(start_timeout, required=required)
            self._stores.run(self._machine.start(self._stores.counts()), _smallest, self._connection.lock)
            self._stores.set_gate(_LockedGate(self._machine, self._connection))
            self._replicas = [
                _calls_among(pool.ranks) for pool in self._machine.allowance.pools if pool.replicas > 1
            ]
            for calls in self._replicas:
                calls.stand_in_for(_STEP, self._step)
        except BaseException:
            self.close()
            raise

    @property
    def connected(self) -> bool:
        """Whether a coordinator has answered on the present stream."""
        return self._machine.answered

    @property
    def allowance(self) -> int | None:
        """The bytes that this rank will not grow past, or None. A replica's bytes count divided by the replicas."""
        with self._connection.lock:
            allowance = self._machine.allowance
            return allowance.limit if allowance.binds else None

    def step(self) -> None:
        """Report the counts, and carry out the commands that have arrived. Call it between training steps."""
        if self._pid is None:
            raise InputError("the agent is closed")
        for calls in self._replicas:
            calls.make(_STEP)
        self._step()

    def _step(self, _heard: object = None) -> None:
        self._stores.step(self._machine, time.monotonic(), _smallest, self._connection.lock, self._free_bytes)
        self._connection.nudge()

    def close(self) -> None:
        """Leave the job, and lift the allowance. Takes at most two seconds, and is no collective."""
        if self._pid != os.getpid():
            return  # closed already, or a forked child, which must leave the parent's stream alone
        self._pid = None
        atexit.unregister(self.close)
        try:
            self._stores.set_gate(None)
            measures = self._stores.last_measures()
            with self._connection.lock:
                self._machine.take_stats(measures, time.monotonic())
        finally:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _LockedGate:
    def __init__(self, machine: WorkerMachine, connection: Connection) -> None:
        self._admit, self._lock = machine.admit, connection.lock

    def admit(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        with self._lock:
            return self._admit(wanted)


def _free_bytes(copies: Copies) -> int:
    """In doubt there is plenty, since a cut cannot be undone."""
    memory = read_host_memory()
    return memory.free + copies.excused_bytes(memory.free, time.monotonic()) if memory else LARGEST


def _smallest(request: Agree) -> list[int]:
    # Imported here because only tables with copies need torch.
    import torch

    from evictd_worker.distributed.groups import host_group

    values = torch.tensor(request.values, dtype=torch.int64, device="cpu")
    host_group(request.ranks, f"Agent() or {_STEP}").all_reduce(values, torch.distributed.ReduceOp.MIN)
    return values.tolist()


def _calls_among(ranks: tuple[int, ...]) -> "Calls":
    from evictd_worker.distributed.calls import calls_among

    return calls_among(ranks, "Agent()")


def _find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    found = 0, 1
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        try:
            found = parse_count(os.environ["RANK"], minimum=0), parse_count(os.environ["WORLD_SIZE"])
        except InputError as error:
            raise InputError(f"RANK or WORLD_SIZE in the environment: {error}") from None
    return found[0] if rank is None else rank, found[1] if world_size is None else world_size
