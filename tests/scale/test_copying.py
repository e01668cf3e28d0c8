import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from threading import Event

import pytest

from coatcheck.errors import ConfigurationError, UnavailableError
from coatcheck_app.catalog import usage
from coatcheck_app.catalog.copying import copy_catalog
from coatcheck_app.catalog.migrating import upgrade
from coatcheck_app.catalog.urls import open_database
from tests.scale.rig import new_master_key, refusal, repeating, report, values


def test_a_copy_under_traffic_has_all_that_the_old_catalog_acknowledged(serve, postgres):
    service, target = serve(master_key=new_master_key()), postgres.new_database()
    client, issued = service.client(retries=0), {}

    def check_in():
        with suppress(UnavailableError):
            issued[content] = client.put(content := os.urandom(16), hold="kept", ttl="never")

    with repeating(check_in, check_in):
        assert report(service, "db", "copy", "--to", target)["coatcheck_payloads"] > 0
    with pytest.raises(UnavailableError, match="no longer serves"):
        client.get(next(iter(issued.values())))
    service.stop()
    assert "no longer serves" in refusal(service, "serve", "--port", 0)

    service.configure(database_url=target)
    service.start()
    assert values(client.get_many(list(issued.values()))) == list(issued)
    assert client.usage().payloads == len(issued)
    assert not report(service, "sweep")["paused"]


def test_reopening_lets_the_old_catalog_serve_again_with_no_restart(serve, postgres):
    service = serve()
    envelope = service.client().put(b"kept")
    service.cli("db", "copy", "--to", postgres.new_database())
    assert report(service, "db", "reopen") == {"reopened": True}
    assert service.client(retries=0).get(envelope) == b"kept"


@pytest.fixture
def catalog(postgres, cleanup):
    def new():
        upgrade(database := cleanup.enter_context(closing(open_database(postgres.new_database()))))
        return database

    return new


def test_a_catalog_in_use_is_not_copied_over(catalog):
    source, target = catalog(), catalog()
    target.write(lambda session: usage.add(session, "theirs", usage.Counts(1, 1)))
    with pytest.raises(ConfigurationError, match="give an empty database"):
        copy_catalog(source, target)
    assert target.read(lambda session: usage.read(session, "theirs")) == usage.Counts(1, 1)
    assert source.read(lambda session: session.now)


def test_a_copy_from_postgresql_waits_for_a_transaction_under_way(catalog):
    source, target, begun, go_on = catalog(), catalog(), Event(), Event()

    def slow(session):
        begun.set()
        go_on.wait()
        usage.add(session, "late", usage.Counts(1, 1))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(source.write, slow)
        begun.wait()
        wait([copying := pool.submit(copy_catalog, source, target)], timeout=1)
        go_on.set()
        writing.result()
        copying.result()
    assert target.read(lambda session: usage.read(session, "late")) == usage.Counts(1, 1)
