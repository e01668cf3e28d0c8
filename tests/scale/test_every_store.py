"""One service with a store of each kind, plain and encrypted. A tenant of the store's name is placed in it."""

import os
from contextlib import closing

import minio
import pytest

from coatcheck.errors import GoneError
from coatcheck.units import KIB, MIB
from coatcheck_stores import open_store
from tests.scale.rig import blobs_in, bucket_url, compressible, layout, new_master_key, path_of, raw, redis_url, report
from tests.support.service_process import ServiceProcess

KINDS = ["file", "s3", "postgresql", "sqlite", "redis"]
NAMES = [*KINDS, *(f"{kind}-sealed" for kind in KINDS)]


@pytest.fixture(scope="module")
def urls(tmp_path_factory, s3, postgres, redis_server):
    def one_of_each():
        folder = tmp_path_factory.mktemp("stores")
        return [
            (folder / "blobs").as_uri(),
            bucket_url(s3),
            postgres.new_database(),
            f"sqlite:///{folder}/blobs.db",
            redis_url(redis_server),
        ]

    return dict(zip(NAMES, one_of_each() + one_of_each(), strict=True))


@pytest.fixture(scope="module")
def service(tmp_path_factory, urls):
    stores = {name: {"url": url, "encrypt": name not in KINDS} for name, url in {**urls, "memory": "memory://"}.items()}
    stores["file-sealed"]["compress"] = True
    settings = layout(*({"store": name, "tenants": [name]} for name in stores), **stores)
    folder = tmp_path_factory.mktemp("service")
    with ServiceProcess(folder, master_key=new_master_key(), read_cache_size=0, **settings) as service:
        yield service


def stored_by(service, url, name, content):
    """The key and bytes of the blob that a check-in leaves."""
    before = blobs_in(url)
    service.client(tenant=name).put(content)
    (key,) = blobs_in(url).keys() - before
    with closing(open_store(url)) as store:
        return key, store.read(key, 0, len(content) + MIB)


@pytest.mark.parametrize("name", [*NAMES, "memory"])
def test_payloads_of_every_shape_read_back(service, name):
    client = service.client(tenant=name)
    for content in (b"", b"x", os.urandom(MIB), compressible(MIB + 1), os.urandom(9 * MIB + 7)):
        envelope = client.put(iter([content]))
        assert client.details(envelope).store == name
        is_same = client.get(envelope) == content
        assert is_same


@pytest.mark.parametrize("name", NAMES)
def test_ranges_cross_compressed_and_uncompressed_frames(service, name):
    content = compressible(2 * MIB) + os.urandom(3 * MIB) + compressible(MIB + 5)
    path = path_of(service.client(tenant=name).put(content))
    for first, last in ((0, 0), (MIB - 1, MIB), (2 * MIB - 3, 6 * MIB + 1), (len(content) - 2, len(content) - 1)):
        reply = raw(service, name)("GET", path, headers={"Range": f"bytes={first}-{last}"})
        is_same = reply.data == content[first : last + 1]
        assert (reply.status, is_same) == (206, True)


@pytest.mark.parametrize("name", NAMES)
def test_erasing_a_tenant_empties_its_store(service, urls, name):
    client = service.client(tenant=name)
    envelope = client.put(os.urandom(2 * MIB))
    client.erase_tenant(name)
    assert blobs_in(urls[name]) == {}
    with pytest.raises(GoneError, match="erased"):
        client.get(envelope)


@pytest.mark.parametrize(
    ("name", "make", "compressed"),
    [("s3", compressible, True), ("s3", os.urandom, False), ("file", compressible, False)],
)
def test_only_remote_blobs_that_shrink_are_compressed(service, urls, name, make, compressed):
    _, stored = stored_by(service, urls[name], name, content := make(3 * MIB))
    assert (len(stored) < len(content) / 10, not stored.startswith(content)) == (compressed, compressed)


def test_a_payload_that_barely_shrinks_is_left_plain(service, urls):
    content = b"".join(os.urandom(950) + bytes(50) for _ in range(100))
    assert stored_by(service, urls["redis"], "redis", content)[1].startswith(content)


def test_the_minio_client_reads_a_plain_object_back(service, urls, s3):
    key, _ = stored_by(service, urls["s3"], "s3", content := os.urandom(17 * MIB))
    client = minio.Minio(f"127.0.0.1:{s3.port}", access_key=s3.access_key, secret_key=s3.secret_key, secure=False)
    is_same = client.get_object(urls["s3"].rpartition("/")[2], key).read().startswith(content)
    assert is_same


@pytest.mark.parametrize("kind", KINDS)
def test_an_encrypted_store_gets_no_plaintext(service, urls, kind):
    name, content = f"{kind}-sealed", os.urandom(64 * KIB)
    assert content[:16] not in stored_by(service, urls[name], name, content)[1]


def test_equal_frames_encrypt_differently(service, urls):
    _, stored = stored_by(service, urls["s3-sealed"], "s3-sealed", os.urandom(MIB) * 2)
    assert stored.count(stored[:32]) == 1


def test_verify_passes_and_a_sweep_empties_every_store(service, urls):
    for name in NAMES:
        service.client(tenant=name).put(compressible(2 * MIB), ttl="1h")
        service.client(tenant=name).put(b"", ttl="1h")
    service.client().erase_tenant("memory")  # a command's memory is not the service's
    assert report(service, "verify", "--read-data")["findings"] == []
    service.advance(31 * 86_400)
    service.cli("sweep")
    service.run_sweepers_for(4 * 86_400)
    service.cli("sweep")
    assert {name: blobs_in(url) for name, url in urls.items()} == {name: {} for name in urls}
