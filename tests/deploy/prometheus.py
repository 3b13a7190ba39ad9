"""A real Prometheus on loopback."""

import json
from urllib.parse import urlencode

import yaml

from tests.deploy.local import free_port, get
from tests.support.programs import program

INSTALL = "install Debian's prometheus package"


def promtool():
    return program("promtool", INSTALL)


def hurried(config):
    """The same config, with scrapes twice a second."""
    for section in (config.setdefault("global", {}), *config["scrape_configs"]):
        section["scrape_interval"] = "500ms"
    config["global"]["evaluation_interval"] = "1s"
    return config


class Prometheus:
    def __init__(self, process, address):
        self.process, self._address = process, address
        process.wait_for(lambda: get(f"http://{address}/-/ready"), "Prometheus to be ready")

    @classmethod
    def start(cls, site, config):
        file, address = site.folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
        file.write_text(yaml.safe_dump(hurried(config)))
        flags = [f"--config.file={file}", f"--storage.tsdb.path={site.folder / 'series'}"]
        command = [program("prometheus", INSTALL), *flags, f"--web.listen-address={address}"]
        return cls(site.start(command), address)

    def api(self, path, **parameters):
        answer = get(f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}")
        assert answer, f"Prometheus refused {parameters}"
        return json.loads(answer)["data"]

    def query(self, expr):
        """Each series as its labels and its value."""
        return [(row["metric"], float(row["value"][1])) for row in self.api("query", query=expr)["result"]]

    def wait_for(self, expr):
        return self.process.wait_for(lambda: self.query(expr), expr)
