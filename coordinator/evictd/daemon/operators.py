"""The operator's calls."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from evictd.daemon.access import Access, Context
from evictd.daemon.answers import Outbox, history
from evictd.daemon.logs import log
from evictd.daemon.state_file import as_fields, write_overrides
from evictd.daemon.streams import StreamServer
from evictd.job import manual
from evictd.job.machine import CoordinatorMachine
from evictd.job.names import no_table, table_names
from evictd.job.refusals import Code, Refusal, malformed
from evictd.job.status import beyond_hosts, snapshot
from evictd_core.errors import InputError
from evictd_core.units import LARGEST, format_size
from evictd_proto.v1 import operator_pb2 as operator

_DESCRIPTOR = operator.DESCRIPTOR.services_by_name["OperatorService"]
SERVICE = _DESCRIPTOR.full_name


def _beyond_own_host(target: int) -> str:
    """Before a worker has told of its host, the daemon's own is the best guess."""
    if target <= (total := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        return ""
    return (
        f"the target, {format_size(target)}, is more than the {format_size(total)} of the daemon's host, "
        "and no worker has told of its own yet"
    )


class Operators:
    """Each method is named for the call that it answers."""

    def __init__(
        self, machine: CoordinatorMachine, streams: StreamServer, access: Access, state_file: Path | None
    ) -> None:
        self._machine, self._streams, self._access, self._state_file = machine, streams, access, state_file
        self._now = asyncio.get_running_loop().time

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._guarded(method.name, method.input_type.name)
            )
            for method in _DESCRIPTOR.methods
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def GetStatus(self, request: operator.GetStatusRequest) -> operator.GetStatusResponse:
        return snapshot(self._machine.job, self._now(), request.limit)

    def GetHistory(self, request: operator.GetHistoryRequest) -> bytes:
        job = self._machine.job
        answer = history(job.journal, request, job.disk_periods.so_far(self._now()))
        if (
            request.table
            and not answer
            and (names := table_names(job.catalog))
            and request.table not in names
        ):
            raise no_table(request.table, names, job.catalog, for_a_tbe="name one of its tables")
        return answer

    def Evict(self, request: operator.EvictRequest) -> operator.EvictResponse:
        return manual.evict(self._machine.job, request, self._now())

    def SetPaused(self, request: operator.SetPausedRequest) -> operator.SetPausedResponse:
        overrides = operator.Overrides()
        overrides.CopyFrom(self._machine.overrides)
        overrides.paused = request.paused
        return operator.SetPausedResponse(stored=self._override(overrides))

    def SetTarget(self, request: operator.SetTargetRequest) -> operator.SetTargetResponse:
        if request.HasField("memory_target") and not 0 < request.memory_target <= LARGEST:
            raise malformed(f"a memory target is from 1 to 2^53 bytes, not {request.memory_target}")
        if request.HasField("ceiling") and not 0 < request.memory_target < request.ceiling <= LARGEST:
            sizes = format_size(request.ceiling), format_size(request.memory_target)
            raise malformed("the ceiling, {}, must be more than the target, {}".format(*sizes))
        if request.memory_target and not request.force:
            self._machine.check_target(request.memory_target)
        overrides = operator.Overrides(
            memory_target=request.memory_target or None,
            ceiling=request.ceiling or None,
            paused=self._machine.overrides.paused,
        )
        lifted = self._machine.overrides.ceiling if request.memory_target and not request.ceiling else 0
        stored, job = self._override(overrides, force=request.force), self._machine.job
        warning = beyond_hosts(job) if job.roster.workers else _beyond_own_host(request.memory_target)
        if lifted:
            gone = (
                f"the ceiling of {format_size(lifted)} that an operator had set is lifted; --ceiling sets one"
            )
            warning = "; ".join(filter(None, (warning, gone)))
        return operator.SetTargetResponse(stored=stored, warning=warning)

    def ClearOverrides(self, _request: operator.ClearOverridesRequest) -> operator.ClearOverridesResponse:
        return operator.ClearOverridesResponse(stored=self._override(operator.Overrides()))

    def RemoveRank(self, request: operator.RemoveRankRequest) -> operator.RemoveRankResponse:
        self._machine.remove_rank(request.rank, self._now())
        return operator.RemoveRankResponse()

    def _override(self, overrides: operator.Overrides, *, force: bool = False) -> bool:
        """A full disk must not stop an operator from stepping in, so the change holds even if it is not stored."""
        self._machine.override(overrides, force=force)
        self._machine.journal.info("overridden", **as_fields(overrides))
        if self._state_file is None:
            return False
        try:
            write_overrides(self._state_file, overrides)
        except OSError as error:
            self._machine.journal.warn("state_not_stored", file=str(self._state_file), cause=error.strerror)
            return False
        return True

    def _guarded(self, name: str, request_type: str) -> Callable[[bytes, Context], Awaitable[bytes]]:
        answer: Callable[[Any], Message | bytes] = getattr(self, name)
        outbox = Outbox()

        def encoded(request: Message) -> bytes:
            made = answer(request)
            return made if isinstance(made, bytes) else made.SerializeToString()

        async def call(data: bytes, context: Context) -> bytes:
            try:
                try:
                    request = getattr(operator, request_type).FromString(data)
                except DecodeError:
                    raise malformed(f"the message is no {request_type}") from None
                reads = name.startswith("Get") or getattr(request, "dry_run", False)
                log(logging.DEBUG, "call", {"method": name, "peer": context.peer()})
                self._access.check(context, changes=not reads)
                return await outbox.send(context, lambda: encoded(request))
            except Refusal as refusal:
                code, reason = refusal.code, str(refusal)
            except InputError as error:
                code, reason = Code.FAILED_PRECONDITION, str(error)
            finally:
                self._streams.run()
            return await context.abort(grpc.StatusCode[code.name], reason)

        return call
