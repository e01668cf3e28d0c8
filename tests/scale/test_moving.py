import json
import os
import random
import subprocess
import threading

import pytest

from coatcheck.units import KIB, MIB
from tests.scale.rig import (
    blobs_in,
    bucket_url,
    by_content,
    compressible,
    files_in,
    flip_a_bit,
    layout,
    new_master_key,
    path_of,
    raw,
    redis_url,
    refusal,
    repeating,
    report,
    values,
)
from tests.stores.s3_proxy import s3_proxy
from tests.support.raw_http import reply_on
from tests.support.service_process import COATCHECK

MOVE = ("store", "move", "--from", "old", "--to", "new")


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def with_target(serve, old, tmp_path):
    """A service that places the tenant `early` in the old store, and others in the new."""

    def start(url=None, **settings):
        stores = {"old": {"url": old.as_uri(), "encrypt": False}, "new": url or (tmp_path / "new").as_uri()}
        return serve(**layout({"store": "old", "tenants": ["early"]}, "new", **stores), **settings)

    return start


def test_a_move_under_traffic_fails_no_call_and_leaves_nothing_behind(with_target, old, s3, postgres):
    url = bucket_url(s3)
    service = with_target(url, database_url=postgres.new_database(), master_key=new_master_key(), sweep_interval=0.1)
    client, late = service.client(tenant="early", retries=0), service.client(retries=0)
    contents = [b"", compressible(3 * MIB), os.urandom(10 * MIB), *map(os.urandom, [KIB] * 300)]
    issued = list(zip(values(client.put_many(contents)), contents, strict=True))

    def read(pair=None):
        envelope, content = pair or random.choice(issued)
        is_same = client.get(envelope) == content
        assert is_same

    def hold():
        client.hold(random.choice(issued)[0], "busy")

    with repeating(read, hold, lambda: late.erase(late.put(os.urandom(KIB)))):
        moved = report(service, *MOVE)
    assert moved == {"moved": len(contents), "bytes": sum(map(len, contents)), "remaining": 0, "failures": []}
    assert (files_in(old), len(blobs_in(url)), client.usage().payloads) == ([], len(contents), len(contents))
    for pair in issued:
        read(pair)


def test_a_move_that_is_killed_resumes_and_leaks_nothing(with_target, s3, cleanup):
    proxy, bucket = cleanup.enter_context(s3_proxy(s3.port)), s3.new_bucket()
    service = with_target(bucket_url(s3, bucket, proxy.address))
    client = service.client(tenant="early")
    envelopes = values(client.put_many(contents := [os.urandom(KIB) for _ in range(40)]))
    read_backs, halfway, killed = iter(range(20)), threading.Event(), threading.Event()

    def stall_halfway(request):
        if "Range" in request.headers and next(read_backs, None) is None:
            halfway.set()
            killed.wait()

    proxy.intercept = stall_halfway
    with subprocess.Popen([COATCHECK, *MOVE], env=service.env) as mover:
        halfway.wait(60)
        mover.kill()
    killed.set()
    assert values(client.get_many(envelopes)) == contents
    assert 20 <= report(service, *MOVE)["moved"] < 40
    service.advance(3600)
    service.cli("sweep")
    assert (len(blobs_in(bucket_url(s3, bucket))), values(client.get_many(envelopes))) == (40, contents)


def test_a_read_outlives_the_move_of_its_blob(with_target, old):
    service = with_target()
    envelope = service.client(tenant="early").put(content := os.urandom(48 * MIB))
    with raw(service, "early").begin("GET", path_of(envelope)) as connection:
        reply = reply_on(connection)
        start = reply.read(KIB)
        service.cli(*MOVE)
        assert files_in(old) == []
        is_same = start + reply.read() == content
    assert is_same


def test_what_cannot_be_moved_is_named_and_stays_while_the_rest_goes(with_target, old, redis_server):
    service = with_target(f"{redis_url(redis_server)}&max_ttl=2h")
    client = service.client(tenant="early")
    damaged, unreadable = client.put(b"damaged", ttl="1h"), client.put(b"unreadable", ttl="1h")
    blobs = by_content(files_in(old))
    flip_a_bit(blobs["damaged"])
    blobs["unreadable"].unlink()
    blobs["unreadable"].mkdir()  # reading it fails, as on a bad sector
    lasting, sound = client.put(b"lasting", ttl="1d"), client.put(b"sound", ttl="1h")

    outcome = report(service, *MOVE, status=1)
    assert (outcome["moved"], outcome["remaining"], len(outcome["failures"])) == (1, 3, 3)
    for envelope in (damaged, unreadable, lasting):
        assert envelope.payload.digest in str(outcome["failures"])
        assert client.details(envelope).store == "old"
    assert (client.details(sound).store, client.get(sound)) == ("new", b"sound")


def test_nothing_is_moved_to_a_store_that_may_lose_it(with_target):
    service = with_target("memory://")
    envelope = service.client(tenant="early").put(b"the only copy")
    assert "may lose" in refusal(service, *MOVE)
    assert service.client(tenant="early").get(envelope) == b"the only copy"


def test_a_move_with_no_terminal_logs_its_progress_once_for_each_percent(with_target):
    service = with_target()
    values(service.client(tenant="early").put_many([os.urandom(8) for _ in range(200)]))
    lines = map(json.loads, service.cli(*MOVE).stderr.splitlines())
    assert [line["percent"] for line in lines if line["event"] == "moving"] == list(range(101))
