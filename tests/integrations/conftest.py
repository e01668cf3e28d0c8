import gc
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from coatcheck import Client
from coatcheck.integrations.sqs import SqsClient
from tests.integrations.queues import new_queue
from tests.support.brokers import MockKafka, Moto
from tests.support.server_process import Server
from tests.support.servers import Redis
from tests.support.service_process import clean_environment

EXAMPLES = Path(__file__).parents[2] / "examples"


class Vacant(Server):
    """A port of ours on which nothing listens."""

    def _launch(self): ...

    def _is_ready(self):
        return True


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="module")
def kafka():
    with MockKafka() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """The URL of a Redis, for Celery."""
    with Redis(tmp_path_factory.mktemp("broker"), "--appendonly", "no") as server:
        yield server.url
        gc.collect()  # a result unsubscribes when it is collected, and would wait 20 seconds for a stopped Redis


@pytest.fixture
def cc(shared_service, tenant):
    with shared_service.client(tenant=tenant) as client:
        yield client


@pytest.fixture
def raw(moto):
    return moto.client("sqs")


@pytest.fixture
def sqs(raw, cc):
    return SqsClient(raw, cc)


@pytest.fixture
def queue(raw):
    return new_queue(raw)


@pytest.fixture
def fifo(raw):
    return new_queue(raw, ".fifo", FifoQueue="true", ContentBasedDeduplication="true")


@pytest.fixture
def dead_url(tmp_path):
    with Vacant(tmp_path / "vacant") as vacant:
        yield f"http://127.0.0.1:{vacant.port}"


@pytest.fixture
def cut_off(dead_url, tenant):
    """A client whose every call to the service fails."""
    with Client(dead_url, key="unused", tenant=tenant, retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def huge_text():
    return os.urandom(25 << 20).hex()


@pytest.fixture(scope="session")
def mixed_texts():
    """1,000 texts on both sides of a 4 KiB limit, some multibyte and some like envelopes."""
    chance = random.Random(1)
    starts = ["", "", "é漢🧥", '{"coatcheck":"v1",']
    sizes = [1, 30, 300, 1000, 2000, 2040, 2048, 20_000]
    return [f"{chance.choice(starts)}{n}:{chance.randbytes(chance.choice(sizes)).hex()}" for n in range(1000)]


@pytest.fixture
def service_env(shared_service, cc, tenant):
    key = cc.create_key(tenants=[tenant], scopes=["read", "write"]).key
    return clean_environment() | {"COATCHECK_URL": shared_service.url, "COATCHECK_KEY": key}


@pytest.fixture
def run_example(service_env):
    def run(name, *arguments, env=None, **options):
        command = ["node" if name.endswith(".mjs") else sys.executable, EXAMPLES / name, *arguments]
        result = subprocess.run(command, env=service_env | (env or {}), capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
