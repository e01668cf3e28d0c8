import base64
import hashlib
import os

import pytest

from coatcheck import DeniedError
from coatcheck.control import NO_CONTROL
from coatcheck.holding import Holding
from coatcheck_app.catalog import statistics
from coatcheck_app.service import access, checking_in
from coatcheck_app.service.core import Service
from coatcheck_app.service.starting import prepare
from coatcheck_app.service.statistics import overview
from coatcheck_app.settings import Settings
from tests.support.inspecting import HOUR, blob_file


def test_every_payload_counts_once_under_its_store_and_its_end(service, cc, tenant):
    ttls = ["1m", "90m", "20h", "6d", "30d", "90d", "never"]
    envelopes = [cc.put(os.urandom(10 << size), ttl=ttl, hold="kept") for size, ttl in enumerate(ttls)]
    cc.erase(cc.put(b"a tombstone is not stored"))
    service.advance(HOUR)
    stats = cc.stats()
    ends = {each.within: each.bytes for each in stats.expiring}
    assert ends == {"hour": 20, "day": 40, "week": 80, "month": 160, "later": 320, "never": 640}
    assert (stats.backlog.payloads, stats.backlog.bytes, stats.deletion_paused) == (1, 10, False)
    assert [(each.tenant, each.payloads, each.bytes) for each in stats.tenants] == [(tenant, 7, 1270)]
    on_disk = sum(blob_file(service, envelope).stat().st_size for envelope in envelopes)
    assert [(each.payloads, each.stored_bytes) for each in stats.stores] == [(7, on_disk)]


def test_only_a_check_in_of_held_bytes_is_a_saving(service, cc):
    cc.put(b"lapses", ttl="1m")
    service.advance(HOUR)
    cc.put(b"lapses")
    assert cc.stats().duplicates == 0
    for _ in range(3):
        cc.put(b"x" * 100)
    assert (cc.stats().duplicates, cc.stats().saved_by_deduplication) == (2, 200)


def test_compression_is_a_saving_and_the_overhead_of_encryption_is_not_taken_from_it(new_catalog, tmp_path):
    stores = {"packed": {"url": (tmp_path / "packed").as_uri(), "compress": True}}
    master_key = base64.b64encode(os.urandom(32)).decode()
    prepare(settings := Settings(data_dir=tmp_path, database_url=new_catalog(), stores=stores, master_key=master_key))
    with Service(settings) as core:
        caller = access.authenticate(core.database, (tmp_path / "admin.key").read_text().strip())
        zeros, noise = (
            checking_in.check_in(core, "acme", content, Holding.of(NO_CONTROL, None, None), caller.now).blob.stored_size
            for content in (bytes(50_000), os.urandom(50_000))
        )
        stats = overview(core, caller, None)
    assert zeros < 1000 < 50_000 < noise
    assert (stats.saved_by_compression, stats.stored_bytes) == (50_000 - zeros, zeros + noise)


def test_a_key_sees_its_own_tenants_and_nothing_of_others(service, cc, tenant):
    for name in (tenant, f"{tenant}-b", f"{tenant}-other"):
        with service.client(tenant=name) as writer:
            writer.put(b"four")
    key = cc.create_key(tenants=[tenant, f"{tenant}-b"], scopes=["read"]).key
    with service.client(key=key) as reader, service.client() as admin:
        assert [each.tenant for each in reader.stats().tenants] == [tenant, f"{tenant}-b"]
        assert reader.stats().bytes == reader.stats().stores[0].bytes == 8
        assert f"{tenant}-other" in [each.tenant for each in admin.stats().tenants]
    for refused in (
        service.client(key=key, tenant=f"{tenant}-other"),
        service.client(key=cc.create_key(tenants=tenant, scopes=["write"]).key),
    ):
        with refused, pytest.raises(DeniedError):
            refused.stats()


@pytest.mark.parametrize("count", [0, 20_000, 1_000_000])
def test_slices_cover_each_digest_once(count):
    for digits in ("0" * 64, "8" + "0" * 63, "f" * 64, *(hashlib.sha256(bytes(n)).hexdigest() for n in range(50))):
        assert sum(low <= f"sha256:{digits}" < high for low, high in statistics.slices(count)) == 1
