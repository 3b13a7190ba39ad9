"""What `status` draws."""

import fcntl
import io
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest
from rich.console import Console

from evictd.cli.history import describe
from evictd.cli.status import fit, render
from evictd_core.footprint import Footprint, TierUse
from evictd_core.summaries import MissCurve
from evictd_proto.v1 import operator_pb2 as operator
from evictd_worker import Agent
from tests.support.counting import CountingStore, spec
from tests.support.daemon import EVICTD, Daemon
from tests.support.rig import Rig


def drawn(view):
    screen = Console(file=io.StringIO(), width=80, height=24)
    screen.print(view(screen))
    return screen.file.getvalue()


@pytest.fixture(scope="module")
def huge():
    """500 tables with long names in a world of 4,096 ranks, one of them silent."""
    rig = Rig(2**50, world_size=4096)
    name = "user_clicked_item_category_cross_{:03}".format
    tbes = {
        f"the_sparse_architecture_{tbe}": [
            spec(name(tbe * 25 + n), 999_999, counts_per_rank=True) for n in range(25)
        ]
        for tbe in range(20)
    }
    gpu = Footprint(
        ddr=TierUse(static=1023 * 2**30), hbm=TierUse(dense=1023 * 2**20, kjt=1023 * 2**10), hbm_total=2**36
    )
    ids = {name(n): 900_000 for n in range(500)} | {name(321): 3_000_000}
    trainers = [
        rig.join(
            rank,
            tbes,
            ids,
            host=f"trainer-{rank:04}.gpu.cluster.local",
            footprint=gpu,
            host_memory=lambda: (2**42, 2**41),
        )
        for rank in range(4066, 4096)
    ]
    trainers[0].tables[0].curves = {name(n): MissCurve(steps=1, rows=[10**9], hits=[n]) for n in range(25)}
    rig.wait(90)
    trainers[0].step(**{name(0): 100})
    rig.wait(10)
    trainers[7].disconnect()
    status = rig.status(24)
    status.ranks.update({"live": 4095, "missing": 0})
    status.host_count = 4096
    status.overrides.CopyFrom(operator.Overrides(paused=True, memory_target=2**50))
    return status


def test_the_live_view_of_a_huge_job_fits_80_by_24_and_shows_what_is_worst(huge):
    shown = drawn(lambda screen: fit(huge, screen))
    assert len(shown.splitlines()) <= 24
    for part in ("of 500)", "of 4,096)", "cross_321", "4073", "silent", "█"):
        assert part in shown


def test_no_figure_is_cut_short_at_80_columns(huge):
    wide = Console(file=io.StringIO(), width=200)
    wide.print(render(huge, 3))
    figures = {word for word in wide.file.getvalue().split() if word[0].isdigit()}
    assert figures <= set(drawn(lambda _: render(huge, 3)).split())


def troubled():
    table = operator.TableStatus(
        ids=999_999, bytes=2**30, share=1023 * 2**20, trigger_count=999_999, evictable=True
    )
    table.evicted, table.lookups, table.misses = 999_999, 999_999, 999_999
    status = operator.GetStatusResponse(ranks={"live": 2}, reached=True, host_count=2, dropped_statistics=3)
    for name in ("well", "starved", "cramped"):
        status.tables[name].CopyFrom(table)
    status.tables["starved"].turned_away = 123_456
    status.tables["cramped"].at_floor = "fixed_bytes"
    status.overrides.memory_target, status.overrides.ceiling = 1, 2
    status.hosts.add(name="full", memory={"ddr": operator.TierStatus(usable_bytes=1, usage=0.9)})
    status.hosts.add(name="short", pressure="incurable", memory={"ddr": operator.TierStatus(usable_bytes=1)})
    return status


def test_trouble_is_marked_in_its_row_and_outranks_fullness():
    shown = drawn(lambda _: render(troubled(), None))
    rows = {line.split()[0]: line.split() for line in shown.splitlines() if line.strip()}
    assert (rows["starved"][-1], rows["well"][-1], rows["short"][-1]) == ("123,456", "0", "incurable")
    assert "floor" in rows["cramped"]
    assert "ceiling set by an operator" in shown
    assert "made no sense: 3" in shown
    assert "well" not in drawn(lambda _: render(troubled(), 2))
    assert "short DDR" in drawn(lambda _: render(troubled(), 1))


def test_a_daemon_that_nobody_reached_and_its_refusals_now_and_earlier():
    status = operator.GetStatusResponse(uptime_seconds=5)
    assert "no budget" not in drawn(lambda _: render(status, None))
    status.uptime_seconds = 750
    status.refusals.add(cause="the token is wrong", attempts=1200, seconds_ago=0.4)
    status.refusals.add(cause="job '\x1b[2J'", attempts=1, seconds_ago=600)
    shown = " ".join(drawn(lambda _: render(status, None)).split())
    assert "in the 12 min since the daemon started. A job that is training has no budget" in shown
    assert "Workers are refused (1,200 times, last 0 s ago): the token is wrong." in shown
    assert r"Earlier refusal (once, last 10 min ago): job '\x1b[2J'." in shown


def test_a_withdrawn_decision_says_what_that_means():
    lines = [line.plain for line in describe(operator.Decision(state="withdrawn", seconds=3))]
    assert "(withdrawn after 3,000 ms)" in lines[0]
    assert "the cause passed" in lines[2]


def test_watch_refreshes_on_a_terminal_outlives_the_daemon_and_ends_on_ctrl_c():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))

    def wait_for(text):
        seen = b""
        while text.encode() not in seen:
            seen += os.read(ours, 65536)

    with Daemon("--memory-target", "1MiB") as daemon:
        command = [*EVICTD, "status", "--watch", "--address", daemon.address]
        with subprocess.Popen(
            command,
            stdout=theirs,
            stderr=subprocess.PIPE,
            env=os.environ | {"TERM": "xterm"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as watch:
            try:
                os.close(theirs)
                wait_for("No worker has connected yet")
                with Agent([CountingStore("tbe", [spec("clicks")], {"clicks": 1234})], daemon.address):
                    wait_for("1,234")
                daemon.kill()
                wait_for("Still trying")
                watch.send_signal(signal.SIGINT)
                assert (watch.wait(30), watch.stderr.read()) == (0, b"")
            finally:
                watch.kill()
                os.close(ours)
