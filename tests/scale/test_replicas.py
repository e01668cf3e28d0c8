import os
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from bench.replicas import survive_a_kill
from coatcheck.errors import QuotaExceededError
from coatcheck.units import KIB
from tests.scale.rig import (
    ADMIN_KEY,
    blobs_in,
    bucket_url,
    layout,
    new_master_key,
    path_of,
    raw,
    redis_url,
    refusal,
    report,
    values,
)
from tests.support.raw_http import problem
from tests.support.server_fixtures import server_or_skip
from tests.support.servers import Postgres
from tests.support.service_process import ServiceProcess


def test_replicas_that_start_at_once_agree_and_sweep_each_payload_once(unstarted, postgres, s3):
    database = postgres.new_database()
    urls = {"rows": database, "bucket": bucket_url(s3)}
    settings = layout({"store": "rows", "max_size": 8}, "bucket", **urls)
    replicas = [
        unstarted(database_url=database, admin_key=ADMIN_KEY, master_key=key, undelete_window=0, **settings)
        for key in [new_master_key()] * 3
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(ServiceProcess.start, replicas))
        contents = [os.urandom(8) for _ in range(550)] + [os.urandom(9) for _ in range(10)]
        envelopes = values(replicas[0].client().put_many(contents, ttl="1h"))
        assert values(replicas[1].client().get_many(envelopes[-20:])) == contents[-20:]
        kept = replicas[2].client().put(b"kept")
        replicas[0].advance(7200)
        sweeps = list(pool.map(lambda replica: report(replica, "sweep"), replicas))
    assert [sum(sweep[count] for sweep in sweeps) for count in ("expired", "deleted")] == [len(contents)] * 2
    assert [len(blobs_in(url)) for url in urls.values()] == [1, 0]
    assert (replicas[0].client().get(kept), replicas[0].client().usage().payloads) == (b"kept", 1)


@pytest.mark.parametrize("catalog", ["sqlite", "postgresql"])
def test_a_quota_is_exact_when_two_replicas_race_for_it(serve, request, tmp_path, catalog):
    url = (
        f"sqlite:///{tmp_path}/catalog.db"
        if catalog == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )
    shared = {"database_url": url, "store": (tmp_path / "blobs").as_uri(), "admin_key": ADMIN_KEY}
    replicas = [serve(quotas='{"default": "10KiB"}', **shared) for _ in range(2)]
    clients = [replica.client() for replica in replicas]

    def check_in(number, content):
        try:
            return clients[number % 2].put(content).payload.digest
        except QuotaExceededError:
            return None

    each_twice = [content for content in map(os.urandom, [KIB] * 30) for _ in range(2)]
    with ThreadPoolExecutor(20) as pool:
        accepted = list(filter(None, pool.map(check_in, range(60), each_twice)))
        assert (len(accepted), len(set(accepted)), clients[0].usage().bytes) == (20, 10, 10 * KIB)
        replicas[0].cli("sweep")  # of two equal check-ins, one leaves its blob queued
        assert len(blobs_in(shared["store"])) == 10
        list(pool.map(lambda number: clients[number % 2].erase(accepted[number]), range(20)))
    assert (clients[1].usage().payloads, clients[1].usage().bytes) == (0, 0)


def test_a_replica_that_lacks_a_new_cache_store_gives_503_and_ends_no_hold(serve, postgres, redis_server, tmp_path):
    disk, cache = (tmp_path / "blobs").as_uri(), f"{redis_url(redis_server)}&cache=true&max_ttl=1h"
    shared = {"database_url": postgres.new_database(), "admin_key": ADMIN_KEY}
    updated = serve(**layout(cache=cache, disk=disk), **shared)
    behind = serve(**layout(disk=disk), **shared)
    envelope = updated.client().put(b"live", ttl="10m")
    assert problem(raw(behind)("GET", path_of(envelope))) == (503, "unavailable")
    behind.cli("sweep")
    assert updated.client().get(envelope) == b"live"


def test_a_catalog_that_never_syncs_is_refused(unstarted, cleanup, tmp_path):
    server = cleanup.enter_context(server_or_skip(Postgres, tmp_path / "postgres"))
    with psycopg.connect(url := server.new_database(), autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET fsync = off")
    server.stop()
    server.start()
    assert "set fsync = on" in refusal(unstarted(database_url=url), "serve", "--port", 0)


def test_a_replica_is_killed_under_load_and_nothing_is_lost_or_left(tmp_path, postgres, s3):
    outcome = survive_a_kill(tmp_path, postgres, s3, seconds=3)
    assert outcome.held > 0
    assert (outcome.faults, outcome.left) == ([], [])
