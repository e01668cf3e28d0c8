import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coatcheck.errors import GoneError, UnavailableError
from coatcheck.units import KIB, MIB
from coatcheck_app.blobs.cache import CacheFiller, ReadCache
from tests.scale.rig import ADMIN_KEY, bucket_url, eventually, flip_a_bit, layout, new_master_key
from tests.stores.s3_proxy import s3_error, s3_proxy
from tests.support.service_process import ServiceProcess

SIZE = 64 * MIB


@pytest.fixture(scope="module")
def proxy(s3):
    with s3_proxy(s3.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def service(tmp_path_factory, s3, proxy):
    settings = layout(
        {"store": "sealed", "tenants": ["sealed"]},
        "plain",
        plain={"url": bucket_url(s3, address=proxy.address), "encrypt": False},
        sealed=bucket_url(s3, address=proxy.address),
    )
    folder = tmp_path_factory.mktemp("cached")
    with ServiceProcess(folder, read_cache_size=SIZE, master_key=new_master_key(), **settings) as service:
        yield service


@pytest.fixture
def cached(service):
    """Lists the cache's files. It starts empty."""

    def files():
        return list((service.data_dir / "read-cache").iterdir())

    for file in files():
        file.unlink()
    return files


@pytest.fixture
def fetches(service, proxy):
    """How many requests the store gets while some readers read a payload at once."""

    def count(envelope, content, readers=1):
        proxy.requests.clear()
        with ThreadPoolExecutor(readers) as pool:
            assert all(pool.map(lambda _: service.client().get(envelope) == content, range(readers)))
        return sum("Range" in request.headers for request in proxy.requests)

    return count


def test_a_check_in_fills_the_cache(service, fetches):
    assert fetches(service.client().put(content := os.urandom(6 * MIB)), content) == 0


def test_a_check_in_that_the_store_refuses_leaves_nothing_in_the_cache(service, cached, proxy, monkeypatch):
    monkeypatch.setattr(proxy, "intercept", lambda request: request.command == "PUT" and s3_error(403, "AccessDenied"))
    with pytest.raises(UnavailableError):
        service.client(retries=0).put(os.urandom(6 * MIB))
    assert cached() == []


def test_filling_the_cache_waits_for_no_busy_thread(tmp_path):
    cache, key, frames = ReadCache(tmp_path, SIZE, 60, 1), "0" * 32, [os.urandom(KIB) for _ in range(7)]
    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit((free := threading.Event()).wait, 60)
        filler = CacheFiller(cache, key, threads)
        for frame in frames:
            filler.add(frame)
        with filler.finishing():
            pass
        found = (busy.done(), cache.read(key, 0, 7 * KIB))
        free.set()
    assert found == (False, b"".join(frames))


def test_fan_out_costs_one_fetch(service, cached, fetches):
    envelope = service.client().put(content := os.urandom(3 * MIB))
    cached()[0].unlink()
    assert fetches(envelope, content, readers=8) == 1


def test_damage_in_the_cache_is_a_miss_that_mends_it(service, cached, fetches):
    envelope = service.client().put(content := os.urandom(3 * MIB))
    flip_a_bit(cached()[0], 2 * MIB)
    assert [fetches(envelope, content), fetches(envelope, content)] == [1, 0]


def test_the_cache_keeps_within_its_size_and_prefers_what_is_read(service, cached, fetches):
    client = service.client()
    in_use = client.put(content := os.urandom(KIB))
    for _ in range(12):
        client.put(os.urandom(7 * MIB))
        assert sum(file.stat().st_blocks * 512 for file in cached()) <= SIZE
        assert fetches(in_use, content) == 0


def test_a_payload_too_large_for_the_cache_passes_it_by(service, cached):
    client = service.client()
    client.get(client.put(iter([os.urandom(12 * MIB)])))
    assert cached() == []


def test_the_catalog_decides_on_expiry_and_erasure(service, cached):
    client = service.client()
    erased = client.put(b"erased")
    client.erase(erased)
    assert cached() == []
    expired = client.put(b"expired", ttl="1h")
    service.advance(3601)
    assert len(cached()) == 1
    for envelope in (erased, expired):
        with pytest.raises(GoneError):
            client.get(envelope)


def test_the_cache_of_an_encrypted_store_gets_no_plaintext(service, cached):
    client, content = service.client(tenant="sealed"), os.urandom(64 * KIB)
    envelope = client.put(content)
    written = cached()[0].read_bytes()
    cached()[0].unlink()
    assert client.get(envelope) == content
    assert cached()[0].read_bytes() == written
    assert content[:16] not in written


@pytest.mark.parametrize("switch", ["read_cache", "read_cache_size"])
def test_a_cache_that_no_store_uses_any_more_is_emptied(serve, tmp_path, switch):
    store = {"url": (tmp_path / "blobs").as_uri(), "read_cache": True}
    service = serve(**layout(disk=store))
    envelope, folder = service.client().put(b"cached"), service.data_dir / "read-cache"
    assert b"cached" in [file.read_bytes() for file in folder.iterdir()]
    service.stop()
    service.configure(**layout(disk=store | {switch: False}) if switch == "read_cache" else {switch: 0})
    service.start()
    assert (list(folder.iterdir()), service.client().get(envelope)) == ([], b"cached")


def test_a_trim_drops_idle_blobs_and_nothing_foreign(tmp_path):
    cache = ReadCache(tmp_path, SIZE, max_age=3600, workers=1)
    idle, fresh = "a" * 32, "b" * 32
    for key in (idle, fresh):
        cache.write(key, 0, b"blob")
    (tmp_path / "notes.txt").touch()
    for name in (idle, "notes.txt"):
        os.utime(tmp_path / name, (time.time() - 7200,) * 2)
    cache.trim()
    assert {file.name for file in tmp_path.iterdir()} == {fresh, "notes.txt"}


def test_an_erased_payload_leaves_another_replicas_cache(serve, postgres, s3):
    shared = {"database_url": postgres.new_database(), "store": bucket_url(s3), "admin_key": ADMIN_KEY}
    eraser, other = serve(**shared), serve(**shared, sweep_interval=0.1)
    erased, _ = (other.client().put(content) for content in (b"erased", b"kept"))
    cache = other.data_dir / "read-cache"
    eventually(lambda: len(list(cache.iterdir())) == 2)
    eraser.client().erase(erased)
    eventually(lambda: len(list(cache.iterdir())) == 1)
    assert next(cache.iterdir()).read_bytes().startswith(b"kept")
