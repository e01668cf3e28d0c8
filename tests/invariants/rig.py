"""The service in this process, with two stores on disk, and a view of all that it leaves behind."""

import base64
import os

import pytest
from sqlalchemy import select

from coatcheck import Envelope, GoneError, UnknownPayloadError
from coatcheck.holding import Holding
from coatcheck.names import digest_of
from coatcheck_app.catalog import schema, sweep_clocks
from coatcheck_app.service import checking_in, holding, reading, sweeping, verifying
from coatcheck_app.service.core import Service
from coatcheck_app.service.starting import prepare
from coatcheck_app.settings import Settings
from tests.support.inspecting import DAY

SOAK = int(os.environ.get("SOAK") or 1)
"""Multiplies the examples, rounds and kills."""
soaking = pytest.mark.timeout(180 * SOAK)
TENANT = "acme"


class Clock:
    now = 1_800_000_000_000

    def advance(self, seconds):
        self.now += round(seconds * 1000)


def envelope_of(content, tenant=TENANT):
    reference = {"kind": "ref", "encoding": "bytes", "digest": digest_of(content), "size": len(content)}
    return Envelope.parse({"coatcheck": "v1", "control": {"pipeline": {"tenant": tenant}}, "payload": reference})


class Rig:
    """`near` is plain and takes holds of up to `NEAR_LIMIT`. `far` is compressed and encrypted, and takes the rest."""

    NEAR_LIMIT = 10 * DAY

    def __init__(self, folder, database_url, clock):
        self.folder, self.clock = folder, clock
        self.settings = Settings(
            data_dir=folder,
            database_url=database_url,
            master_key=base64.b64encode(bytes(32)).decode(),
            stores={
                "near": {"url": (folder / "near").as_uri(), "encrypt": False},
                "far": {"url": (folder / "far").as_uri(), "compress": True, "read_cache": True},
            },
        )
        prepare(self.settings)
        self._open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.service.close()

    def restart(self, cleanly=True):
        if not cleanly:  # as in a crash, the keys that it reserved are not given back
            self.service.leases.close = lambda: None
        self.service.close()
        self._open()

    def run_for(self, seconds):
        """Time in which sweepers run, so that it uses up undelete windows."""
        self.clock.advance(seconds)
        self.service.database.write(lambda session: sweep_clocks.skip(session, seconds))

    def check_in(self, content, ttl=DAY, *names, tenant=TENANT, locked=False):
        return checking_in.check_in(self.service, tenant, content, Holding(ttl, names, locked), self.clock.now)

    def hold(self, contents, ttl, *names, tenant=TENANT, locked=False):
        references = {digest_of(content): len(content) for content in contents}
        return holding.hold(self.service, tenant, references, Holding(ttl, names, locked))

    def fate(self, content, tenant=TENANT):
        """`held` only if the right bytes read back from the store itself."""
        try:
            payload = reading.find_held(self.service, tenant, digest_of(content))
        except GoneError:
            return reading.find(self.service, tenant, digest_of(content)).end_reason
        except UnknownPayloadError:
            return "unknown"
        return "held" if b"".join(reading.read(self.service, payload, 0, payload.size, False)) == content else "wrong"

    def store_of(self, content):
        return self.service.sites.get(reading.find(self.service, TENANT, digest_of(content)).blob.store_id).name

    def sweep(self, may_be_paused=False):
        report = sweeping.sweep(self.service)
        assert (report.failures, report.paused and not may_be_paused) == ([], False)
        return report

    def rows(self, table):
        with self.service.database.engine.connect() as connection:
            return connection.execute(select(table)).all()

    def files(self):
        """Each blob's key, with its store."""
        return {path.name: store for store in ("near", "far") for path in (self.folder / store).glob("??/*")}

    def assert_sound(self):
        """Nothing held is missing or damaged, no file is unknown, and each tenant's usage is exact."""
        assert verifying.verify(self.service, True, lambda *_: None).findings == []
        stored = [row for row in self.rows(schema.payloads) if row.blob_key]
        for row in self.rows(schema.usage):
            counted, soft_deleted = (
                [each.size for each in stored if each.tenant == row.tenant and bool(each.delete_at) == is_soft_deleted]
                for is_soft_deleted in (False, True)
            )
            assert row[1:] == (len(counted), sum(counted), len(soft_deleted), sum(soft_deleted))
        assert {row.tenant for row in stored} <= {row.tenant for row in self.rows(schema.usage)}

    def assert_drains(self):
        """Once every finite hold has ended, a few sweeps leave no file and no row."""
        for _ in range(3):
            self.run_for(1000 * DAY)
            self.sweep()
        tables = (schema.payloads, schema.holds, schema.loose_keys, schema.records)
        assert [row for table in tables for row in self.rows(table)] == []
        assert self.files() == {}
        assert [path for path in (self.folder / "read-cache").rglob("*") if path.is_file()] == []
        assert [row for row in self.rows(schema.usage) if any(row[1:])] == []

    def _open(self):
        self.service = Service(self.settings)
        self.service.sites.named("near").store.max_ttl = self.NEAR_LIMIT
        for fence in self.service.fences.values():  # or the number of its calls would depend on timing
            fence.wait_for_permission()
