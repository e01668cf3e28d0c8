import os
import subprocess
from pathlib import Path

import pytest

from coatcheck.units import MIB
from tests.recovery.rig import assert_all_read, check_in, pause_reason
from tests.scale.rig import ADMIN_KEY, flip_a_bit, new_master_key, refusal, repeating, report
from tests.support.inspecting import DAY, blob_file, fate, run_for
from tests.support.pages import blocks
from tests.support.service_process import COATCHECK


def run_as_documented(service, start, preamble="", **replacements):
    """The block of the backup page that begins so."""
    (script,) = (block for block in blocks("docs/backup.md", "sh") if block.startswith(start))
    script = script.replace("/mnt/backup/coatcheck", str(service.folder.parent / "backup"))
    env = service.env | replacements | {"PATH": f"{Path(COATCHECK).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-euc", preamble + script], env=env, cwd=service.folder.parent, check=True)


def test_a_backup_taken_under_traffic_is_served_with_all_that_was_acknowledged_before_it(serve, unstarted, tmp_path):
    master_key = new_master_key()
    service = serve(master_key=master_key, sweep_interval=0.05, undelete_window=0)
    cc, acknowledged = service.client(), check_in(service)
    reader = cc.create_key(tenants=["default"], scopes=["read"]).key
    with repeating(
        lambda: acknowledged.append((cc.put(content := os.urandom(999)), content)),
        lambda: cc.erase(cc.put(os.urandom(MIB))),
        lambda: cc.put(os.urandom(99), ttl="1s"),
    ):
        for _ in range(2):
            before = list(acknowledged)
            run_as_documented(service, "coatcheck backup")

    restored = unstarted(master_key=master_key)
    restored.data_dir = tmp_path / "backup"
    restored.configure(data_dir=restored.data_dir)
    restored.start()
    assert "is a backup" in pause_reason(restored)
    assert_all_read(restored, before)
    run_as_documented(restored, "export COATCHECK_DATA_DIR")
    assert restored.client(key=reader).get(before[0][0]) == before[0][1]
    assert [pause_reason(each) for each in (service, restored)] == [None, None]
    assert "has been in service" in refusal(service, "backup", tmp_path / "backup")


def test_a_later_backup_copies_only_what_is_new_or_was_cut_short(serve, tmp_path):
    service, folder = serve(), tmp_path / "backup"
    (erased, _), (cut, _), _ = check_in(service)
    assert report(service, "backup", folder)["copied"] == 3
    assert report(service, "backup", folder)["copied"] == 0
    service.client().erase(erased)
    service.client().put(b"new")
    os.truncate(folder / blob_file(service, cut).relative_to(service.data_dir), 100)

    again = report(service, "backup", folder)
    assert (again["payloads"], again["copied"], again["removed"]) == (3, 2, 1)
    assert report(service, "verify", "--read-data", "--data-dir", folder)["findings"] == []


def test_damage_fails_a_backup_and_never_replaces_a_good_copy(serve, tmp_path):
    service, folder = serve(), tmp_path / "backup"
    backed_up = service.client().put(b"damaged after its backup")
    service.cli("backup", folder)
    lost, _ = service.client().put(b"damaged before any"), service.client().put(b"intact")
    for envelope in (backed_up, lost):
        flip_a_bit(blob_file(service, envelope))
    assert lost.payload.digest in refusal(service, "backup", folder)
    findings = report(service, "verify", "--read-data", "--data-dir", folder, status=1)["findings"]
    assert [finding["digest"] for finding in findings] == [lost.payload.digest]


def test_a_backup_writes_over_nothing_but_an_earlier_backup_of_the_same_service(serve, tmp_path):
    service, other = serve(), serve()
    other.cli("backup", tmp_path / "theirs")
    assert "another service" in refusal(service, "backup", tmp_path / "theirs")
    assert "is no backup" in refusal(service, "backup", other.data_dir)
    assert "own data folder" in refusal(service, "backup", service.data_dir)
    assert "inside the store" in refusal(service, "backup", service.data_dir / "blobs" / "backup")


def test_a_catalog_that_has_lost_payloads_does_not_remove_them_from_a_backup(serve, tmp_path):
    service = serve()
    service.cli("backup", tmp_path / "weekly")
    check_in(service)
    service.cli("backup", tmp_path / "nightly")
    service.cli("db", "accept-restore", "--data-dir", tmp_path / "weekly")
    assert "has lost" in refusal(service, "backup", tmp_path / "nightly", "--data-dir", tmp_path / "weekly")
    assert report(service, "verify", "--data-dir", tmp_path / "nightly")["payloads"] == 3

    run_for(service, 200 * DAY)  # so that their tombstones have lapsed
    assert report(service, "backup", tmp_path / "nightly")["removed"] == 3


@pytest.mark.parametrize("store_is_lost", [True, False])
def test_the_recipe_for_postgresql_and_s3(serve, unstarted, postgres, s3, store_is_lost):
    live, backup, empty = (f"s3://{s3.new_bucket()}/coatcheck" for _ in range(3))
    # Older versions of the command do not read the endpoint's variable.
    at_our_server = f'aws() {{ command aws --endpoint-url http://127.0.0.1:{s3.port} "$@"; }}\n'
    settings = {"env": s3.env, "master_key": new_master_key(), "admin_key": ADMIN_KEY}
    service = serve(database_url=postgres.new_database(), store=live, **settings)
    before = check_in(service)
    with repeating(lambda: service.client().put(os.urandom(99))):
        run_as_documented(service, "pg_dump", at_our_server, BACKUP_STORE=backup)
    after = check_in(service)
    service.kill()

    restored = unstarted(database_url=postgres.new_database(), store=empty if store_is_lost else live, **settings)
    run_as_documented(restored, "pg_restore", at_our_server if store_is_lost else "aws() { :; }\n", BACKUP_STORE=backup)
    restored.start()
    assert_all_read(restored, before)
    assert {fate(restored.client(), envelope) for envelope, _ in after} == {"unknown" if store_is_lost else "held"}
    assert pause_reason(restored) is None
