"""One suite, over every transport."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from coatcheck.integrations.messages import Packer
from tests.sdk.steps.hosting import HostProcess
from tests.sdk.steps.sample_host import Scan, new_host
from tests.support.inspecting import wait_until

IDS = {"pipeline": {"id": "ingest"}, "execution": {"id": "run-1"}, "item": {"id": "doc-7"}}


@pytest.fixture(params=["handle", "ahandle", "over_files", "over_rest", "over_grpc"])
def send(request, shared_service):
    if request.param.startswith("over_"):
        yield getattr(request.getfixturevalue("hosted"), request.param)
        return
    with shared_service.client(tenants="*") as client:
        host = new_host(client)
        if request.param == "handle":
            yield lambda command, step="": host.handle(command, step).envelopes
        else:
            yield lambda command, step="": asyncio.run(host.ahandle(command, step)).envelopes


@pytest.fixture
def call(send, cc):
    return lambda step, value, **options: list(map(cc.unwrap, send(cc.wrap(value, **options).to_json(), step)))


def outcome_of(results):
    (result,) = results
    outcome = result.control.outcome
    return outcome.status, outcome.code, outcome.retryable


@pytest.mark.parametrize(
    "value", [None, "é", b"\0", [1, 2**60], {"a": {"b": b"x" * 600_000}}, "long " * 100_000], ids=type
)
def test_a_loose_step_gets_and_gives_any_value_within_the_budget(call, value):
    (result,) = call("echo", value)
    assert result.value() == value
    assert result.control.outcome.status == "completed"
    assert len(result.envelope.to_json()) <= 262_144


@pytest.mark.parametrize("step", ["measure", "measure_async"])
def test_a_typed_step_gets_its_model(call, step):
    (result,) = call(step, Scan(title="deed", image=os.urandom(5 << 20)))
    assert result.value() == {"title": "deed", "size": 5 << 20}


@pytest.mark.parametrize("step", ["split", "split_async", "split_listed"])
def test_many_results_come_in_order_with_the_same_lineage_on_a_retry(call, step):
    results = call(step, "a b a", control=IDS, routing={"agent": "a-7"})
    assert [result.value() for result in results] == ["a", "b", "a"]
    assert [result.control.item.output_index for result in results] == [0, 1, 2]
    assert len({result.control.item.id for result in results}) == 3
    assert {(*result.control.item.parent_ids, result.routing["agent"]) for result in results} == {("doc-7", "a-7")}
    assert call(step, "a b a", control=IDS, routing={"agent": "a-7"}) == results
    assert call(step, "") == []


def test_a_command_may_name_its_own_step(call, tenant):
    (result,) = call("", 0, control={"execution": {"id": "run-1", "step_id": "whereabouts"}}, routing={"agent": "a-7"})
    assert result.value() == [tenant, {"agent": "a-7"}, "run-1"]


def test_a_result_does_not_run_its_own_step_again(send, call):
    (result,) = call("echo", 0)
    assert outcome_of(send(result.envelope.to_json())) == ("failed", "unknown-step", False)


@pytest.mark.parametrize("limit", [1000, 100_000], ids=["by reference", "inline"])
def test_a_forwarded_command_runs_with_its_own_control(send, cc, tenant, limit):
    control = {"execution": {"id": "run-1", "step_id": "whereabouts"}}
    command = cc.wrap("x" * 2000, control=control, routing={"agent": "a-7"})
    (result,) = send(Packer(cc, "commands", limit=limit).pack(command))
    assert cc.unwrap(result).value() == [tenant, {"agent": "a-7"}, "run-1"]


@pytest.mark.parametrize(
    ("step", "value", "control", "outcome", "detail"),
    [
        ("fail", "for good", {}, ("failed", "unreadable-scan", False), "page 3 is blank"),
        ("fail", "for now", {}, ("failed", "busy", True), "busy"),
        ("fail", "by surprise", {}, ("failed", "step-error", True), "RuntimeError"),
        ("measure", {"title": 3}, {}, ("failed", "invalid-input", False), "input.title"),
        ("nowhere", 0, {}, ("failed", "unknown-step", False), "nowhere"),
        (
            "echo",
            0,
            {"execution": {"deadline": "2020-01-01T00:00:00Z"}},
            ("failed", "deadline-exceeded", False),
            "2020",
        ),
        ("echo", 0, {"outcome": {"status": "failed"}}, ("failed", "invalid-input", False), "failed result"),
    ],
)
def test_a_failure_names_its_cause_and_says_whether_to_retry(call, step, value, control, outcome, detail):
    results = call(step, value, control=IDS | control)
    assert outcome_of(results) == outcome
    assert detail in results[0].field("detail")
    assert results[0].control.item.parent_ids == ("doc-7",)
    assert b"hunter2" not in results[0].envelope.to_json()


def test_a_waiting_step_gives_its_ticket(call):
    results = call("fail", "waiting")
    assert outcome_of(results) == ("waiting", None, None)
    assert results[0].value() == {"ticket": 7}


def test_an_input_that_is_gone_fails_for_good(send, cc):
    cc.erase(envelope := cc.put(b"once"))
    assert outcome_of(send(envelope.to_json(), "echo")) == ("failed", "gone", False)


def test_what_is_not_an_envelope_fails_for_good(send):
    assert outcome_of(send(b'{"hello": 1}', "echo")) == ("failed", "not-an-envelope", False)


def test_a_cached_result_stands_in_for_a_run(call):
    control = IDS | {"replay": {"policy": "prefer-cache", "pipeline_version": "v1"}}
    first, again, other = (call("stamp", value, control=control)[0].value() for value in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("transport", ["over_files", "over_rest", "over_grpc"])
def test_sigterm_lets_a_command_in_hand_finish(shared_service, cc, tmp_path, transport):
    with HostProcess(tmp_path / "host", shared_service) as host, ThreadPoolExecutor() as pool:
        results = pool.submit(getattr(host, transport), cc.wrap(str(tmp_path)).to_json(), "gate")
        wait_until((tmp_path / "entered").exists)
        host.process.terminate()
        wait_until(lambda: not host._is_ready())
        (tmp_path / "open").touch()
        assert cc.unwrap(results.result()[0]).value() == "through"
        assert host.process.wait() == 0
