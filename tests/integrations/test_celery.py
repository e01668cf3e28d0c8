import json
import pickle
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import pandas
import pytest
from celery import Celery, chord
from celery.exceptions import Retry
from kombu.exceptions import EncodeError
from pandas.testing import assert_frame_equal

from coatcheck import Envelope, GoneError, Parcel, TooLargeError, UnavailableError
from coatcheck.codecs import pandas_codec
from coatcheck.errors import ConfigurationError, TenantMismatchError
from coatcheck.integrations.celery import install
from tests.integrations.celery_sample import BUDGET, make_app
from tests.integrations.celery_workers import (
    LARGE,
    PATIENCE,
    Worker,
    call,
    deliver,
    parked,
    sample_worker,
)
from tests.integrations.working import wait_until
from tests.support.pages import blocks
from tests.support.service_process import ServiceProcess


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with ServiceProcess(tmp_path_factory.mktemp("stoppable")) as service:
        yield service


@pytest.fixture(scope="module")
def worker(tmp_path_factory, broker, service):
    with sample_worker(tmp_path_factory.mktemp("worker"), broker, service, frames=True) as worker:
        yield worker


@pytest.fixture
def client(service):
    service.start()
    with service.client(tenant="default", codecs=[pandas_codec()]) as client:
        yield client


@pytest.fixture
def app(broker, client, worker):
    with make_app(broker, client) as app:
        yield app


def test_a_small_task_and_result_are_untouched_and_make_no_call(broker, cut_off):
    with Celery(broker=broker, set_as_current=False) as plain, make_app(broker, cut_off) as app:
        plain.send_task("echo", ["é"], queue="plain")
        app.send_task("echo", ["é"], queue="ours")
        assert parked(broker, "ours") == parked(broker, "plain")
        assert app.backend.encode({"result": 1}) == '{"result": 1}'
        with pytest.raises(UnavailableError):
            app.send_task("echo", [LARGE], queue="ours")


def test_50_mib_go_and_come_back(app, huge_text):
    assert call(app, "echo", huge_text) == huge_text


def test_1000_mixed_tasks_and_their_results_are_unchanged(app, mixed_texts):
    results = [app.tasks["echo"].delay(text) for text in mixed_texts]
    assert [result.get(PATIENCE) for result in results] == mixed_texts


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("padding", ["", LARGE], ids=["small", "large"])
def test_the_apps_serializer_keeps_its_types_on_both_sides_of_the_budget(app, padding, serializer):
    values = [datetime(2027, 1, 5, tzinfo=UTC), UUID(int=7), Decimal("1.10"), b"\xff", padding]
    kinds = ["datetime", "UUID", "Decimal", "bytes", "str"]
    assert app.tasks["kinds"].apply_async([values], serializer=serializer).get(PATIENCE) == [kinds, values]


def test_arguments_that_look_like_ours_arrive_as_sent_and_the_callers_stay(app, client):
    args, kwargs = [client.put("x").to_dict()], {"__coatcheck__": ["a", "b", "c"]}
    assert app.tasks["arguments"].apply_async(args, kwargs).get(PATIENCE) == [args, kwargs]
    assert app.tasks["arguments"].apply(args, kwargs).get()[1] == kwargs == {"__coatcheck__": ["a", "b", "c"]}
    assert app.backend.decode(app.backend.encode(args[0])) == args[0]


def test_a_chain_with_large_arguments_in_later_tasks_stays_within_the_budget(app, broker):
    def chain():
        return app.tasks["repeat"].s("ab", BUDGET) | app.tasks["join"].s(LARGE) | app.tasks["echo"].s()

    assert chain()().get(PATIENCE) == "ab" * BUDGET + LARGE
    unread = chain()
    unread.tasks[0].set(queue="unread")
    unread()
    assert len(body := parked(broker, "unread")) <= BUDGET
    assert [later["task"] for later in json.loads(body)[2]["chain"]] == ["echo", "join"]


def test_a_chord_joins_large_results(app):
    header = [app.tasks["repeat"].s(letter, 2 * BUDGET) for letter in "abc"]
    result = chord(header, app.tasks["join"].s(LARGE), app=app)()
    assert result.get(PATIENCE) == "".join(letter * 2 * BUDGET for letter in "abc") + LARGE


def test_a_retry_has_the_same_large_argument(app):
    assert call(app, "retried", LARGE) == LARGE


def test_a_tasks_own_hook_sees_the_arguments_and_the_contexts_control(app, client):
    with client.context(control={"item": {"id": "page-3"}}):
        assert call(app, "hooked", "small") == ["small", "page-3"]


def test_a_result_is_stored_for_the_callers_tenant_if_the_worker_trusts_it(app, client):
    with client.context(tenant="guest"):
        assert call(app, "repeat", "g", 2 * BUDGET) == "g" * 2 * BUDGET
        assert [hold.name for hold in client.list_holds().items] == ["celery/sample/results"]
    with client.context(tenant="stranger"), pytest.raises(TenantMismatchError):
        call(app, "echo", "small")
    assert [call(app, "echo", LARGE) for _ in range(4)] == [LARGE] * 4


