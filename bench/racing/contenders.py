"""A contender is a client's process and the server behind it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import psutil

from tests.support.service_process import clean_environment

PEERS_PYTHON = Path(sys.prefix, "peers", "bin", "python")
"""`make bench` installs the peers' clients here."""


@dataclass
class Result:
    times: list = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0
    client_peak: int = 0
    server_peak: int = 0

    @property
    def median(self):
        return median(self.times)

    @property
    def p99(self):
        return quantiles(self.times, n=100, method="inclusive")[-1]

    @property
    def rate(self):
        return len(self.times) / self.seconds

    @property
    def cpu(self):
        return self.cpu_seconds / len(self.times)


class Contender:
    def __init__(self, kind, servers, python=sys.executable, **options):
        """`kind` names a function in `runner`, which is given the options."""
        self._servers = [process for server in servers for process in server.processes]
        command = [python, "-P", Path(__file__).with_name("runner.py"), kind, json.dumps(options)]
        self._client = psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=clean_environment()
        )

    @classmethod
    def on(cls, service, kind="blocking_client", behind=()):
        return cls(kind, [service, *behind], url=service.url, key=service.key)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.communicate()

    def take_turn(self, result, **turn):
        os.sync()  # or this turn would pay for what the last contender left unwritten
        for process in (self._client, *self._servers):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before = self._server_cpu()
        print(json.dumps(turn), file=self._client.stdin, flush=True)
        took = json.loads(self._client.stdout.readline())
        result.times += took["times"]
        result.seconds += took["seconds"]
        result.cpu_seconds += took["cpu"] + self._server_cpu() - before
        result.client_peak = max(result.client_peak, _peak(self._client))
        result.server_peak = max(result.server_peak, sum(map(_peak, self._servers)))
        return result

    def _server_cpu(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._servers)


def race(contenders, turns, **turn):
    """Each contender's result. They take turns, and the first turn only warms up."""
    for contender in contenders.values():
        contender.take_turn(Result(), **turn)
    results = {name: Result() for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            contender.take_turn(results[name], **turn)
    return results


def _peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
