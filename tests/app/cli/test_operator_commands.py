"""`verify`, `store`, `master-key`, `db copy` and `db accept-restore` are with the scale tests."""

import pytest

from coatcheck import DeniedError
from tests.support.inspecting import HOUR
from tests.support.service_process import ServiceProcess


@pytest.fixture(scope="module")
def service(new_catalog, tmp_path_factory):
    with ServiceProcess(tmp_path_factory.mktemp("own"), database_url=new_catalog(), sweep_interval="30d") as running:
        yield running


@pytest.mark.parametrize("through", ["the catalog", "the service"])
def test_a_key_is_created_listed_and_revoked(cli, service, tenant, through):
    where = ["--url", service.url] if through == "the service" else []
    (key,) = cli("keys", "create", "--tenant", tenant, "--scope", "read,write", *where).decode().splitlines()
    with service.client(key=key) as cc:
        assert cc.put(b"mine").tenant == tenant
        (listed,) = [each for each in cli.json("keys", "list", *where) if each["tenants"] == [tenant]]
        assert (listed["scopes"], key in listed.values()) == (["read", "write"], False)
        assert b"revoked_at" in cli("keys", "revoke", listed["id"], *where)
        with pytest.raises(DeniedError):
            cc.put(b"no longer")


def test_sweep_counts_on_a_dry_run_and_then_deletes(cli, service, cc):
    before = service.blob_files()
    cc.put(b"brief", ttl="1h")
    service.advance(2 * HOUR)
    assert [cli.json("sweep", *options)["expired"] for options in (["--dry-run"], [], [])] == [1, 1, 0]
    service.run_sweepers_for(2 * HOUR)
    foreseen = cli.json("sweep", "--dry-run")
    assert (foreseen["deleted"], foreseen["freed_bytes"], len(service.blob_files())) == (1, 5, len(before) + 1)
    assert (cli.json("sweep"), service.blob_files()) == (foreseen, before)


def test_only_db_upgrade_creates_a_catalog(cli, new_catalog):
    env = {"COATCHECK_DATABASE_URL": new_catalog()}
    assert "there is no catalog" in cli.failure("keys", "list", env=env)
    assert cli.json("db", "upgrade", env=env)["schema"]
    assert cli.json("keys", "list", env=env) == []
