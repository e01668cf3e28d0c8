import asyncio
import functools
import os

import pytest

from coatcheck import AsyncClient, Client, Control, InvalidRequestError, Parcel
from coatcheck.errors import ConfigurationError
from coatcheck.steps import Folder, StepHost
from tests.sdk.steps.sample_host import Scan, new_host


def test_a_host_refuses_another_tenants_command_even_inline(cc, shared_service):
    with shared_service.client(tenant="other") as other:
        result = new_host(cc).handle(other.wrap(1), "echo")
    assert (result.outcome.code, result.outcome.retryable) == ("tenant-mismatch", False)


def test_an_outage_or_a_wrong_key_is_worth_a_retry(cc, shared_service, proxy, tenant):
    proxy.faults.append(("answer", 503, {}))
    with Client(proxy.url, key="wrong", tenant=tenant, retries=0) as client:
        results = [new_host(client).handle(cc.put(b"x"), "echo") for _ in range(2)]
    assert [(result.outcome.code, result.outcome.retryable) for result in results] == [
        ("unavailable", True),
        ("unauthenticated", True),
    ]


def test_a_step_passes_on_a_parcel_or_a_claim_without_moving_its_bytes(cc, shared_service, proxy, tenant):
    scan = Scan(title="deed", image=os.urandom(1 << 20))
    command = cc.wrap(scan, control={"item": {"id": "a", "output_index": 4}})
    with Client(proxy.url, key=shared_service.key, tenant=tenant) as client:
        host = StepHost(client)

        @host.step
        def whole(parcel: Parcel):
            return parcel

        @host.step
        def typed(scan: Scan):
            return scan

        results = [cc.unwrap(host.handle(command, step).envelope) for step in ("whole", "typed")]
    assert proxy.downloaded + proxy.uploaded < 5000
    assert [result.field("image") for result in results] == [scan.image.get()] * 2
    assert [result.control.item.output_index for result in results] == [None, None]


def test_a_decorated_async_step_runs_on_the_callers_loop(cc):
    async def which_loop(_):
        return id(asyncio.get_running_loop())

    host = StepHost(cc)
    host.step(functools.wraps(which_loop)(lambda value: which_loop(value)))

    async def main():
        assert cc.unwrap((await host.ahandle(cc.wrap(0))).envelope).value() == await which_loop(0)

    asyncio.run(main())


def test_a_result_that_cannot_be_wrapped_fails_for_good_by_its_path(cc):
    host = StepHost(cc)
    host.step(lambda _: {"tags": {1}}, name="bad")
    result = host.handle(cc.wrap(0))
    assert (result.outcome.code, result.outcome.retryable) == ("unsupported-value", False)
    assert "/tags" in cc.unwrap(result.envelope).field("detail")


def test_a_step_that_could_never_run_is_refused_when_it_is_registered(cc):
    host = new_host(cc)
    with pytest.raises(ValueError, match="already"):
        host.step(lambda value: 0, name="echo")
    with pytest.raises(TypeError, match="first parameter"):
        host.step(lambda: 0)
    with pytest.raises(TypeError, match="'more'"):
        host.step(lambda value, more: 0)
    with pytest.raises(TypeError, match="budgt"):
        host.step(lambda value: 0, budgt=1)
    with pytest.raises(TypeError, match="takes a Client"):
        StepHost(AsyncClient())


def test_a_result_fits_the_smaller_of_its_steps_budget_and_its_transports(cc):
    host = StepHost(cc)
    host.step(lambda _: "x" * 5000, name="long", budget=10_000)
    assert len(host.handle(cc.wrap(0), budget=1000).to_json()) <= 1000


def test_a_command_that_names_no_tenant_is_no_outage_for_a_host_of_many(shared_service):
    with shared_service.client() as admin:
        key = admin.create_key(tenants=["north", "south"], scopes=["read", "write"]).key
    with Client(shared_service.url, key=key, tenants="*") as client:
        host = StepHost(client)
        host.step(lambda _: os.urandom(300_000), name="large")
        result = host.handle(client.wrap(0))
    assert (result.outcome.code, result.outcome.retryable, result.outage) == ("tenant-required", False, False)


