"""After each mistake, at most one command makes every acknowledged payload read again."""

import os
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

from tests.recovery.rig import (
    PostgresAndS3,
    assert_all_read,
    check_in,
    let_it_sweep,
    pause_reason,
    run_past_every_window,
)
from tests.scale.rig import eventually, refusal, report
from tests.support.inspecting import DAY, HOUR, fate
from tests.support.server_fixtures import server_or_skip
from tests.support.servers import Postgres


def fates(service, acknowledged):
    with service.client() as cc:
        return {fate(cc, envelope) for envelope, _ in acknowledged}


def test_a_clone_deletes_nothing_and_is_locked_out_once_the_real_catalog_is_accepted(deployment):
    production = deployment.serve()
    older = check_in(production, ttl="1h")
    copy = deployment.copy_catalog()
    for envelope, _ in older:
        production.client().hold(envelope, "audit", ttl="90d", locked=True)
    newer = check_in(production, hold="kept")
    blobs = deployment.blobs()

    staging = deployment.serve(database_url=copy)
    assert report(staging, "erase", "--whole-tenant", "default")["erased"] == len(older)
    run_past_every_window(staging)
    assert deployment.blobs() == blobs
    assert_all_read(production, older + newer)
    assert all("accept-restore" in pause_reason(each) for each in (production, staging))

    production.cli("db", "accept-restore", "--keep-for", "1h")
    run_past_every_window(staging)
    assert (pause_reason(production), deployment.blobs()) == (None, blobs)
    assert "another copy of this catalog was accepted" in pause_reason(staging)
    production.client().release_holds(name="kept")
    run_past_every_window(production)
    assert len(deployment.blobs()) == len(older)
    assert_all_read(production, older)


def test_a_clone_that_is_up_to_date_cannot_erase_before_the_real_service_has_answered(deployment):
    production = deployment.serve(sweep_interval="30d")
    acknowledged = check_in(production)
    staging = deployment.serve(database_url=deployment.copy_catalog(), sweep_interval="30d")
    staging.cli("erase", "--whole-tenant", "default")
    assert_all_read(production, acknowledged)
    assert all(pause_reason(each) for each in (production, staging))


@pytest.fixture
def primary_and_standby(tmp_path, cleanup):
    primary = cleanup.enter_context(server_or_skip(Postgres, tmp_path / "primary"))
    primary.add_standby(standby := cleanup.push(Postgres(tmp_path / "standby")))
    return primary, standby


def catch_up(standby, primary):
    position = primary.query("SELECT pg_current_wal_lsn()")
    eventually(lambda: standby.query(f"SELECT pg_last_wal_replay_lsn() >= '{position}'"))


def cut_off(standby):
    standby.query("ALTER SYSTEM SET primary_conninfo = ''")
    standby.query("SELECT pg_reload_conf()")
    eventually(lambda: not standby.query("SELECT count(*) FROM pg_stat_wal_receiver"))


@pytest.mark.parametrize("sweep_interval", [0.1, "30d"], ids=["a sweep is lost too", "only calls are lost"])
def test_a_promoted_standby_that_lagged_is_noticed_and_repaired(serve, s3, primary_and_standby, sweep_interval):
    primary, standby = primary_and_standby
    service = PostgresAndS3(serve, primary, s3).serve(sweep_interval=sweep_interval)
    replicated = check_in(service, ttl="1h")
    catch_up(standby, primary)
    cut_off(standby)
    for envelope, _ in replicated:
        service.client().hold(envelope, "audit", ttl="10d", locked=True)
    lost = [pair for _ in range(7) for pair in check_in(service, hold="run")]
    primary.fail_over_to(standby)

    assert "accept-restore" in eventually(lambda: pause_reason(service))
    service.advance(DAY)
    service.run_sweepers_for(DAY)
    assert "deletion is paused" in refusal(service, "sweep")
    assert report(service, "db", "accept-restore")["adopted"] == len(lost)
    service.advance(20 * DAY)
    assert not report(service, "sweep")["paused"]
    assert_all_read(service, replicated + lost)
    assert len(service.client().list_holds(name="run").items) == len(lost)


def test_a_failover_that_lost_nothing_pauses_nothing(serve, s3, primary_and_standby):
    primary, standby = primary_and_standby
    service = PostgresAndS3(serve, primary, s3).serve()
    acknowledged = check_in(service)
    primary.fail_over_to(standby)  # a clean stop sends the standby everything
    let_it_sweep(service, 20)
    assert pause_reason(service) is None
    assert_all_read(service, acknowledged + check_in(service))


def test_a_restored_catalog_deletes_nothing_and_catches_up_when_accepted(deployment):
    service = deployment.serve()
    renewed, swept = check_in(service, ttl="1h"), check_in(service, ttl="2h")
    backup = deployment.copy_catalog()
    for envelope, _ in renewed:
        service.client().hold(envelope, ttl="30d")
    newer = check_in(service, ttl="30d")
    run_past_every_window(service)
    service.stop()
    blobs = deployment.blobs()

    restored = deployment.serve(database_url=backup)
    restored.advance(1.5 * HOUR)
    restored.run_sweepers_for(4 * DAY)
    let_it_sweep(restored)
    assert "deletion is paused" in restored.log
    assert deployment.blobs() == blobs

    accepted = report(restored, "db", "accept-restore")
    assert (accepted["adopted"], accepted["deleted_since"]) == (len(newer), len(swept))
    run_past_every_window(restored)
    assert_all_read(restored, renewed + newer)
    assert fates(restored, swept) == {"deleted"}
    assert report(restored, "verify", "--read-data")["findings"] == []


