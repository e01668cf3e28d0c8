"""Blobs that describe themselves: recovery, adoption by the sweeper, and what `verify` makes of strays."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from coatcheck.units import MIB
from tests.recovery.rig import assert_all_read, check_in, let_it_sweep, run_past_every_window
from tests.scale.rig import compressible, flip_a_bit, layout, new_master_key, refusal, repeating, report
from tests.support.inspecting import HOUR, blob_file, fate


def lose_catalog(service):
    service.stop()
    for path in service.data_dir.glob("catalog.db*"):
        path.unlink()


def faults(service, status=0):
    return sorted(finding["fault"] for finding in report(service, "verify", "--read-data", status=status)["findings"])


def test_compressed_and_encrypted_blobs_are_recovered_with_only_the_newest_master_key(deployment):
    old_key, new_key = new_master_key(), new_master_key()
    service = deployment.serve(master_key=old_key, store="", **layout(only={"url": deployment.store, "compress": True}))
    acknowledged = []

    def add_some():
        for tenant in ("acme", "globex"):
            for content in (b"", compressible(100), compressible(3 * MIB), os.urandom(MIB)):
                acknowledged.append((service.client(tenant=tenant).put(content, hold="kept"), content))

    add_some()
    with service.down():
        service.configure(master_key=new_key, other_master_keys=old_key)
    service.cli("master-key", "rotate")
    add_some()
    service.kill()

    service.configure(database_url=deployment.new_catalog(), master_key=old_key, other_master_keys="")
    assert "is not the one given" in refusal(service, "recover")
    service.configure(master_key="")
    assert "set COATCHECK_MASTER_KEY" in refusal(service, "recover")
    service.configure(master_key=new_key)
    assert report(service, "recover")["adopted"] == 14
    service.start()
    assert_all_read(service, acknowledged + check_in(service, "acme"))
    assert faults(service) == []


def test_a_damaged_catalog_file_is_named_with_what_to_do(serve):
    (service := serve()).stop()
    (service.data_dir / "catalog.db").write_bytes(os.urandom(8192))
    assert "catalog.db is damaged" in refusal(service, "recover")


def test_an_encrypted_blobs_trailer_reveals_nothing(serve):
    service = serve(master_key=new_master_key())
    envelope = service.client(tenant="secret-tenant").put(b"content", hold="secret-hold")
    (stored,) = (path.read_bytes() for path in service.blob_files())
    assert b"secret" not in stored
    assert envelope.payload.digest[7:].encode() not in stored


def test_a_payload_that_ends_like_a_trailer_is_only_data(serve):
    service = serve()
    victim = service.client(tenant="victim").put(b"content", hold="kept")
    lookalike = (path := blob_file(service, victim)).read_bytes()
    service.client(tenant="victim").erase(victim)
    sealed = service.client().put(lookalike)
    lose_catalog(service)
    path.with_name("0" * 30 + path.parent.name).write_bytes(lookalike)  # as an upload cut before its own trailer

    recovered = report(service, "recover")
    assert (recovered["adopted"], recovered["unsealed"]) == (1, 1)
    service.start()
    assert_all_read(service, [(sealed, lookalike)])
    assert fate(service.client(tenant="victim"), victim) == "unknown"


def test_a_trailer_with_any_part_damaged_is_reported_and_not_believed(serve):
    service = serve()
    cc = service.client()
    intact = check_in(service)
    positions = (-1, -9, -25, -26, -29, -30, -38, -60, -100)
    damaged = [cc.put(content := os.urandom(50)) for _ in positions]
    for envelope, position in zip(damaged, positions, strict=True):
        flip_a_bit(path := blob_file(service, envelope), path.stat().st_size + position)
    assert cc.get(damaged[-1]) == content
    assert faults(service) == ["bad-trailer"] * len(damaged)

    lose_catalog(service)
    recovered = report(service, "recover", status=1)
    assert (recovered["adopted"], recovered["failed"]) == (len(intact), len(damaged))
    service.start()
    assert_all_read(service, intact)
    assert {fate(service.client(), envelope) for envelope in damaged} == {"unknown"}
    service.cli("verify", "--purge", "--yes")
    assert len(service.blob_files()) == len(intact) + len(damaged)


def test_what_the_catalog_knows_was_erased_is_not_recovered(serve):
    service = serve()
    envelope = service.client().put(b"erased")
    stored = (path := blob_file(service, envelope)).read_bytes()
    service.client().erase(envelope)
    path.write_bytes(stored)  # as a restored store would have it
    recovered = report(service, "recover")
    assert (recovered["adopted"], recovered["erased"]) == (0, 1)
    assert fate(service.client(), envelope) == "erased"


def test_recovering_under_traffic_adds_no_hold_to_what_is_being_checked_in(deployment):
    service, acknowledged = deployment.serve(), []
    with repeating(*[lambda: acknowledged.extend(check_in(service, ttl="1h"))] * 2):
        assert [report(service, "recover")["adopted"] for _ in range(2)] == [0, 0]
    assert_all_read(service, acknowledged)
    run_past_every_window(service)
    assert deployment.blobs() == {}


def test_the_sweeper_adopts_a_blob_whose_commit_was_lost_but_not_for_ever(serve, tmp_path):
    service = serve()
    check_in(service, ttl="1h")  # this reserves the next keys too
    with closing(sqlite3.connect(service.data_dir / "catalog.db")) as catalog:
        catalog.execute("VACUUM INTO ?", (str(tmp_path / "before.db"),))
    acknowledged = check_in(service, hold="run")
    service.kill()
    lose_catalog(service)
    shutil.copy(tmp_path / "before.db", service.data_dir / "catalog.db")

    service.configure(sweep_interval=0.1)
    service.start()
    service.advance(HOUR / 2)
    let_it_sweep(service)
    assert_all_read(service, acknowledged)
    run_past_every_window(service, days=31)
    assert service.blob_files() == []


@pytest.fixture
def with_strays(serve):
    """A service whose store also has a blob that nothing describes, and somebody else's file."""
    service = serve()
    folder = blob_file(service, service.client().put(b"held")).parent
    for name in ("0" * 30 + folder.name, "notes.txt"):
        (folder / name).write_bytes(b"stray")
    return service


def test_a_purge_lists_and_asks_and_takes_only_what_is_named_like_a_blob(with_strays):
    assert "--yes" in refusal(with_strays, "verify", "--purge")
    declined = with_strays.cli_at_terminal("verify", "--purge", answer="n")
    assert b"0" * 30 in declined.stdout
    assert (declined.returncode, len(with_strays.blob_files())) == (130, 3)
    assert with_strays.cli_at_terminal("verify", "--purge", answer="y").returncode == 0
    assert sorted(path.read_bytes()[:4] for path in with_strays.blob_files()) == [b"held", b"stra"]
    assert "notes.txt" in [path.name for path in with_strays.blob_files()]


def test_a_purge_spares_a_payload_that_can_be_recovered(embedded):
    service = embedded.serve(sweep_interval="30d")
    backup = embedded.copy_catalog()
    check_in(service)
    service.kill()
    service.configure(database_url=backup)
    assert "coatcheck recover" in refusal(service, "verify", "--purge", "--yes")
    assert len(embedded.blobs()) == 3


def test_a_recovered_hold_is_still_its_consumers(serve):
    service = serve()
    service.client().put(b"x", consumers=["index"], control={"item": {"id": "1"}}, hold="kafka/index")
    lose_catalog(service)
    service.cli("recover")
    service.start()
    assert [hold.name for hold in service.client().list_holds(consumer="index").items] == ["-/-/-/1/index"]
