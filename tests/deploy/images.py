"""What the Dockerfile says of each image."""

import json
from collections import defaultdict

from tests.deploy.local import DEPLOY, Container
from tests.support.programs import ROOT

STAGE_OF_IMAGE = {"evictd": "daemon", "evictd-trainer": "trainer"}


def stages():
    """For each stage, in order, the arguments of each kind of instruction."""
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if line and not line.startswith("#"):
            instruction, arguments = line.split(maxsplit=1)
            if instruction == "FROM":
                stage = found[arguments.split(" AS ")[1]] = defaultdict(list)
            stage[instruction].append(arguments)
    return found


def command_of(stage, arguments=None):
    """What a container of the stage runs, given these arguments."""
    entry_point, default = (json.loads((stages()[stage][key] or ["[]"])[-1]) for key in ("ENTRYPOINT", "CMD"))
    return [*entry_point, *(arguments or default)]


def container_of(stage, site, machine, mounts, environment):
    """A container with the files that the stage copies from the repository."""
    copies = (copy.split() for copy in stages()[stage]["COPY"])
    return Container(
        site, machine, {target: ROOT / source for source, target in copies} | mounts, environment
    )
