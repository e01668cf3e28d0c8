import random
from collections import Counter
from functools import partial

import pytest
import urllib3

from coatcheck import Envelope
from coatcheck.units import MIB
from tests.invariants.rig import SOAK, soaking
from tests.scale.rig import blobs_in, bucket_url, eventually, path_of, raw, repeating
from tests.support.inspecting import DAY
from tests.support.server_fixtures import server_or_skip
from tests.support.servers import Postgres

RESTARTS = min(SOAK, 10)
SIZES = [100, 100, 50_000, 50_000, MIB + 1, 5 * MIB]


def content_of(seed):
    chance = random.Random(seed)
    return chance.randbytes(chance.choice(SIZES))


class Caller:
    """Never retries, and takes nothing but success or 503."""

    def __init__(self, service, seed):
        self.http, self.chance = raw(service), random.Random(seed)
        self.acknowledged, self.outcomes = {}, Counter()

    def put_and_get(self):
        reply = self.http("PUT", "/v1/payloads", content_of(seed := self.chance.getrandbits(64)))
        if self._succeeded(reply, 201):
            self.acknowledged[seed] = Envelope.parse(reply.data)
        if self.acknowledged:
            seed = self.chance.choice(list(self.acknowledged))
            try:
                reply = self.http("GET", path_of(self.acknowledged[seed]))
            except urllib3.exceptions.ProtocolError:
                assert len(content_of(seed)) > MIB, "only a download that has begun may be broken off"
                self.outcomes["broken off"] += 1
            else:
                is_wrong = self._succeeded(reply, 200) and reply.data != content_of(seed)
                assert not is_wrong

    def _succeeded(self, reply, status):
        assert reply.status in (status, 503), reply.data
        self.outcomes[reply.status] += 1
        return reply.status == status


def until_each_gets(callers, status):
    wanted = {caller: caller.outcomes[status] + 2 for caller in callers}
    eventually(lambda: all(caller.outcomes[status] >= count for caller, count in wanted.items()))


@pytest.fixture(params=["postgresql", "redis", "s3"])
def dependency(request, tmp_path, cleanup, own_redis):
    """A server, and the settings of a service that needs it. PostgreSQL is the catalog and the store."""
    if request.param == "postgresql":
        server = cleanup.enter_context(server_or_skip(Postgres, tmp_path / "postgres"))
        return server, dict.fromkeys(["database_url", "store"], server.new_database())
    if request.param == "redis":
        return (server := own_redis()), {"store": server.url}
    return (server := request.getfixturevalue("s3")), {"store": bucket_url(server)}


@soaking
def test_a_restart_under_load_gives_503_then_recovery_and_loses_nothing(dependency, serve, record_property):
    server, settings = dependency
    service = serve(read_cache_size=0, sweep_interval="0.2", **settings)
    processes, callers = service.processes, [Caller(service, seed) for seed in range(3)]
    with repeating(*(caller.put_and_get for caller in callers)):
        until_each_gets(callers, 201)
        for _ in range(RESTARTS):
            with server.down():
                until_each_gets(callers, 503)
            until_each_gets(callers, 201)

    acknowledged = {seed: envelope for caller in callers for seed, envelope in caller.acknowledged.items()}
    with service.client(retries=0) as client:
        assert [seed for seed, envelope in acknowledged.items() if client.get(envelope) != content_of(seed)] == []
    assert service.processes == processes
    assert "Traceback" not in service.log
    eventually(partial(is_drained, service, settings["store"]))
    record_property("outcomes", dict(sum((caller.outcomes for caller in callers), Counter())))


def is_drained(service, store):
    service.advance(31 * DAY)
    service.run_sweepers_for(31 * DAY)
    return blobs_in(store) == {}
