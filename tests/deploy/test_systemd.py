import json
import shlex

from tests.deploy.local import DEPLOY, Container, get
from tests.support.programs import program

UNIT = (DEPLOY / "systemd/evictd.service").read_text()
EVICTD = "/opt/evictd/bin/evictd"


def settings(key):
    return [line.partition("=")[2] for line in UNIT.splitlines() if line.startswith(f"{key}=")]


def test_systemd_finds_no_fault_in_the_unit(site):
    unit = site.folder / "evictd.service"
    unit.write_text(UNIT.replace(EVICTD, str(site.folder / "bin/evictd")))
    # A misspelt key is only a warning, so any word about this unit counts.
    output = site.run([program("systemd-analyze", "install systemd"), "verify", "--man=no", unit])
    assert unit.name not in output


def test_the_unit_starts_reloads_refuses_a_bad_file_and_stops(site):
    (state,) = settings("StateDirectory")
    host = Container(site, "host", {"/etc/evictd": site.folder, f"/var/lib/{state}": site.folder / "state"})
    config = host.path("/etc/evictd/evictd.toml")
    config.write_text(site.addresses("host", (DEPLOY / "systemd/evictd.toml").read_text()))
    (start,) = settings("ExecStart")
    daemon = host.start(shlex.split(start.replace(EVICTD, "evictd")))
    daemon.wait_for(lambda: get(f"http://127.0.0.1:{site.port('host', 9451)}/readyz"), "readiness")

    def reload():
        lines = (line.replace(EVICTD, "evictd") for line in settings("ExecReload"))
        commands = (shlex.split(line.replace("$MAINPID", str(daemon.popen.pid))) for line in lines)
        return all(host.start(command).finish() == 0 for command in commands)

    assert reload()
    daemon.wait_for(lambda: "config_reloaded" in daemon.output, "the reload")
    config.write_text(config.read_text().replace("10GiB", "ten"))
    assert not reload()
    assert json.loads(host.run("evictd", "pause", "--json")) == {"stored": True}
    assert daemon.terminate() == 0
