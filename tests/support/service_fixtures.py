"""Services and servers that one test has to itself."""

from contextlib import ExitStack
from itertools import count

import pytest

from tests.support.server_fixtures import server_or_skip
from tests.support.servers import Redis
from tests.support.service_process import ServiceProcess


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def unstarted(tmp_path, cleanup):
    """Makes services that sweep only when told to, and are stopped after the test."""
    numbers = count()

    def make(**settings):
        return cleanup.push(
            ServiceProcess(tmp_path / f"service-{next(numbers)}", **{"sweep_interval": "30d", **settings})
        )

    return make


@pytest.fixture
def serve(unstarted):
    def start(**settings):
        (service := unstarted(**settings)).start()
        return service

    return start


@pytest.fixture
def own_redis(tmp_path, cleanup):
    return lambda *arguments: cleanup.enter_context(server_or_skip(Redis, tmp_path / "redis", *arguments))
