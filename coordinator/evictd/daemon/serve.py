"""The daemon, from its start to its clean stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evictd.config import Config, describe_reserve
from evictd.daemon import operators
from evictd.daemon.access import Access
from evictd.daemon.handshakes import Handshakes
from evictd.daemon.history_file import HistoryFile
from evictd.daemon.listening import listen
from evictd.daemon.logs import log, set_up_logging
from evictd.daemon.metrics import Reading
from evictd.daemon.reloading import Reloader, content_of
from evictd.daemon.rotation import Rotation
from evictd.daemon.state_file import as_fields, read_mark, read_overrides, state_path, write_mark
from evictd.daemon.streams import SERVICE, StreamServer
from evictd.daemon.web import WebServer
from evictd.job.archive import Archive
from evictd.job.checks import MAX_MESSAGE_BYTES, MAX_WORKERS
from evictd.job.machine import CoordinatorMachine, RunningJob
from evictd.job.status import VERSION

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second daemon would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.server.max_pending_requests", MAX_WORKERS),  # a whole job connects at once
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_WORKERS),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),  # faster than workers ping, or they earn a GOAWAY
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.bdp_probe", 0),  # reports are small, and each would bring a ping to size the window
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
)


def serve(load: Callable[[], Config], config_path: Path | None) -> None:
    """Run until SIGTERM or SIGINT. `load` reads the settings, now and at each reload."""
    content = content_of(config_path)
    config = load()
    set_up_logging(config.log_format, config.log_level)
    _tune_process()
    asyncio.run(_serve(config, load, config_path, content))


def _tune_process() -> None:
    # Each worker takes a file descriptor, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A full collection walks every stream's objects and stalls commands; make them rare.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def _store_mark(state_file: Path | None, running: RunningJob | None) -> None:
    try:
        if state_file:
            write_mark(state_file, running)
    except OSError as error:
        log(logging.WARNING, "state_not_stored", {"file": str(state_file), "cause": error.strerror})


def _log_and_keep(archive: Archive, level: int, event: str, fields: Mapping[str, object]) -> None:
    log(level, event, fields)
    archive.note_logged(time.time(), level, event, fields)


async def _serve(
    config: Config, load: Callable[[], Config], config_path: Path | None, content: bytes | None
) -> None:
    loop = asyncio.get_running_loop()
    access, state_file, archive = Access(config), state_path(config), Archive()
    machine = CoordinatorMachine(
        config,
        loop.time(),
        log=partial(_log_and_keep, archive),
        epoch=time.time() - loop.time(),
        running=read_mark(state_file),
        remember=partial(_store_mark, state_file),
        archive=archive,
    )
    machine.override(overrides := read_overrides(state_file))
    journal, streams = machine.journal, StreamServer(machine, access)
    reloader, rotation = Reloader(load, machine, streams), Rotation(access, streams, journal)

    def reload() -> None:
        reloader.reload()
        rotation.reload()

    stopping, stopped = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, reload)

    handshakes = Handshakes(journal)
    server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[handshakes] if config.tls_cert else [])
    calls = operators.Operators(machine, streams, access, state_file)
    server.add_generic_rpc_handlers((streams.handler(), calls.handler()))
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for service in (SERVICE, operators.SERVICE):
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    services = (SERVICE, operators.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)

    tls, mutual = access.certificates, bool(config.tls_client_ca)
    credentials = handshakes.credentials(tls.initial, tls.take_unserved, mutual=mutual) if tls else None
    address = listen(server, config, credentials)
    # Only now that the address is ours, or this would be another daemon's file.
    history_file = HistoryFile(state_file, journal) if state_file else None
    if history_file:
        history_file.restore()
    await server.start()
    try:
        web = WebServer(
            config.metrics_listen, lambda: Reading.of(machine, loop.time()), lambda: bool(machine.woken)
        )
        watching = [
            asyncio.create_task(reloader.watch(config_path, content)),
            asyncio.create_task(rotation.watch()),
        ]
        storing = asyncio.create_task(history_file.keep_up(stopped)) if history_file else None
        streams.run()
        web.ready = True
        journal.info(
            "listening",
            address=address,
            metrics=web.address,
            memory_target=config.memory_target,
            disk_target=config.disk_target,
            version=VERSION,
        )
        if config.memory_target == "auto":
            journal.info("automatic_target", reserve=describe_reserve(config.checkpoint_copies))
        if overrides.memory_target or overrides.paused:
            journal.warn("overrides_restored", **as_fields(overrides), file=str(state_file))

        await stopping.wait()
        journal.info("stopping")
        web.ready = False
        for task in watching:
            task.cancel()
        await checks.enter_graceful_shutdown()
        streams.stop()
    finally:
        await server.stop(grace=1)
    machine.job.disk_periods.close(loop.time())
    stopped.set()
    if storing:
        await storing
