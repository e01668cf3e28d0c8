"""The app that the Celery tests and their worker share."""

import json
import os
import signal
import time
from pathlib import Path

from celery import Celery, Task
from celery.exceptions import Reject

from coatcheck import Client
from coatcheck.codecs import pandas_codec
from coatcheck.integrations.celery import install

BUDGET = 4096


class OwnBase(Task):
    def before_start(self, task_id, args, kwargs):
        self.request.first_argument = args[0]


class Noting(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        Path(kwargs["folder"], "on_failure").write_text(json.dumps(args))


def wait_at(gate):
    with Path(gate, "started").open("a") as starts:
        starts.write(".")
    while not Path(gate, "open").exists():
        time.sleep(0.02)


def make_app(broker, client, **options):
    """With no client, coatcheck is not installed."""
    app = Celery("sample", set_as_current=False)

    @app.task(name="echo", shared=False, lazy=False, max_retries=0)
    def echo(value):
        return value

    if client:
        install(app, client, budget=BUDGET, **options)
    app.conf.update(broker_url=broker, result_backend=broker, accept_content=["json", "pickle", "yaml"])

    @app.task(name="arguments", shared=False)
    def arguments(*args, **kwargs):
        return [args, kwargs]

    @app.task(name="kinds", shared=False)
    def kinds(values):
        return [[type(value).__name__ for value in values], values]

    @app.task(name="join", shared=False)
    def join(parts, tail=""):
        return "".join(parts) + tail

    @app.task(name="repeat", shared=False)
    def repeat(text, times):
        return text * times

    @app.task(name="hooked", shared=False, base=OwnBase, bind=True)
    def hooked(self, value):
        return [self.request.first_argument, self.request.envelope.control.item.id]

    @app.task(name="retried", shared=False, bind=True, max_retries=1)
    def retried(self, value, gate=None):
        if self.request.retries:
            return value
        if gate:
            wait_at(gate)
        raise self.retry(countdown=0)

    @app.task(name="keywords", shared=False)
    def keywords(**kwargs):
        return kwargs

    @app.task(name="gated", shared=False, acks_late=True)
    def gated(value, gate):
        wait_at(gate)
        return len(value)

    @app.task(name="failing", shared=False)
    def failing(value):
        raise ValueError("as asked")

    @app.task(name="rejecting", shared=False, acks_late=True)
    def rejecting(value):
        raise Reject(requeue=False)

    @app.task(name="stuck", shared=False, base=Noting, time_limit=0.5)
    def stuck(value, folder):
        time.sleep(120)

    @app.task(name="crashing", shared=False, bind=True, retry_on_worker_lost=True, default_retry_delay=0)
    def crashing(self, value):
        if not self.request.retries:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    @app.task(name="errback", shared=False)
    def errback(request, exc, traceback):
        Path(request.kwargs["folder"], "errback").write_text(json.dumps([request.args, type(exc).__name__]))

    return app


if "SAMPLE_BROKER" in os.environ:
    phase, codecs = os.getenv("SAMPLE_PHASE"), [pandas_codec()] if "SAMPLE_FRAMES" in os.environ else []
    client = None if phase == "off" else Client(tenant="default", tenants=["guest"], retries=0, codecs=codecs)
    app = make_app(os.environ["SAMPLE_BROKER"], client, read_only=phase == "read")
    app.conf.broker_transport_options = {"visibility_timeout": float(os.getenv("SAMPLE_VISIBILITY", "3600"))}
    app.conf.worker_lost_wait = 0.1