def test_an_erased_argument_fails_its_task_and_its_chain_alone(app, client, broker):
    with client.context(tenant="guest"):
        first = app.tasks["echo"].s(LARGE).set(queue="later")
        doomed = (first | app.tasks["join"].s(LARGE))()
        client.erase_tenant("guest")
    deliver(broker, "later")
    with pytest.raises(GoneError):
        doomed.get(PATIENCE)
    assert call(app, "echo", LARGE) == LARGE


def test_no_task_is_lost_when_the_service_stops_halfway(app, service, worker, broker, tmp_path):
    tasks, seen = app.tasks, len(worker.log)
    running = tasks["retried"].delay(LARGE, str(tmp_path))
    queued = (tasks["echo"].s(LARGE).set(queue="later") | tasks["join"].s("!"))()
    wait_until((tmp_path / "started").exists)
    service.stop()

    deliver(broker, "later")
    wait_until(lambda: f"echo[{queued.parent.id}] retry" in worker.log[seen:])
    assert call(app, "echo", "small") == "small"
    (tmp_path / "open").touch()
    growing = tasks["repeat"].delay("x", 2 * BUDGET)
    for waiting in (running, growing):
        wait_until(lambda waiting=waiting: f"{waiting.id} is waiting for the service" in worker.log[seen:])

    service.start()
    assert [each.get(PATIENCE) for each in (running, queued, growing)] == [LARGE, LARGE + "!", "x" * 2 * BUDGET]


def test_holds_outlive_a_countdown_and_the_results_expiry(broker, cc):
    with make_app(broker, cc) as app:
        app.conf.result_expires = timedelta(days=50)
        app.send_task("echo", [LARGE], queue="unread-for-long", countdown=100 * 86_400)
        app.backend.store_result("id", LARGE, "SUCCESS")
    now = cc.details(cc.put("now")).created_at
    days = {
        hold.name.split("/")[2]: round((hold.expires_at - now) / timedelta(days=1)) for hold in cc.list_holds().items
    }
    assert days == {"results": 51, "tasks": 145}


def test_results_that_never_expire_need_a_retention(broker, cc):
    with make_app(broker, cc) as app, make_app(broker, cc, result_retention="never") as keeping:
        app.conf.result_expires = keeping.conf.result_expires = None
        with pytest.raises(ConfigurationError, match="result_retention"):
            app.backend.encode(LARGE)
        keeping.backend.encode(LARGE)
    assert [hold.expires_at for hold in cc.list_holds().items] == [None]


def test_settings_that_are_loaded_afterwards_apply_and_a_second_install_is_refused(broker, cc):
    with Celery("late", set_as_current=False) as app:
        assert install(app, cc) == "celery/late"
        app.config_from_object({"CELERY_BROKER_URL": broker, "CELERY_TASK_DEFAULT_QUEUE": "late"}, namespace="CELERY")
        app.send_task("echo", ["x" * 200_000])
        assert b"__coatcheck__" in parked(broker, "late")
        with pytest.raises(ConfigurationError, match="already installed"):
            install(app, cc)


def test_the_example_runs(broker, service_env, run_example, tmp_path):
    env = {"CELERY_BROKER_URL": f"{broker}/1", "CELERY_RESULT_BACKEND": f"{broker}/1"}
    with Worker(tmp_path, "celery_app", service_env | env):
        assert run_example("celery_app.py", env=env) == "1000000 tides\n"


def test_a_task_that_is_put_back_in_an_outage_keeps_its_serializer(broker, cc, cut_off):
    with make_app(broker, cc) as caller, make_app(broker, cut_off) as app:
        caller.send_task("echo", [LARGE], queue="pickled", serializer="pickle")
        args, kwargs = [], pickle.loads(parked(broker, "pickled"))[1]
        echo = app.tasks["echo"]
        echo.push_request(id="id", args=args, kwargs=kwargs, delivery_info={"exchange": "", "routing_key": "pickled"})
        with pytest.raises(Retry):
            echo.before_start("id", args, kwargs)
        assert pickle.loads(parked(broker, "pickled"))[:2] == [None, kwargs]


def test_a_result_that_cannot_be_read_fails_no_wait_but_its_own(app, client):
    with client.context(tenant="guest"):
        foreign = app.tasks["repeat"].delay("g", 2 * BUDGET)
        wait_until(lambda: app.backend.get(app.backend.get_key_for_task(foreign.id)))
    assert app.tasks["echo"].apply_async(["small"], countdown=0.2).get(PATIENCE) == "small"
    with pytest.raises(TenantMismatchError):
        foreign.get(PATIENCE)
    with client.context(tenant="guest"):
        assert foreign.get(PATIENCE) == "g" * 2 * BUDGET


