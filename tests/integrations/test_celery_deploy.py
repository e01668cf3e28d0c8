"""A rolling deploy and a rollback, with the processes of two phases side by side."""

from contextlib import ExitStack
from itertools import pairwise

import pandas
import pytest
from celery import chord

from coatcheck.codecs import pandas_codec
from coatcheck.errors import UnsupportedValueError
from tests.integrations.celery_sample import make_app
from tests.integrations.celery_workers import LARGE, PATIENCE, Worker, deliver, sample_worker

PHASES = ["off", "read", "write"]


@pytest.fixture(scope="module")
def apps(tmp_path_factory, broker, shared_service):
    """A caller in each phase. A worker in each phase reads the queue of that name."""
    with ExitStack() as stack:
        client = stack.enter_context(shared_service.client(tenant="default", codecs=[pandas_codec()]))
        for phase in PHASES:
            options = ["--pool=solo", f"-Q{phase}", f"-n{phase}"]
            stack.enter_context(
                sample_worker(tmp_path_factory.mktemp(phase), broker, shared_service, *options, phase=phase)
            )
        yield {
            phase: stack.enter_context(make_app(broker, None if phase == "off" else client, read_only=phase == "read"))
            for phase in PHASES
        }


@pytest.mark.parametrize("pair", list(pairwise(PHASES)), ids="-".join)
def test_callers_and_workers_of_neighbouring_phases_work_together(apps, pair):
    for caller in pair:
        tasks = apps[caller].tasks
        for first, second in (pair, reversed(pair)):
            chain = tasks["retried"].s(LARGE).set(queue=first) | tasks["join"].s(LARGE).set(queue=second)
            assert chain().get(PATIENCE) == LARGE * 2
            header = [tasks["echo"].s(LARGE).set(queue=queue) for queue in (first, second)]
            joined = chord(header, tasks["join"].s().set(queue=first), app=apps[caller])()
            assert joined.get(PATIENCE) == LARGE * 2


def test_a_read_only_app_writes_as_plain_celery_does_and_makes_no_call(apps, broker, cut_off, cc):
    sent = [LARGE, cc.put("scan").to_dict()]
    with make_app(broker, cut_off, read_only=True) as app:
        assert app.tasks["echo"].apply_async([sent], queue="off").get(PATIENCE) == sent
        assert app.backend.encode({"result": sent}) == apps["off"].backend.encode({"result": sent})


@pytest.mark.parametrize("name", ["keywords", "arguments"])
def test_a_worker_without_coatcheck_fails_an_enclosed_task_and_its_chain_whatever_its_parameters(apps, name):
    tasks = apps["write"].tasks
    result = (tasks[name].s(text=LARGE).set(queue="off") | tasks["echo"].s().set(queue="write"))()
    with pytest.raises(TypeError, match=r"argument after \* must be an iterable, not NoneType"):
        result.get(PATIENCE)


def test_a_worker_without_the_codec_fails_the_task_and_names_it(apps):
    result = apps["write"].tasks["echo"].apply_async([pandas.DataFrame({"tide": [0.5]})], queue="write")
    with pytest.raises(UnsupportedValueError, match="pandas_codec"):
        result.get(PATIENCE)


def test_after_a_rollback_to_read_only_what_was_queued_and_stored_still_reads(apps, broker):
    stored = apps["write"].tasks["echo"].apply_async([LARGE], queue="write")
    queued = apps["write"].tasks["echo"].apply_async([LARGE], queue="backlog")
    assert apps["read"].AsyncResult(stored.id).get(PATIENCE) == LARGE
    deliver(broker, "backlog", to="read")
    assert apps["off"].AsyncResult(queued.id).get(PATIENCE) == LARGE


def test_the_example_adopts_data_frames_in_a_rolling_deploy_and_rolls_back(
    broker, cc, service_env, run_example, tmp_path
):
    env = {"CELERY_BROKER_URL": f"{broker}/1", "CELERY_RESULT_BACKEND": f"{broker}/1"}

    def call(phase):
        assert run_example("celery_frames.py", env=env | {"PHASE": phase}) == "90000 tonnes in 60000 rows\n"

    with ExitStack() as stack:
        off, read, write = (
            Worker(tmp_path / phase, "celery_frames", service_env | env | {"PHASE": phase}, "--pool=solo", f"-n{phase}")
            for phase in PHASES
        )
        for worker in (off, read):
            stack.enter_context(worker)
        call("off")
        assert cc.usage().payloads == 0
        off.drain()
        stack.enter_context(write)
        call("write")
        read.drain()
        call("frames")
        assert cc.usage().payloads > 0

        read.start()
        call("read")
        write.drain()
        off.start()
        call("off")