def test_a_result_runs_the_next_step_and_never_its_own_again(cc):
    first, second = StepHost(cc), StepHost(cc)
    first.step(lambda number: number + 1, name="add")
    second.step(lambda number: number * 10, name="scale")
    result = first.handle(cc.wrap(1)).envelope
    assert cc.unwrap(second.handle(result).envelope).value() == 20
    assert cc.unwrap(first.handle(result, "add").envelope).value() == 3
    assert first.handle(result).outcome.code == "unknown-step"
    first.step(lambda number: number * 10, name="scale")
    assert "name the next step" in cc.unwrap(first.handle(result).envelope).field("detail")
    assert cc.unwrap(first.handle(cc.derive(result, cc.unwrap(result), step_id="scale")).envelope).value() == 20


@pytest.mark.parametrize(
    ("own_tenant", "covered", "scopes", "outage"),
    [
        (False, False, ["read", "write"], False),
        (True, False, ["read", "write"], True),
        (True, True, ["write"], True),
        (True, True, ["read"], True),
    ],
    ids=["the command's tenant", "the host's tenant", "no read scope", "no write scope"],
)
def test_a_denial_is_an_outage_only_if_every_command_would_meet_it(
    cc, shared_service, tenant, own_tenant, covered, scopes, outage
):
    key = cc.create_key(tenants=[tenant if covered else "other"], scopes=scopes).key
    with Client(shared_service.url, key=key, tenant=tenant if own_tenant else None, tenants="*") as client:
        result = new_host(client).handle(cc.put(os.urandom(300_000)), "echo")
    assert (result.outcome.code, result.outcome.retryable, result.outage) == ("denied", outage, outage)


def test_a_proxys_refusal_is_an_outage_and_a_steps_own_admin_call_is_not(cc, shared_service, proxy, tenant):
    def erase_through(url):
        with Client(url, key=key, tenant=tenant) as client:
            host = StepHost(client)
            host.step(lambda _: client.erase(command), name="erase")
            return host.handle(command)

    key, command = cc.create_key(tenants=[tenant], scopes=["read", "write"]).key, cc.put(b"x")
    proxy.faults.append(("answer", 403, {}))
    results = [erase_through(proxy.url), erase_through(shared_service.url)]
    assert [(result.outcome.code, result.outage) for result in results] == [("denied", True), ("denied", False)]


@pytest.mark.parametrize("returned", [Scan(title="deed", image=b"x"), {"a", "b"}, bytearray(b"ab")], ids=type)
def test_many_results_are_not_taken_from_just_any_iterable(cc, returned):
    host = StepHost(cc)
    host.step(lambda _: returned, name="many", many=True)
    assert host.handle(cc.wrap(0)).outcome.code == "unsupported-value"


def test_only_a_step_that_asks_for_any_outcome_gets_a_failure(cc):
    def status(_, control: Control):
        return control.outcome.status

    host = new_host(cc)
    host.step(status)
    host.step(status, name="handler", any_outcome=True)
    failed = host.handle(cc.wrap("for good"), "fail").envelope
    assert host.handle(failed, "status").outcome.code == "invalid-input"
    assert cc.unwrap(host.handle(failed, "handler").envelope).value() == "failed"
    with pytest.raises(TypeError, match="take a Control or a Parcel"):
        host.step(lambda value: value, name="blind", any_outcome=True)


def test_a_host_that_would_take_no_command_is_refused(cc, tmp_path):
    with pytest.raises(ConfigurationError, match="name a transport"):
        new_host(cc).serve()
    with pytest.raises(InvalidRequestError, match="at least 1"):
        Folder(tmp_path, concurrency=0)
