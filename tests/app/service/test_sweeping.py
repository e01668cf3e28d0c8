import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from coatcheck import GoneError, UnavailableError, UnknownPayloadError
from coatcheck.holding import Holding
from coatcheck.units import MIB
from coatcheck_app.catalog import identity
from coatcheck_app.service import checking_in, holding, listing, reading, sweeping
from coatcheck_app.service.core import Service
from coatcheck_app.service.sweeping import SweepReport
from tests.support.inspecting import DAY, HOUR, MINUTE, wait_until
from tests.support.raw_http import RawHttp
from tests.support.service_process import ServiceProcess

TENANT = "acme"


@pytest.fixture
def settings():
    return {"undelete_window": 0}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(sweeping, "BATCH", 4)


def now(core):
    return core.database.read(lambda session: session.now)


def advance(core, seconds):
    core.leases.close()  # or its spare keys would lapse, and count as abandoned
    core.database.write(partial(identity.advance_clock, seconds=seconds))


def put(core, ttl, *names, content=None):
    return checking_in.check_in(core, TENANT, content or os.urandom(10), Holding(ttl, names), now(core))


def content_of(core, payload):
    return b"".join(reading.read(core, reading.find_held(core, TENANT, payload.digest), 0, payload.size))


def files(core):
    return {path.name: path for path in (core.settings.data_dir / "blobs").glob("??/*")}


def stalled_upload(core):
    upload = checking_in.Upload(core, TENANT, Holding(), now(core))
    upload.hash(frames := [bytes(MIB)])
    upload.write(frames)
    return upload


def test_a_sweep_takes_batch_after_batch_and_only_what_nothing_holds(core):
    for _ in range(11):
        put(core, HOUR)
    put(core, HOUR, content=b"also named")
    kept = [put(core, DAY), put(core, DAY, "case-7", content=b"also named")]
    advance(core, 2 * HOUR)
    assert sweeping.sweep(core) == SweepReport(expired=11, deleted=11, freed_bytes=110)
    assert set(files(core)) == {payload.blob.blob_key for payload in kept}
    assert listing.usage_of(core, TENANT).bytes == 20
    assert sweeping.sweep(core) == SweepReport()


def test_a_sweep_that_is_told_to_stop_ends_after_a_batch_and_the_next_goes_on(core):
    for _ in range(6):
        put(core, HOUR)
    advance(core, 2 * HOUR)
    assert sweeping.sweep(core, stopping=lambda: len(files(core)) < 6).deleted == 4
    assert sweeping.sweep(core).deleted == 2


def test_a_dry_run_changes_nothing_and_counts_what_the_sweep_then_does(core):
    put(core, HOUR), put(core, DAY)
    upload = stalled_upload(core)
    advance(core, 2 * HOUR)
    before, foreseen = files(core), sweeping.preview(core)
    assert files(core) == before
    assert foreseen == sweeping.sweep(core) == SweepReport(expired=1, deleted=1, freed_bytes=10, abandoned=1)
    upload.abort()


def test_sweepers_that_run_at_once_take_each_payload_once(core):
    for _ in range(40):
        put(core, HOUR)
    kept = put(core, DAY, content=b"kept")
    advance(core, 2 * HOUR)

    def sweep_apart(_):
        with Service(core.settings) as own:
            return sweeping.sweep(own)

    with ThreadPoolExecutor(5) as sweepers:
        reports = list(sweepers.map(sweep_apart, range(5)))
    assert [(report.paused, report.failures) for report in reports] == [(False, [])] * 5
    assert (sum(report.expired for report in reports), sum(report.deleted for report in reports)) == (40, 40)
    assert (list(files(core)), listing.usage_of(core, TENANT).payloads) == ([kept.blob.blob_key], 1)


def test_bytes_checked_in_again_while_they_are_swept_stay(core):
    contents = [os.urandom(10) for _ in range(30)]
    for content in contents:
        put(core, HOUR, content=content)
    advance(core, 2 * HOUR)
    with ThreadPoolExecutor(4) as threads:
        sweep = threads.submit(sweeping.sweep, core)
        again = list(threads.map(lambda content: put(core, DAY, content=content), contents))
    assert sweep.result().failures == sweeping.sweep(core).failures == []
    assert [content_of(core, payload) for payload in again] == contents
    assert len(files(core)) == listing.usage_of(core, TENANT).payloads == 30


def test_a_blob_that_the_store_keeps_stays_queued_until_it_goes(core):
    put(core, HOUR)
    (path,) = files(core).values()
    path.unlink()
    path.mkdir()  # which not even root can unlink
    advance(core, 2 * HOUR)
    assert "kept 1 blobs" in sweeping.sweep(core).failures[0]
    path.rmdir()
    path.touch()
    advance(core, 6 * MINUTE)
    assert (sweeping.sweep(core), files(core)) == (SweepReport(deleted=1), {})


def test_an_upload_past_its_lease_is_reclaimed_and_cannot_commit(core):
    upload = stalled_upload(core)
    advance(core, 16 * MINUTE)
    assert (sweeping.sweep(core).abandoned, files(core)) == (1, {})
    with pytest.raises(UnavailableError, match="outlasted its lease"):
        upload.finish(b"the end")
    assert listing.usage_of(core, TENANT).payloads == 0


def test_an_upload_that_renews_its_lease_is_left_alone(core):
    upload = stalled_upload(core)
    for _ in range(3):
        advance(core, 10 * MINUTE)
        assert sweeping.sweep(core) == SweepReport()
        core.leases.renew()
    assert content_of(core, upload.finish(b"the end")) == bytes(MIB) + b"the end"


def test_bytes_that_land_late_under_an_abandoned_key_go_a_day_later(core):
    upload = stalled_upload(core)
    (path,) = files(core).values()
    upload.abort()
    path.write_bytes(b"late")
    advance(core, DAY + MINUTE)
    sweeping.sweep(core)
    assert files(core) == {}


def test_a_tombstone_says_why_for_ninety_days(core):
    payload = put(core, DAY, "run-1")
    holding.release(core, TENANT, [payload.digest], ["run-1"])
    for wait in (HOUR, 89 * DAY):
        advance(core, wait)
        sweeping.sweep(core)
        with pytest.raises(GoneError):
            content_of(core, payload)
        tombstone = listing.details(core, TENANT, payload.digest).tombstone
        assert (tombstone.reason, tombstone.last_hold) == ("released", "run-1")
    advance(core, DAY)
    sweeping.sweep(core)
    with pytest.raises(UnknownPayloadError):
        content_of(core, payload)


def test_the_service_itself_sweeps_what_expired_and_what_a_crash_left(new_catalog, tmp_path):
    with ServiceProcess(tmp_path, database_url=new_catalog(), sweep_interval="0.1", undelete_window=0) as service:
        with service.client() as cc:
            cc.put(b"brief", ttl="1h")
            kept = cc.put(b"lasting", ttl="1d")
        with RawHttp(service.url, service.key).begin("POST", "/v1/payloads", {"Content-Length": 9 * MIB}) as upload:
            upload.sendall(bytes(3 * MIB))
            wait_until(lambda: len(service.blob_files()) == 3)
            service.kill()
        service.advance(2 * HOUR)
        service.start()
        wait_until(lambda: len(service.blob_files()) == 1)
        with service.client() as cc:
            assert cc.get(kept) == b"lasting"
