import os

import pytest
import redis

from coatcheck.errors import CorruptError, GoneError, NoStoreFitsError, TooLargeError
from coatcheck.units import KIB, MIB
from tests.scale.rig import blobs_in, eventually, files_in, layout, path_of, raw, redis_url, report
from tests.support.raw_http import problem
from tests.support.service_process import ServiceProcess


@pytest.fixture(scope="module")
def quick(redis_server):
    return f"{redis_url(redis_server)}&max_ttl=1h"


@pytest.fixture(scope="module")
def service(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("placement")
    settings = layout(
        {"store": "eu", "tenants": ["european"]},
        {"store": "quick", "max_size": "2MiB"},
        {"store": "main", "tenants": ["default"]},
        quick=quick,
        eu=(folder / "eu").as_uri(),
        main=(folder / "main").as_uri(),
    )
    with ServiceProcess(folder, sweep_interval=0.2, **settings) as service:
        yield service


@pytest.mark.parametrize(
    ("tenant", "size", "ttl", "store"),
    [
        ("default", 2 * MIB, "1h", "quick"),
        ("default", 2 * MIB + 1, "1h", "main"),
        ("default", KIB, "3601s", "main"),
        ("default", KIB, None, "main"),
        ("european", KIB, "1h", "eu"),
    ],
)
def test_the_first_rule_that_fits_picks_the_store(service, tenant, size, ttl, store):
    client = service.client(tenant=tenant)
    assert client.details(client.put(os.urandom(size), ttl=ttl)).store == store


@pytest.mark.parametrize(("size", "store"), [(KIB, "quick"), (3 * MIB, "main")])
def test_a_body_of_unknown_length_goes_where_it_is_sure_to_fit(service, size, store):
    digest = raw(service)("PUT", "/v1/payloads", iter([os.urandom(size)]), ttl="1h").json()["payload"]["digest"]
    assert service.client().details(digest).store == store


@pytest.mark.parametrize(
    "lengthen",
    [
        lambda client, envelope, content, name: client.hold(envelope, ttl="2h"),
        lambda client, envelope, content, name: client.hold(envelope, "archive", ttl="never"),
        lambda client, envelope, content, name: client.renew_holds(name=name, ttl="2h"),
        lambda client, envelope, content, name: client.put(content, ttl="2h"),
        lambda client, envelope, content, name: client.put(content, ttl="2h", skip_existing=True),
    ],
    ids=["ttl", "named", "renewal", "check-in", "check-in by digest"],
)
def test_a_longer_hold_takes_the_payload_to_the_next_store(service, quick, lengthen):
    client, content, name, before = service.client(), os.urandom(MIB + 9), os.urandom(4).hex(), blobs_in(quick)
    envelope = client.put(content, hold=name, ttl="10m")
    assert client.details(envelope).store == "quick"
    lengthen(client, envelope, content, name)
    assert client.details(envelope).store == "main"
    eventually(lambda: blobs_in(quick).keys() <= before.keys())
    assert client.get(envelope) == content


def test_a_repair_with_a_short_ttl_stays_in_the_lasting_store(service):
    client, content, before = service.client(), os.urandom(KIB), files_in(service.folder / "main")
    envelope = client.put(content, ttl="30d")
    (blob,) = set(files_in(service.folder / "main")) - set(before)
    blob.unlink()
    client.put(content, ttl="1m")
    assert (client.details(envelope).store, client.get(envelope)) == ("main", content)


def test_what_no_store_takes_is_refused_and_changes_nothing(service, tenant, quick):
    client = service.client(tenant=tenant)
    envelope = client.put(b"short-lived", ttl="10m")
    details, before = client.details(envelope), blobs_in(quick)
    with pytest.raises(NoStoreFitsError):
        client.put(b"long-lived", ttl="2h")
    with pytest.raises(NoStoreFitsError):
        client.put(os.urandom(3 * MIB), ttl="10m")
    with pytest.raises(TooLargeError):
        client.put(iter([os.urandom(5 * MIB)]), ttl="10m")
    with pytest.raises(NoStoreFitsError):
        client.hold(envelope, "longer", ttl="2h")
    assert client.details(envelope) == details
    eventually(lambda: blobs_in(quick).keys() <= before.keys())


def test_what_a_cache_loses_is_evicted_and_blocks_nothing(serve, own_redis, tmp_path):
    server = own_redis("--appendonly", "no", "--maxmemory-policy", "allkeys-lru")
    stores = {"cache": f"{server.url}?cache=true&max_ttl=1h", "disk": (tmp_path / "disk").as_uri()}
    service = serve(**layout(**stores))
    client = service.client()
    read, lengthened, resent, unnoticed, expiring = (client.put(bytes([n]), ttl="10m") for n in range(5))
    with redis.Redis.from_url(server.url) as connection:
        connection.flushall()

    reply = raw(service)("GET", path_of(read))
    assert (*problem(reply), reply.json()["reason"]) == (410, "gone", "evicted")
    with pytest.raises(GoneError, match="evicted"):
        client.hold(lengthened, ttl="1d")
    assert client.get(client.put(bytes([2]), ttl="10m")) == client.get(resent) == bytes([2])
    assert raw(service)("GET", "/readyz").status == 200
    assert {finding["fault"] for finding in report(service, "verify")["findings"]} == {"evicted"}

    service.stop()
    server.stop()
    server.start()  # empty, with no marker
    service.start()
    assert client.get(client.put(b"new", ttl="10m")) == b"new"
    with pytest.raises(GoneError, match="evicted"):
        client.get(unnoticed)

    service.stop()
    service.configure(**layout(disk=stores["disk"]))
    service.start()
    assert problem(raw(service)("GET", path_of(expiring))) == (503, "unavailable")  # another replica may have it
    assert client.get(client.put(bytes([4]), ttl="10m")) == client.get(expiring) == bytes([4])
    service.advance(3600)
    service.cli("sweep")
    assert client.usage().payloads == 0


def test_a_damaged_payload_fails_a_long_renewal_only_after_its_later_pages(serve, own_redis, tmp_path):
    server = own_redis()
    stores = {"quick": f"{redis_url(server)}&max_ttl=1h", "main": (tmp_path / "main").as_uri()}
    with serve(**layout({"store": "quick"}, {"store": "main"}, **stores)).client() as cc:
        damaged = cc.put(b"damaged", hold="run/-", ttl="10m")
        for size in range(3):
            cc.put(bytes(size), hold=[f"run/{each}" for each in range(100)], ttl="2h")
        with redis.Redis.from_url(server.url) as raw_redis:
            raw_redis.delete(*(key for key in raw_redis.scan_iter() if b"coatcheck-store" not in key))
        with pytest.raises(CorruptError, match=damaged.payload.digest):
            cc.renew_holds(prefix="run", ttl="never")
        assert [hold.name for hold in cc.list_holds(limit=1000).items if hold.expires_at] == ["run/-"]
