"""The tutorial's files and commands, in one shell, as a reader would follow them. Only the ports are replaced."""

import os
import re
import shlex
import sys

from tests.deploy.prometheus import INSTALL, Prometheus
from tests.deploy.test_dashboard import PANELS, filled_in
from tests.deploy.test_monitoring import choose_variables
from tests.support.programs import ROOT, program

FINISHED = ROOT / "examples/tutorial.py"
BLOCKS = re.compile(r"[Ss]ave\sthis\sas\s`(\S+)`|```(\w+)\n(.*?)```", re.S)


def patched(text, diff):
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != mark) for mark in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def commands_of(page):
    """A block of shell is run, one in another language is saved, and a diff changes the last saved file."""
    name = text = ""
    for named, language, block in BLOCKS.findall(page):
        if named:
            name = named
        elif language == "sh":
            yield block
        else:
            text = patched(text, block) if language == "diff" else block
            yield f"printf %s {shlex.quote(text)} > {name}\n"


def test_the_tutorial_leads_to_a_budget_a_checkpoint_a_dashboard_and_serving(site):
    site.install("python", sys.executable)
    site.install("prometheus", program("prometheus", INSTALL))
    page = site.addresses("here", (ROOT / "docs/tutorial.md").read_text())
    install, *commands, serve = commands_of(page)
    assert 'pip install ".[worker]"' in install  # as this environment was made
    os.mkfifo(pause := site.folder / "pause")
    daemon, metrics, scraper = (f"127.0.0.1:{site.port('here', port)}" for port in (7451, 9451, 9090))
    shell = site.start(
        ["bash", "-ec", "".join([*commands, "read < pause\n", serve, "wait\n"])],
        {"EVICTD_LISTEN": daemon, "EVICTD_ADDRESS": daemon, "EVICTD_METRICS_LISTEN": metrics},
    )

    prometheus = Prometheus(shell, scraper)
    prometheus.wait_for('evictd_workers{state="live"} > 0')
    variables = choose_variables(prometheus)[1]
    memory = next(panel for panel in PANELS if panel["type"] == "timeseries")
    for target in memory["targets"]:
        prometheus.wait_for(f"({filled_in(target['expr'], variables)}) > 0")
    pause.write_text("\n")
    assert shell.finish() == 0, shell.output

    steps, losses = zip(*re.findall(r"step (\d+), loss (\S+)", shell.output), strict=True)
    assert steps == ("500", "1000") * 3  # the last run began where the one before it ended
    assert float(losses[3]) < float(losses[1])
    assert re.search(r"sparse +memory +\(done", shell.output)
    assert shell.output.endswith("[1.0, 0.0]\n")
    assert "`[1.0, 0.0]`" in page
    assert "Warning" not in shell.output
    assert (site.folder / "train.py").read_text() == site.addresses("here", FINISHED.read_text())
