import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from coatcheck import Control, GoneError, Parcel
from coatcheck.steps import StepError, StepHost

BASE = Control.of(
    {
        "pipeline": {"id": "ingest"},
        "execution": {"id": "run-1", "attempt": 1},
        "item": {"id": "doc-7"},
        "replay": {"pipeline_version": "v1"},
    }
)


@pytest.fixture
def host(shared_service):
    """Its steps give a new result every time that they run."""
    with shared_service.client(tenants="*") as client:
        host = StepHost(client)
        host.step(lambda _: secrets.token_hex(), name="stamp")
        host.step(lambda _: secrets.token_hex(), name="other")
        host.step(lambda _: {"id": 1, "scan": os.urandom(300_000)}, name="large", consumers=["next"], ttl="1h")
        yield host


@pytest.fixture
def run(host, cc):
    def run(policy, step="stamp", value=0, control=None, client=cc, **options):
        control = BASE.merged({"replay": {"policy": policy}}).merged(control or {})
        return host.handle(client.wrap(value, control=control, **options), step)

    return run


def same(first, second):
    assert first.outcome.status == second.outcome.status == "completed"
    return first.envelope.payload == second.envelope.payload


def test_each_cache_policy_reads_and_writes_as_its_name_says(run):
    assert not same(run(None), run(None))
    assert run("require-cache").outcome.code == "cache-miss"
    first = run("prefer-cache")
    assert same(first, run("prefer-cache"))
    assert not same(first, run(None))
    assert same(first, run("require-cache"))
    recomputed = run("recompute")
    assert not same(first, recomputed)
    assert same(recomputed, run("require-cache"))
    assert not recomputed.replayed


@pytest.mark.parametrize(
    "change",
    [
        {"step": "other"},
        {"value": "[2]"},
        {"value": b"[1]"},
        {"value": [1]},
        {"routing": {"agent": "a-7"}},
        {"schema_hint": "Page/2"},
        {"control": {"pipeline": {"id": "other"}}},
        {"control": {"replay": {"pipeline_version": "v2"}}},
    ],
)
@pytest.mark.parametrize("offload", [[], [""]])
def test_whatever_could_change_a_result_is_a_miss(run, change, offload):
    run("prefer-cache", value="[1]", offload=offload)
    assert run("require-cache", value="[1]", offload=offload).replayed
    assert run("require-cache", **{"value": "[1]", "offload": offload, **change}).outcome.code == "cache-miss"


def test_tenants_share_no_hit(run, shared_service, tenant):
    run("prefer-cache")
    with shared_service.client(tenant=f"{tenant}-neighbour") as neighbour:
        assert run("require-cache", client=neighbour).outcome.code == "cache-miss"


def test_a_hit_has_this_runs_control_and_its_own_holds(run, cc, shared_service):
    first = run("prefer-cache", "large").envelope
    hit = run("prefer-cache", "large", control={"execution": {"id": "run-2", "attempt": 3}, "item": {"id": "doc-8"}})
    assert hit.replayed
    assert (hit.envelope.control.execution.id, hit.envelope.control.item.parent_ids) == ("run-2", ("doc-8",))
    scan = cc.get(first, "scan")
    cc.release(first, consumer="next")
    assert cc.invalidate_cache(pipeline_version="v1").invalidated == 1
    shared_service.advance(20 * 60)
    assert cc.unwrap(hit.envelope).value() == {"id": 1, "scan": scan}
    cc.release(hit.envelope, consumer="next")
    shared_service.advance(20 * 60)
    with pytest.raises(GoneError):
        cc.get(hit.envelope, "scan")


def test_a_record_outlives_its_messages_and_a_prefix_release(run, cc, shared_service):
    first = run("durable", "large").envelope
    scan = cc.get(first, "scan")
    cc.release_holds(prefix="ingest")
    shared_service.advance(2 * 3600)
    again = run("durable", "large").envelope
    assert again.to_json() == first.to_json()
    assert cc.get(again, "scan") == scan


def test_a_step_that_reads_control_is_cached_by_it(host, run):
    @host.step
    def label(value, control: Control):
        return control.item.id

    run("prefer-cache", "label")
    assert run("require-cache", "label", control={"execution": {"attempt": 2}}).replayed
    assert run("require-cache", "label", control={"item": {"id": "doc-8"}}).outcome.code == "cache-miss"


def test_an_erased_result_is_run_again_for_the_cache_and_never_for_a_durable_record(run, cc):
    for policy in ("prefer-cache", "durable"):
        cc.erase(run(policy, "large").envelope.payload.fields["/scan"].digest)
    again = run("prefer-cache", "large")
    assert (again.outcome.status, again.replayed) == ("completed", False)
    assert run("durable", "large").outcome.code == "gone"


