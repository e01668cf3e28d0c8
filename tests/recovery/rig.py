"""The two usual deployments, with the means to copy and lose their catalogs."""

import os
import secrets
import sqlite3
import subprocess
from contextlib import closing

from coatcheck.units import MIB
from tests.scale.rig import ADMIN_KEY, blobs_in, bucket_url, eventually, raw
from tests.support.inspecting import DAY


class Deployment:
    """Starts services that sweep by themselves, often."""

    def __init__(self, serve, store):
        self._serve, self.store, self.catalog = serve, store, self.new_catalog()

    def serve(self, **settings):
        usual = {"database_url": self.catalog, "store": self.store, "admin_key": ADMIN_KEY, "sweep_interval": 0.1}
        service = self._serve(**usual | {"read_cache_size": 0} | settings)
        service.configure(url=service.url, key=ADMIN_KEY)  # for a client's commands
        return service

    def blobs(self):
        return blobs_in(self.store)


class SqliteAndDisk(Deployment):
    def __init__(self, serve, folder):
        self._folder = folder
        super().__init__(serve, (folder / "blobs").as_uri())

    def new_catalog(self):
        return f"sqlite:///{self._folder}/{secrets.token_hex(4)}.db"

    def copy_catalog(self):
        copy = self.new_catalog()
        with closing(sqlite3.connect(self.catalog.removeprefix("sqlite:///"))) as catalog:
            catalog.execute("VACUUM INTO ?", (copy.removeprefix("sqlite:///"),))
        return copy


class PostgresAndS3(Deployment):
    def __init__(self, serve, postgres, s3):
        self.new_catalog = postgres.new_database
        super().__init__(serve, bucket_url(s3))

    def copy_catalog(self):
        copy = self.new_catalog()
        dump = subprocess.run(["pg_dump", "--format", "custom", self.catalog], check=True, capture_output=True).stdout
        subprocess.run(["pg_restore", "--dbname", copy], input=dump, check=True)
        return copy


def check_in(service, tenant="default", **holding):
    """Pairs of envelope and content, small and of several frames."""
    with service.client(tenant=tenant) as cc:
        return [(cc.put(content, **holding), content) for content in map(os.urandom, (20, 5000, 2 * MIB + 1))]


def assert_all_read(service, acknowledged):
    with service.client(tenants="*") as cc:
        assert [cc.get(envelope) == content for envelope, content in acknowledged] == [True] * len(acknowledged)


def metric(service, name):
    lines = raw(service)("GET", "/metrics").data.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def let_it_sweep(service, sweeps=10):
    """The default is more than a new process waits before it deletes."""
    before = metric(service, "coatcheck_sweeps_total")
    eventually(lambda: metric(service, "coatcheck_sweeps_total") >= before + sweeps)


def run_past_every_window(service, days=4):
    service.advance(days * DAY)
    let_it_sweep(service, 3)
    service.run_sweepers_for(days * DAY)
    let_it_sweep(service)


def pause_reason(service):
    with service.client() as cc:
        return cc.stats().pause_reason
