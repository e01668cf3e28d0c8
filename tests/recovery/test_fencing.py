"""When deletion pauses, when it does not, and how a pause shows."""

import os

import pytest

from tests.app.console.visitor import Visitor, text_of
from tests.recovery.rig import (
    PostgresAndS3,
    assert_all_read,
    check_in,
    let_it_sweep,
    metric,
    pause_reason,
    run_past_every_window,
)
from tests.scale.rig import eventually, redis_url, refusal, repeating, report


def assert_never_paused_and_still_deletes(deployment, *services):
    run_past_every_window(services[0])
    eventually(lambda: not deployment.blobs())
    assert [each.log.count("deletion is paused") for each in services] == [0] * len(services)


def test_restarts_and_kills_among_busy_replicas_pause_nothing(deployment):
    steady = deployment.serve(workers=2, sweep_interval=0.05, undelete_window=0)
    victim = deployment.serve(sweep_interval=0.01, undelete_window=0)
    cc = steady.client()
    with repeating(lambda: cc.put(os.urandom(100), ttl="1s"), lambda: steady.cli("sweep")):
        for end in (victim.kill, victim.stop, victim.kill):
            let_it_sweep(victim)
            end()
            victim.start()
    assert_never_paused_and_still_deletes(deployment, steady, victim)


def test_copying_the_catalog_with_the_command_pauses_nothing(embedded, postgres):
    old, target = embedded.serve(), postgres.new_database()
    acknowledged = check_in(old, ttl="1h")
    old.cli("db", "copy", "--to", target)
    new = embedded.serve(database_url=target)
    assert_all_read(new, acknowledged)
    assert_never_paused_and_still_deletes(embedded, new, old)


def test_a_store_that_was_down_pauses_nothing(serve, postgres, s3):
    deployment = PostgresAndS3(serve, postgres, s3)
    service = deployment.serve()
    check_in(service, ttl="1h")
    with s3.down():
        eventually(lambda: metric(service, 'coatcheck_sweeps_total{outcome="failed"}') >= 2)
    assert_never_paused_and_still_deletes(deployment, service)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "redis"])
def test_a_clone_is_fenced_on_the_other_stores_too(request, embedded, tmp_path, kind):
    embedded.store = {
        "sqlite": lambda: f"sqlite:///{tmp_path}/blobs.db",
        "postgresql": lambda: request.getfixturevalue("postgres").new_database(),
        "redis": lambda: redis_url(request.getfixturevalue("redis_server")),
    }[kind]()
    production = embedded.serve()
    acknowledged = check_in(production, ttl="1h")
    staging = embedded.serve(database_url=embedded.copy_catalog())
    run_past_every_window(staging)
    assert all(pause_reason(each) for each in (production, staging))
    assert_all_read(production, acknowledged)


def test_a_pause_shows_everywhere_with_what_to_do_and_outlasts_a_restart(embedded):
    service = embedded.serve()
    embedded.serve(database_url=embedded.copy_catalog()).stop()
    eventually(lambda: metric(service, "coatcheck_deletion_paused") == 1)
    service.stop()
    service.start()
    overview = text_of(Visitor(service.url, service.key).get("/overview"))
    for text in (service.log, service.cli("stats").stdout.decode(), overview, refusal(service, "sweep", "--resume")):
        assert "coatcheck db accept-restore" in text
    assert_all_read(service, check_in(service))


def test_an_operators_pause_stops_sweeps_and_erasure_until_it_is_lifted(embedded):
    service = embedded.serve()
    check_in(service, ttl="1h")
    erased = service.client().put(b"erased")
    assert report(service, "sweep", "--pause") == {"paused": True}
    assert service.client().erase(erased).pending == 1
    run_past_every_window(service)
    assert len(embedded.blobs()) == 4
    assert "sweep --resume" in pause_reason(service)
    assert report(service, "sweep", "--resume") == {"paused": False}
    eventually(lambda: not embedded.blobs())
