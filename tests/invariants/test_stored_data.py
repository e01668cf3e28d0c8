import json
import shutil

import pytest

from coatcheck.errors import LockedError
from coatcheck_app.catalog.migrating import upgrade
from tests.invariants.stored_data import PAGE, STORED, STORES, THREE_FRAMES, VALUE, service_in
from tests.scale.rig import report
from tests.support.inspecting import DAY, HOUR, fate

FOLDERS = sorted({"0.1.0", "trailers", *(path.parent.name for path in STORED.glob("*/manifest.json"))})


def assert_reads_back(cc, envelopes, compressed):
    assert [cc.get(envelopes[name]) for name in ("empty", "page", "locked")] == [b"", PAGE, b"locked"]
    assert cc.unwrap(envelopes["value"]).value() == VALUE
    assert fate(cc, envelopes["erased"]) == "erased"
    if compressed:
        assert cc.get(envelopes["frames"]) == THREE_FRAMES
    for kind in ("cache", "append-only", "output"):
        (result,) = cc.get_record(kind, "step", pipeline_version="v7").envelopes
        assert (result.to_json().decode(), cc.get(result)) == (envelopes["result"], b"result")


def assert_holds_still_bind(cc, envelopes):
    fates = [fate(cc, envelopes[name]) for name in ("empty", "page", "locked", "result")]
    assert fates == ["expired", "held", "held", "held"]
    with pytest.raises(LockedError):
        cc.erase(envelopes["locked"])
    assert cc.release_holds(prefix="run-4").released == 1
    assert cc.get(cc.put(b"written by this version")) == b"written by this version"


@pytest.mark.parametrize("folder", FOLDERS)
def test_what_an_earlier_version_stored_is_served_with_its_keys_holds_and_records(folder, tmp_path):
    manifest = json.loads((STORED / folder / "manifest.json").read_text())
    shutil.copytree(STORED / folder / "data", tmp_path / "data")
    service = service_in(tmp_path)
    with service.catalog() as database:
        upgrade(database)
        service.advance((manifest["written_at"] - database.read(lambda session: session.now)) / 1000 + 2 * HOUR)
    with service:
        for tenant, envelopes in manifest["envelopes"].items():
            with service.client(tenant=tenant, key=manifest["key"]) as cc:
                assert_reads_back(cc, envelopes, STORES[tenant]["compress"])
        service.advance(DAY)
        for tenant, envelopes in manifest["envelopes"].items():
            with service.client(tenant=tenant) as cc:
                assert_holds_still_bind(cc, envelopes)
        assert report(service, "verify", "--read-data")["findings"] == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_stored_blobs_are_recovered_without_their_catalog_once_they_have_trailers(folder, tmp_path):
    manifest = json.loads((STORED / folder / "manifest.json").read_text())
    shutil.copytree(STORED / folder / "data", tmp_path / "data")
    service = service_in(tmp_path)
    if folder == "0.1.0":
        service.cli("db", "upgrade")
        service.cli("store", "move", "--from", "plain", "--to", "both")
    for path in service.data_dir.glob("catalog.db*"):
        path.unlink()
    assert (report(service, "recover")["unsealed"] > 0) == (folder == "0.1.0")
    with service:
        for tenant in ["plain"] if folder == "0.1.0" else STORES:
            cc, envelopes = service.client(tenant=tenant), manifest["envelopes"][tenant]
            assert (cc.get(envelopes["page"]), cc.unwrap(envelopes["value"]).value()) == (PAGE, VALUE)
