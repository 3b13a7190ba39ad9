"""The real helm, with a home folder of its own and no cluster but the one that it is given."""

import json
import subprocess

import yaml

from tests.deploy.cluster import Namespace
from tests.deploy.local import DEPLOY
from tests.support.programs import program

CHART, EXAMPLES = DEPLOY / "helm/evictd", DEPLOY / "helm/examples"


class Helm:
    def __init__(self, home, kubeconfig=None):
        self.environment = {"HOME": str(home), "KUBECONFIG": str(kubeconfig or home / "no cluster")}

    def attempt(self, *arguments, values=None):
        command = [program("helm"), *map(str, arguments), *(["--values=-"] if values else [])]
        return subprocess.run(
            command,
            input=json.dumps(values),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def run(self, *arguments, values=None):
        """The output of a command that must succeed, with no warning from the API server."""
        result = self.attempt(*arguments, values=values)
        assert result.returncode == 0, result.stderr
        assert "Warning:" not in result.stderr
        return result.stdout

    def render(self, release, *arguments, chart=CHART, values=None):
        text = self.run("template", release, chart, *arguments, values=values)
        return Namespace([item for item in yaml.load_all(text, yaml.CSafeLoader) if item])
