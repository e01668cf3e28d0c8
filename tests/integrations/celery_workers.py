"""Real Celery workers, and the queues of their Redis."""

import base64
import json
import signal
import sys
from pathlib import Path

import redis

from tests.integrations.celery_sample import BUDGET
from tests.support.server_process import Server
from tests.support.service_process import clean_environment

ROOT = Path(__file__).parents[2]
LARGE = "é" * BUDGET
PATIENCE = 120


class Worker(Server):
    stop_signal = signal.SIGQUIT  # which also ends its children

    def __init__(self, folder, module, env, *options):
        super().__init__(folder)
        self._module, self._env, self._options = module, env, options

    @property
    def log(self):
        return self._log.read_text()

    def drain(self):
        """Stop as in a deploy, with a warm shutdown."""
        (process := self._processes.pop()).terminate()
        process.wait()

    def _launch(self):
        self._log.write_text("")
        options = ["-c2", "-linfo", "--without-mingle", "--without-gossip", "--without-heartbeat", *self._options]
        env = self._env | {"C_FORCE_ROOT": "1", "PYTHONPATH": str(ROOT / "examples")}
        self._spawn(sys.executable, "-m", "celery", "-A", self._module, "worker", *options, env=env, cwd=ROOT)

    def _is_ready(self):
        return " ready." in self.log


def sample_worker(folder, broker, service, *options, **settings):
    """A worker of the sample app. `settings` become its `SAMPLE_*` variables."""
    env = clean_environment() | {"COATCHECK_URL": service.url, "COATCHECK_KEY": service.key}
    env |= {f"SAMPLE_{name.upper()}": str(value) for name, value in {"broker": broker, **settings}.items()}
    return Worker(folder, "tests.integrations.celery_sample", env, *options)


def call(app, name, *args, **kwargs):
    return app.tasks[name].delay(*args, **kwargs).get(PATIENCE)


def parked(broker, queue):
    """The body of the last message in a queue that no worker reads."""
    with redis.Redis.from_url(broker) as connection:
        return base64.b64decode(json.loads(connection.lpop(queue))["body"])


def deliver(broker, queue, to="celery"):
    """Move a parked message to a worker's queue."""
    with redis.Redis.from_url(broker) as connection:
        message = json.loads(connection.lpop(queue))
        message["properties"]["delivery_info"]["routing_key"] = to
        connection.lpush(to, json.dumps(message))
