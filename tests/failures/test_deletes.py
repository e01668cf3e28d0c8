"""Deletes that come late, are carried out only in part, or might not give space back."""

import os
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from coatcheck.holding import Holding
from coatcheck.units import MIB
from coatcheck_app.catalog import identity
from coatcheck_app.service import checking_in, reading, sweeping
from coatcheck_app.service.core import Service
from coatcheck_app.service.starting import prepare
from coatcheck_app.settings import Settings
from tests.app.conftest import new_catalog  # noqa: F401
from tests.scale.rig import by_content
from tests.support.inspecting import DAY, HOUR


@pytest.fixture
def replica(new_catalog, tmp_path, cleanup):  # noqa: F811
    """Opens one more service on the same catalog and disk."""
    prepare(settings := Settings(data_dir=tmp_path, database_url=new_catalog(), undelete_window=0))
    return lambda: cleanup.enter_context(Service(settings))


def check_in(service, content, ttl):
    return checking_in.check_in(service, "acme", content, Holding(ttl), service.database.read(lambda each: each.now))


def advance(service, seconds):
    service.database.write(partial(identity.advance_clock, seconds=seconds))


def blobs(folder):
    return by_content(path for path in folder.glob("blobs/??/*") if path.is_file())


def test_one_replicas_late_delete_misses_bytes_that_another_has_checked_in_again(replica, monkeypatch):
    first, second, again = replica(), replica(), []
    check_in(first, b"page", HOUR)
    advance(first, 2 * HOUR)
    store = first.sites.named("default").store
    delete = store.delete

    def delete_late(keys):
        if not again:
            again.append(check_in(second, b"page", DAY))
        return delete(keys)

    monkeypatch.setattr(store, "delete", delete_late)
    report = sweeping.sweep(first)
    assert (report.expired, report.deleted, len(list(store.scan()))) == (1, 1, 1)
    for service in (first, second):
        payload = reading.find_held(service, "acme", again[0].digest)
        assert b"".join(reading.read(service, payload, 0, payload.size)) == b"page"


def test_of_a_batch_that_is_partly_refused_only_the_rest_counts_as_freed(replica, tmp_path):
    service = replica()
    for content in (b"1", b"2" * 20, refused := b"3" * 300):
        check_in(service, content, HOUR)
    (path := blobs(tmp_path)[refused.decode()]).unlink()
    path.mkdir()  # which not even root can unlink
    advance(service, 2 * HOUR)
    report = sweeping.sweep(service)
    assert (report.expired, report.deleted, report.freed_bytes, len(report.failures)) == (3, 2, 21, 1)

    path.rmdir()
    path.write_bytes(refused)
    advance(service, HOUR)
    assert (sweeping.sweep(service).deleted, blobs(tmp_path)) == (1, {})


def test_the_sql_store_stops_growing_when_payloads_expire_as_fast_as_they_come(tmp_path):
    prepare(settings := Settings(data_dir=tmp_path, store=f"sqlite:///{tmp_path}/blobs.db", undelete_window=0))
    pages = []
    with Service(settings) as service, closing(sqlite3.connect(tmp_path / "blobs.db")) as store:
        for _ in range(8):
            check_in(service, os.urandom(MIB), HOUR)
            pages += store.execute("PRAGMA page_count").fetchone()
            advance(service, 2 * HOUR)
            assert sweeping.sweep(service).freed_bytes == MIB
    assert max(pages) <= 1.1 * pages[0]