def test_a_lost_catalog_is_made_again_from_the_store(deployment):
    service = deployment.serve()
    acknowledged = check_in(service, "acme", hold="run/7") + check_in(service, ttl="1h")
    locked = service.client().put(b"locked", hold="audit", ttl="90d", locked=True)
    service.kill()
    service.configure(database_url=deployment.new_catalog())
    assert "coatcheck recover" in refusal(service, "serve", "--port", 0)

    assert report(service, "recover", "--dry-run")["adopted"] == 7
    assert "coatcheck recover" in refusal(service, "serve", "--port", 0)
    assert [report(service, "recover", "--keep-for", "10d")["adopted"] for _ in range(2)] == [7, 0]
    service.start()
    run_past_every_window(service)
    assert_all_read(service, acknowledged)
    assert pause_reason(service) is None
    assert "locked" in refusal(service, "erase", locked.payload.digest)

    run_past_every_window(service, days=7)
    assert_all_read(service, acknowledged[:3])
    assert len(deployment.blobs()) == 4


@pytest.fixture
def faked_clock(cleanup, tmp_path):
    """The environment of a process whose date follows a file, and that file."""
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is missing: install the Debian package faketime")
    offset = Path(cleanup.enter_context(NamedTemporaryFile()).name)  # noqa: SIM115
    offset.chmod(0o644)  # PostgreSQL has a user of its own
    offset.write_text("+000d")
    # This libfaketime breaks the system call behind `time.sleep`.
    (tmp_path / "sitecustomize.py").write_text(
        "import select, time; time.sleep = lambda s: select.select([], [], [], s)"
    )
    switches = dict.fromkeys(("FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"), "1")

    def set_days_ahead(days):
        with offset.open("r+") as file:  # in place, so that no reader finds it empty
            file.write(f"+{days:03}d")

    return {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "PYTHONPATH": str(tmp_path),
        **switches,
    }, set_days_ahead


@pytest.mark.parametrize("catalog", ["sqlite", "postgresql"])
def test_a_clock_that_was_400_days_ahead_needs_no_command(request, serve, embedded, faked_clock, cleanup, catalog):
    env, set_days_ahead = faked_clock
    if catalog == "sqlite":
        service = embedded.serve(env=env)
    else:
        postgres = cleanup.enter_context(server_or_skip(Postgres, request.getfixturevalue("tmp_path") / "db", env))
        service = PostgresAndS3(serve, postgres, request.getfixturevalue("s3")).serve()
    cc, acknowledged = service.client(), check_in(service, ttl="1h") + check_in(service, hold="run", ttl="7d")
    cc.put_record("output", "step", acknowledged[0][0], ttl="2d")
    usage = cc.usage()

    set_days_ahead(400)
    eventually(lambda: cc.stats().undelete_window.payloads == usage.payloads)
    let_it_sweep(service, 30)
    assert fates(service, acknowledged) == {"expired"}
    set_days_ahead(0)

    assert_all_read(service, acknowledged)
    service.run_sweepers_for(10 * DAY)
    let_it_sweep(service)
    assert_all_read(service, acknowledged)
    assert (cc.usage(), len(cc.list_holds(name="run").items)) == (usage, 3)
    assert cc.get_record("output", "step").envelopes == [acknowledged[0][0]]


@pytest.mark.parametrize("command", [("hold", "--prefix", "run", "--ttl", "1d"), ("undelete", "--since", "8d")])
def test_holds_that_ran_out_in_a_weeks_outage_come_back(deployment, command):
    service = deployment.serve()
    acknowledged = check_in(service, hold="run/7", ttl="1h")
    with service.down():
        service.advance(7 * DAY)
    let_it_sweep(service)
    assert fates(service, acknowledged) == {"expired"}
    assert list(report(service, *command).values()) == [len(acknowledged)]
    assert_all_read(service, acknowledged)


def test_a_release_of_the_wrong_prefix_is_undone(deployment):
    service = deployment.serve()
    wrong, right = check_in(service, hold="runs/1/ocr"), check_in(service, hold="runs/2")
    service.advance(10 * DAY)
    service.cli("release", "--prefix", "runs")
    service.advance(2 * DAY)
    let_it_sweep(service, 3)
    service.run_sweepers_for(2 * DAY)
    let_it_sweep(service)
    assert fates(service, wrong + right) == {"released"}

    assert report(service, "undelete", "--prefix", "runs/1") == {"undeleted": len(wrong)}
    run_past_every_window(service, days=400)
    assert_all_read(service, wrong)
    assert len(deployment.blobs()) == len(wrong)


def test_short_lived_payloads_leave_the_store_by_themselves(deployment):
    service = deployment.serve(sweep_interval="1s", fence_interval="3s")
    for _ in range(20):
        service.client().put(os.urandom(100), ttl="2s")
    deadline = time.monotonic() + 30
    assert len(deployment.blobs()) == 20
    while deployment.blobs():
        assert time.monotonic() < deadline
        time.sleep(0.2)