def test_a_wait_raises_when_its_own_result_arrives_and_cannot_be_read(app, client):
    with client.context(tenant="guest"):
        foreign = app.tasks["repeat"].apply_async(["g", 2 * BUDGET], countdown=0.5)
    with pytest.raises(TenantMismatchError):
        foreign.get(PATIENCE)
    with client.context(tenant="guest"):
        assert foreign.get(PATIENCE) == "g" * 2 * BUDGET


def frame(rows):
    days = pandas.date_range("2027-01-01", periods=rows, freq="min", tz="Europe/Oslo")
    return pandas.DataFrame({"when": days, "tide": [row / 7 for row in range(rows)], "port": "Ålesund"})


@pytest.mark.parametrize("serializer", ["json", "pickle", "yaml"])
@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_data_frame_arrives_as_an_argument_and_as_a_result(app, rows, serializer):
    sent = frame(rows)
    result = app.tasks["arguments"].apply_async([[sent, "é"]], {"by": {7: sent}}, serializer=serializer)
    [[first, text]], kwargs = result.get(PATIENCE)
    assert text == "é"
    assert_frame_equal(first, sent)
    assert_frame_equal(kwargs["by"]["7"], sent)


def test_data_frames_pass_through_retries_chains_and_chords(app):
    tasks, frames = app.tasks, [frame(rows) for rows in range(100, 140)]
    header = [tasks["retried"].s(frames[0]), tasks["echo"].s(frames[1]) | tasks["echo"].s()]
    (parts, rest), _ = chord(header, tasks["arguments"].s(frames[2:]), app=app)().get(PATIENCE)
    for arrived, sent in zip(parts + rest, frames, strict=True):
        assert_frame_equal(arrived, sent)


def test_a_data_frame_arrives_when_tasks_run_eagerly(broker, client):
    with make_app(broker, client) as app:
        app.conf.task_always_eager = True
        assert_frame_equal(call(app, "echo", frame(3)), frame(3))


def test_a_value_that_cannot_travel_is_refused_where_it_is_sent(broker, client, cc):
    with make_app(broker, cc) as app, pytest.raises(EncodeError, match="DataFrame"):
        app.send_task("echo", [frame(2)], queue="refused")
    with make_app(broker, client, read_only=True) as app, pytest.raises(EncodeError, match=r"DataFrame.*read_only"):
        app.send_task("echo", [frame(2)], queue="refused")
    with make_app(broker, client, max_size=50_000) as app:
        with pytest.raises(EncodeError, match="set"):
            app.send_task("echo", [frame(2), {1}], queue="refused")
        with pytest.raises(TooLargeError, match="max_size"):
            app.send_task("echo", [frame(20_000)], queue="refused")


def test_an_envelope_and_a_parcel_arrive_as_what_they_were(app, client):
    envelope = client.put("scan", routing={"kind": "pdf"})
    kinds, (first, second) = call(app, "kinds", [envelope, client.unwrap(envelope)])
    assert kinds == ["Envelope", "Parcel"]
    assert (type(first), type(second)) == (Envelope, Parcel)
    assert (first, second.value()) == (envelope, "scan")


def test_a_task_and_a_result_that_version_0_1_wrote_still_read(app, client):
    def stored(text, hold):
        payload = client.put(text, hold=hold).payload
        return (
            '{"coatcheck":"v1","control":{"pipeline":{"tenant":"default"}},"payload":{"kind":"ref","encoding":"text",'
            f'"content_type":"text/plain; charset=utf-8","digest":"{payload.digest}","size":{payload.size}}}}}'
        )

    workflow = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
    ticket = [stored(json.dumps([[LARGE], {}, workflow]), "celery/sample/tasks"), "application/json", "utf-8"]
    with Celery(broker=app.conf.broker_url, set_as_current=False) as plain:
        queued = plain.send_task("echo", [], {"__coatcheck__": ticket})
    assert app.AsyncResult(queued.id).get(PATIENCE) == LARGE

    meta = {"status": "SUCCESS", "result": LARGE, "traceback": None, "children": [], "task_id": "old"}
    app.backend.set(app.backend.get_key_for_task("old"), stored(json.dumps(meta), "celery/sample/results"))
    assert app.AsyncResult("old").get(PATIENCE) == LARGE


def test_the_page_sends_a_large_argument_and_a_data_frame(cc, service_env, monkeypatch):
    for name in ("COATCHECK_URL", "COATCHECK_KEY"):
        monkeypatch.setenv(name, service_env[name])
    plain, with_codec = blocks("docs/integrations/celery.md", "py")
    names = {"Celery": partial(Celery, broker="memory://", set_as_current=False), "frame": frame(20_000)}
    exec(plain, names)
    names["app"].send_task("report", [LARGE * 100])
    assert cc.usage().payloads == 1
    exec(with_codec, names)
    assert cc.usage().payloads == 2
