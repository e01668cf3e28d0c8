"""Celery arguments and results of any size."""

from functools import partial
from typing import Any

from celery import signals

from coatcheck.client.clients import Client
from coatcheck.control import hold_segment
from coatcheck.errors import ConfigurationError
from coatcheck.integrations.carrying import DEFAULT_TTL, Carrier
from coatcheck.integrations.celery_bodies import Bodies
from coatcheck.integrations.celery_releases import Releaser
from coatcheck.integrations.celery_requests import track_requests
from coatcheck.integrations.celery_results import offload_results
from coatcheck.integrations.celery_tasks import Publisher, allow_eager_values, leave_tenant, restore_before_start
from coatcheck.units import KIB, Duration, parse_ttl
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

# The SQS transport writes a body in base64 twice, and many queues still stop at 256 KiB.
DEFAULT_BUDGET = 128 * KIB


def install(
    app: Any,
    client: Client,
    *,
    read_only: bool = False,
    budget: int = DEFAULT_BUDGET,
    ttl: Duration = DEFAULT_TTL,
    result_retention: Duration | None = None,
    max_size: int = DEFAULT_MAX_SIZE,
) -> str:
    """Set up an app, in the module that callers and workers both import. Gives the prefix of its holds.

    With `read_only`, the first phase of a deploy, it reads what coatcheck wrote and writes as plain Celery does.
    `ttl` is the longest that a task may wait in the broker, from when it is due, and that a chord may run.
    `result_retention` is required where the backend's results do not expire.
    """
    if "coatcheck_holds" in vars(app):
        raise ConfigurationError("coatcheck is already installed in this app")
    bodies = Bodies(Carrier(client, Client, max_size), budget, read_only)
    prefix = f"celery/{hold_segment(app.main or None)}"
    retention = None if result_retention is None else parse_ttl(result_retention)
    _hook_publishing(app, Publisher(bodies, parse_ttl(ttl), f"{prefix}/tasks"))
    _hook_tasks(app, bodies)
    offload = partial(offload_results, bodies=bodies, ttl=parse_ttl(ttl), retention=retention, prefix=prefix)
    # Each thread makes a backend of its own.
    make_backend = app._get_backend
    app._get_backend = lambda: offload(make_backend())
    if app._backend is not None:
        offload(app._backend)
    app.coatcheck_holds = prefix
    return prefix


def _hook_publishing(app: Any, publisher: Publisher) -> None:
    # The sender copies the settings as it is made, so it is not made now.
    make_sender = app.amqp._create_task_sender
    app.amqp._create_task_sender = lambda: publisher.around(make_sender())
    vars(app.amqp).pop("send_task_message", None)


def _hook_tasks(app: Any, bodies: Bodies) -> None:
    """Through the registry, which sees every task, whatever its base class and whenever it is defined."""
    releaser = Releaser(bodies.session)

    def hook(task: Any) -> None:
        restore_before_start(task, bodies)
        allow_eager_values(task, bodies)
        track_requests(task, bodies, releaser)

    class Registry(type(app._tasks)):  # type: ignore[misc]
        def __setitem__(self, name: str, task: Any) -> None:
            if self.get(name) is not task:
                hook(task)
            super().__setitem__(name, task)

    for task in app._tasks.values():
        hook(task)
    app._tasks.__class__ = Registry
    signals.task_postrun.connect(leave_tenant)
    signals.worker_shutdown.connect(releaser.stop)