def test_a_durable_result_belongs_to_one_execution_step_and_item(run):
    replay = {"replay": {"is_replay": True}}
    assert run("durable", control=replay).outcome.code == "no-record"
    first = run("durable")
    assert same(first, run("durable", value="changed", control=replay | {"execution": {"attempt": 2}}))
    assert not same(first, run("durable", "other"))
    for change in ({"execution": {"id": "run-2"}}, {"item": {"id": "doc-8"}}, {"item": {"output_index": 1}}):
        assert not same(first, run("durable", control=change))


@pytest.mark.parametrize("many", [False, True])
def test_writers_that_race_all_return_the_winners_result(host, run, many):
    together = threading.Barrier(4, timeout=60)

    @host.step(many=many)
    def racing(_):
        return [secrets.token_hex() for _ in range(together.wait() + 1)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run("durable", "racing"), range(4)))
    assert len({result.to_json() for result in results}) == 1
    assert sorted(result.replayed for result in results) == [False, True, True, True]


@pytest.mark.parametrize(
    ("policy", "cleared", "named"),
    [
        ("prefer-cache", {"pipeline": {"id": None}}, "pipeline.id"),
        ("recompute", {"replay": {"pipeline_version": None}}, "pipeline_version"),
        ("durable", {"execution": {"id": None}}, "execution.id"),
        ("durable", {"item": {"id": None}}, "idempotency_key"),
    ],
)
def test_a_policy_that_lacks_an_id_is_refused(run, cc, policy, cleared, named):
    result = run(policy, control=cleared)
    assert (result.outcome.code, result.outcome.retryable) == ("missing-id", False)
    assert named in cc.unwrap(result.envelope).field("detail")


@pytest.mark.parametrize("policy", ["prefer-cache", "durable"])
def test_a_step_that_fails_halfway_records_nothing_and_no_results_are_a_hit(host, run, policy):
    endings = [None, StepError("busy", retryable=True)]

    @host.step
    def pages(_):
        if ending := endings.pop():
            yield "first"
            raise ending

    assert run(policy, "pages").outcome.code == "busy"
    assert [(result.envelopes, result.replayed) for result in (run(policy, "pages"), run(policy, "pages"))] == [
        ([], False),
        ([], True),
    ]


def test_results_too_large_for_one_record_replay_unchanged(host, run, shared_service):
    @host.step(budget=8 << 20, offload="scan")
    def pages(_):
        for _ in range(6):
            yield {"text": secrets.token_hex(3 << 20), "scan": os.urandom(10)}

    first = run("durable", "pages")
    shared_service.advance(3 * 3600)
    again = run("durable", "pages")
    assert (len(again.envelopes), again.replayed) == (6, True)
    assert again.to_json() == first.to_json()


def test_the_loser_of_a_race_keeps_no_consumers_hold_on_what_only_it_made(host, run, cc):
    together, shared = threading.Barrier(2, timeout=60), os.urandom(300_000)

    @host.step(consumers=["next"], ttl="never")
    def racing(_):
        together.wait()
        return {"shared": shared, "own": os.urandom(300_000)}

    with ThreadPoolExecutor(2) as pool:
        winner, _ = (result.envelope for result in pool.map(lambda _: run("durable", "racing"), range(2)))
    lasting = {hold.digest for hold in cc.list_holds(prefix="ingest").items if hold.expires_at is None}
    assert lasting == {field.digest for field in winner.payload.fields.values()}


def test_a_step_that_returns_another_messages_parcel_replays_the_same(host, run, cc):
    host.step(lambda _: cc.unwrap(cc.wrap("found", routing={"shelf": "9"})), name="find")
    assert run("durable", "find").to_json() == run("durable", "find").to_json()


@pytest.mark.parametrize("place", [lambda result: [result], lambda result: {"page": result}], ids=["list", "field"])
def test_a_durable_step_does_not_record_a_failure_that_it_gathers(host, run, cc, place):
    inner = ["nowhere", "stamp"]
    host.step(lambda _: place(host.handle(cc.wrap(0), inner.pop(0)).envelope), name="gather")
    refused, second, third = (run("durable", "gather") for _ in range(3))
    assert (refused.outcome.code, second.replayed, third.replayed) == ("unsupported-value", False, True)


def test_a_durable_step_does_not_record_a_failed_input_that_it_passes_on(host, run):
    @host.step(any_outcome=True)
    def forward(parcel: Parcel):
        return parcel

    assert run("durable", "forward", control={"outcome": {"status": "failed"}}).outcome.code == "unsupported-value"
    assert not run("durable", "forward").replayed


def test_a_durable_step_that_asks_for_outcomes_records_them_as_such(host, run, cc):
    host.step(lambda _: [host.handle(cc.wrap(0), "nowhere").envelope], name="gather", outcomes=True)
    first, again = (cc.unwrap(run("durable", "gather").envelope).value() for _ in range(2))
    assert first == again
    assert first[0]["outcome"]["code"] == "unknown-step"
