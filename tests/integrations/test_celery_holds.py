"""For how long a Celery task's payloads are held."""

import json
import secrets
import time

import pytest
import redis
from celery import chord
from celery.exceptions import Reject, TimeLimitExceeded

from coatcheck import GoneError
from tests.integrations.celery_sample import BUDGET, make_app
from tests.integrations.celery_workers import LARGE, PATIENCE, call, deliver, sample_worker
from tests.integrations.working import wait_until
from tests.support.service_process import ServiceProcess

HOUR, DAY = 3600, 86_400


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with ServiceProcess(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture(scope="module")
def worker(tmp_path_factory, broker, service):
    with sample_worker(tmp_path_factory.mktemp("worker"), broker, service) as worker:
        yield worker


@pytest.fixture
def client(service):
    service.start()
    service.advance(100 * DAY)  # past the holds of earlier tests
    with service.client(tenant="default") as client:
        yield client


@pytest.fixture
def app(broker, client, worker):
    with make_app(broker, client) as app:
        yield app


def unreleased(client, kind="tasks"):
    holds = client.list_holds(prefix=f"celery/sample/{kind}", limit=1000).items
    return {hold.name for hold in holds if hold.released_at is None}


def let_releases_finish(app, client):
    """A worker releases in order, so it has caught up once a later task's hold is released."""
    earlier = unreleased(client)
    call(app, "echo", LARGE)
    wait_until(lambda: unreleased(client) <= earlier)


def test_the_arguments_of_finished_tasks_are_released(app, client, service):
    tasks = app.tasks
    results = [tasks["kinds"].delay([f"{number}{LARGE}"]) for number in range(20)]
    results += [
        tasks["retried"].delay(LARGE),
        (tasks["echo"].s("a") | tasks["join"].s(LARGE) | tasks["join"].s(LARGE))(),
        chord([tasks["echo"].s(letter) for letter in "abc"], tasks["join"].s(LARGE), app=app)(),
        tasks["failing"].delay(LARGE),
        tasks["echo"].apply_async([LARGE], expires=-1),
    ]
    with client.context(tenant="guest"):
        call(app, "echo", LARGE)
        wait_until(lambda: not unreleased(client))
    for result in results:
        result.get(PATIENCE, propagate=False)
    assert [result.state for result in results] == ["SUCCESS"] * 23 + ["FAILURE", "REVOKED"]
    wait_until(lambda: not unreleased(client))
    service.advance(HOUR)
    assert {hold.name for hold in client.list_holds().items} == {"celery/sample/results"}


def test_one_task_that_is_sent_twice_has_two_holds(app, client, service, broker):
    twice = app.tasks["echo"].s(LARGE).set(task_id=secrets.token_hex(8), ignore_result=True)
    twice.apply_async(queue="later")
    (waiting,) = unreleased(client)
    assert waiting.startswith("celery/sample/tasks/later/")
    twice.apply_async()
    wait_until(lambda: unreleased(client) == {waiting})
    service.advance(44 * DAY)
    assert unreleased(client) == {waiting}
    deliver(broker, "later")
    wait_until(lambda: not unreleased(client))


def test_a_later_task_of_a_chain_keeps_its_arguments_when_the_first_is_released(app, client, service, broker):
    result = (app.tasks["echo"].s("a") | app.tasks["join"].s(LARGE).set(queue="later"))()
    result.parent.get(PATIENCE)
    wait_until(lambda: [name.split("/")[3] for name in unreleased(client)] == ["later"])
    service.advance(HOUR)
    deliver(broker, "later")
    assert result.get(PATIENCE) == "a" + LARGE


def test_a_late_acknowledged_task_is_held_until_it_ends_and_released_after_an_outage(app, client, service, tmp_path):
    result = app.tasks["gated"].delay(LARGE, str(tmp_path))
    wait_until((tmp_path / "started").exists)
    let_releases_finish(app, client)
    assert len(unreleased(client)) == 1
    with service.down():
        (tmp_path / "open").touch()
        assert result.get(PATIENCE) == len(LARGE)
    wait_until(lambda: not unreleased(client))


def test_a_postponed_task_keeps_its_hold(app, client, service, broker):
    app.tasks["echo"].apply_async([LARGE], queue="postponed", ignore_result=True)
    holds = unreleased(client)
    with service.down(), redis.Redis.from_url(broker) as queues:
        queues.rpoplpush("postponed", "celery")  # the worker will put it back where it was sent
        wait_until(lambda: queues.llen("postponed"))
    let_releases_finish(app, client)
    assert unreleased(client) == holds


def test_a_rejected_task_and_one_that_an_exchange_may_have_copied_stay_held(app, client):
    with pytest.raises(Reject):
        call(app, "rejecting", LARGE)
    assert app.tasks["echo"].apply_async([LARGE], exchange="celery", routing_key="celery").get(PATIENCE) == LARGE
    let_releases_finish(app, client)
    assert len(unreleased(client)) == 2


def test_a_copy_that_the_visibility_timeout_made_still_reads(broker, client, service, tmp_path):
    broker = f"{broker}/2"
    with sample_worker(tmp_path, broker, service, "--pool=threads", visibility=4), make_app(broker, client) as app:
        app.tasks["gated"].apply_async([LARGE, str(tmp_path)], ignore_result=True)
        wait_until((tmp_path / "started").exists)
        holds = unreleased(client)
        with redis.Redis.from_url(broker) as queues:
            ((message, _, _),) = map(json.loads, queues.hvals("unacked"))
            message["properties"]["delivery_info"]["redelivered"] = True
            queues.lpush("backlog", json.dumps(message))  # as another worker restores it, behind other tasks
        time.sleep(2)
        (tmp_path / "open").touch()
        wait_until(lambda: "succeeded" in (tmp_path / "server.log").read_text())
        let_releases_finish(app, client)
        service.advance(HOUR)
        deliver(broker, "backlog")
        wait_until(lambda: (tmp_path / "started").read_text() == "..")
        let_releases_finish(app, client)
        assert unreleased(client) == holds


def test_the_handlers_of_a_hard_time_limit_get_the_real_arguments(app, client, tmp_path):
    result = app.tasks["stuck"].apply_async([LARGE], {"folder": str(tmp_path)}, link_error=app.tasks["errback"].s())
    with pytest.raises(TimeLimitExceeded):
        result.get(PATIENCE)
    wait_until(lambda: (tmp_path / "on_failure").exists() and (tmp_path / "on_failure").read_text())
    assert json.loads((tmp_path / "errback").read_text()) == [[LARGE], "TimeLimitExceeded"]
    assert json.loads((tmp_path / "on_failure").read_text()) == [LARGE]
    wait_until(lambda: not unreleased(client))


def test_a_task_whose_process_dies_is_retried_with_its_arguments_and_its_chain(app, client):
    assert (app.tasks["crashing"].s(LARGE) | app.tasks["join"].s(LARGE))().get(PATIENCE) == LARGE * 2
    wait_until(lambda: not unreleased(client))


def test_a_chords_parts_outlast_result_expires_and_are_released_when_it_ends(app, client, service, broker):
    first, last = app.tasks["repeat"].s("a", 2 * BUDGET), app.tasks["repeat"].s("b", 1).set(queue="later")
    result = chord([first, last], app.tasks["join"].s(), app=app)()
    wait_until(lambda: app.backend.client.zcard(app.backend.get_key_for_group(result.parent.id, ".j")))
    service.advance(40 * DAY)
    result.parent[0].forget()  # as Redis would have by now, while later parts kept the chord's list alive
    deliver(broker, "later")
    assert result.get(PATIENCE) == "a" * 2 * BUDGET + "b"
    wait_until(lambda: not unreleased(client, "chords"))


FORMS = {
    "envelope": lambda client, envelope: envelope,
    "parcel": lambda client, envelope: client.unwrap(envelope),
    "dict": lambda client, envelope: envelope.to_dict(),
    "text": lambda client, envelope: envelope.to_json().decode(),
    "bytes": lambda client, envelope: envelope.to_json(),
}


@pytest.mark.parametrize(("form", "serializer"), [*((form, "json") for form in FORMS), ("envelope", "pickle")])
def test_an_envelopes_payload_is_held_with_the_task_and_then_with_the_result(
    app, client, service, broker, form, serializer
):
    envelope = client.put(scan := secrets.token_bytes(100), ttl="1h")
    sent = {"scans": [FORMS[form](client, envelope)]}
    result = app.tasks["echo"].apply_async([sent], queue="later", serializer=serializer)
    service.advance(40 * DAY)
    assert client.get(envelope) == scan
    deliver(broker, "later")
    assert result.get(PATIENCE) == sent
    wait_until(lambda: not unreleased(client))
    service.advance(DAY)
    assert client.get(envelope) == scan
    service.advance(2 * DAY)
    with pytest.raises(GoneError):
        client.get(envelope)


def test_an_envelope_that_cannot_be_held_travels_as_data_with_a_warning(app, client, cc, caplog):
    client.erase(erased := client.put("erased"))
    sent = [erased.to_dict(), cc.put("another tenant's").to_dict(), {"coatcheck": "v1", "payload": "broken"}]
    assert call(app, "echo", sent) == sent
    assert caplog.text.count("travels without a hold") == 2
