"""Runs what a deployment describes as local processes, with its paths in a folder and its hosts on loopback.

A path that nothing mounts, a host that nothing names, or a port that its owner keeps to itself fails the test
before any process starts.
"""

import ipaddress
import os
import random
import re
import shlex
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from evictd_proto.channel import DEFAULT_ADDRESS
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

DEPLOY = ROOT / "deploy"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ADDRESS = re.compile(r"(?<![\w.-])([\w.-]+):(\d{4,5})\b")
_PATH = re.compile(r"(?:^|(?<==))/\S+")
_PORTS = iter(random.Random().sample(range(20_000, 30_000, 2), 5_000))
"""Only even ones, since a second Slurm job takes the next port up."""
_POLL_SECONDS = 0.15
"""Each look is a scrape, a query or a process, and takes time from what is waited for."""


def free_port():
    """From below the range that the kernel hands out, so that no connection takes it in the meantime."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


def get(url):
    """The body, or None while nothing answers."""
    assert url.startswith("http://127.0.0.1:")
    with suppress(OSError), _DIRECT.open(url, timeout=30) as response:
        return response.read().decode()
    return None


class Process:
    def __init__(self, command, environment, log):
        self._log = log
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, cwd=log.parent
            )
        self._family = {psutil.Process(self.popen.pid)}

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition, what, timeout=120):
        """Fails at once if the process ends first."""

        def met():
            assert self.popen.poll() is None, f"{self.popen.args} ended before {what}:\n{self.output}"
            return condition() or time.sleep(_POLL_SECONDS)

        return wait_until(met, what, timeout)

    def finish(self):
        return self.popen.wait(120)

    def terminate(self):
        self.family()
        self.popen.terminate()
        return self.finish()

    def family(self):
        """The process and its descendants, as far as they still run."""
        for process in list(self._family):
            with suppress(psutil.NoSuchProcess):
                self._family.update(process.children(recursive=True))
        return [process for process in self._family if process.is_running()]

    def listening(self):
        hosts = set()
        for process in self.family():
            with suppress(psutil.Error):
                hosts |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        return {host.removeprefix("::ffff:") for host in hosts}

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()


class Site:
    """A folder and a loopback network. On leaving it, every process that it started is killed."""

    def __init__(self, folder):
        self.folder = folder
        self.names = {}
        """What DNS would answer: the machine that each host name stands for."""
        self._ports, self._public, self._processes = {}, set(), []
        self.install("evictd", sys.executable, "-m", "evictd")
        self.install("torchrun", sys.executable, "-P", Path(__file__).with_name("loopback_torchrun.py"))

    def install(self, name, *command):
        """Put a program on the processes' PATH."""
        script = self.folder / "bin" / name
        script.parent.mkdir(exist_ok=True)
        script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        script.chmod(0o755)

    def start(self, command, environment=None):
        base = {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "HOME": str(self.folder)}
        if "PYTHONPATH" in os.environ:  # so that the processes run the code that the tests import
            base["PYTHONPATH"] = os.environ["PYTHONPATH"]
        log = self.folder / f"{len(self._processes)}-{Path(command[0]).name}.log"
        self._processes.append(Process(list(map(str, command)), base | (environment or {}), log))
        return self._processes[-1]

    def run(self, command, environment=None):
        """The output of a command that must succeed."""
        process = self.start(command, environment)
        assert process.finish() == 0, process.output
        return process.output

    def port(self, machine, port):
        """The local port that stands for a machine's."""
        key = machine, int(port)
        if key not in self._ports:
            self._ports[key] = free_port()
        return self._ports[key]

    def reach(self, machine, port):
        """The local address of a machine's port, for another machine."""
        assert (machine, int(port)) in self._public, f"{machine} does not listen for others on {port}"
        return f"127.0.0.1:{self.port(machine, port)}"

    def names_in_certificate(self, host, port, authority):
        """Shake hands under the host's own name, which the processes here replace with loopback."""
        context = ssl.create_default_context(cafile=authority)
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(socket.socket(), server_hostname=host) as connection:
            connection.connect(("127.0.0.1", self.port(self.names[host], port)))
            return [name for _, name in connection.getpeercert()["subjectAltName"]]

    def addresses(self, machine, text):
        """Rewrite every HOST:PORT in a text, as one machine means it."""

        def local(match):
            host, port = match.groups()
            if host == "0.0.0.0":
                self._public.add((machine, int(port)))
            elif host != "127.0.0.1":
                return self.reach(self.names[host], port)
            return f"127.0.0.1:{self.port(machine, port)}"

        return _ADDRESS.sub(local, text)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        hosts = {host for process in self._processes for host in process.listening()}
        for process in reversed(self._processes):
            process.kill()
        assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


class Container:
    """A command's view of the world: the machine that it is on, its mounts and its environment."""

    def __init__(self, site, machine, mounts, environment=None):
        self._site, self._machine, self._mounts = site, machine, mounts
        self._environment = {"EVICTD_ADDRESS": DEFAULT_ADDRESS} | (environment or {})

    def path(self, inside):
        for mount in sorted(self._mounts, key=len, reverse=True):
            if Path(inside).is_relative_to(mount):
                return self._mounts[mount] / Path(inside).relative_to(mount)
        raise AssertionError(f"nothing is mounted at {inside}")

    def start(self, command):
        return self._site.start(*self._localise(command))

    def run(self, *command):
        return self._site.run(*self._localise(command))

    def _localise(self, command):
        words = [self._word(word) for word in command[1:]]
        if command[0] == "torchrun":
            words = self._rendezvous(words)
        return [command[0], *words], {name: self._word(value) for name, value in self._environment.items()}

    def _word(self, word):
        return _PATH.sub(lambda match: str(self.path(match[0])), self._site.addresses(self._machine, word))

    def _rendezvous(self, words):
        flags = dict(word.split("=", 1) for word in words if word.startswith("--master-"))
        host = flags["--master-addr"]
        machine = self._machine if host == "127.0.0.1" else self._site.names[host]
        port = self._site.port(machine, flags["--master-port"])
        others = [word for word in words if not word.startswith("--master-")]
        return ["--master-addr=127.0.0.1", f"--master-port={port}", *others]
