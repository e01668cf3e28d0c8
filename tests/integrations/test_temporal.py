import asyncio

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    StorageDriverActivityInfo,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)

from coatcheck import AsyncClient, GoneError, InvalidRequestError, UnavailableError
from coatcheck.errors import TenantMismatchError
from coatcheck.integrations.temporal import Driver

LARGE = "é" * 300_000
YEAR = 365 * 86_400


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def async_cc(shared_service, tenant, run):
    yield (client := shared_service.client(AsyncClient, tenant=tenant))
    run(client.close())


@pytest.fixture
def driver(async_cc):
    return Driver(async_cc, retention="never")


def workflow(workflow_id, run_id=None):
    return StorageDriverWorkflowInfo(namespace="prod", id=workflow_id, run_id=run_id, type="Order")


def converter(driver):
    return DataConverter(external_storage=ExternalStorage(drivers=[driver]))


# A client and a worker reach external storage through these private calls of the converter's.
async def encode(driver, values, target=None):
    bound = converter(driver)._with_store_context(StorageDriverStoreContext(target, "prod"))
    return await bound._external_store_payload_sequence(await bound.encode(values))


async def decode(driver, payloads):
    return await converter(driver).decode(await converter(driver)._external_retrieve_payload_sequence(payloads))


def cause_of(call):
    with pytest.raises(Exception, match="External storage") as caught:
        call()
    return type(caught.value.__cause__)


def test_a_batch_with_50_mib_comes_back_in_order(run, driver, huge_text):
    values = [huge_text, "small", {"nested": [LARGE]}, LARGE.encode(), None, {"coatcheck": "v1"}]
    payloads = run(encode(driver, values, workflow("w")))
    assert max(payload.ByteSize() for payload in payloads) < 1000
    assert run(decode(driver, payloads)) == values


def test_a_retry_gives_the_same_claim(run, driver):
    assert run(encode(driver, [LARGE], workflow("w", "run-1"))) == run(encode(driver, [LARGE], workflow("w", "run-2")))


def test_small_payloads_make_no_call_and_an_outage_fails_large_ones(run, driver, dead_url, tenant):
    client = AsyncClient(dead_url, key="unused", tenant=tenant, retries=0)
    cut_off, stored = Driver(client, retention="1d"), run(encode(driver, [LARGE]))
    assert run(encode(cut_off, ["small"])) == run(DataConverter.default.encode(["small"]))
    assert cause_of(lambda: run(encode(cut_off, [LARGE, LARGE + "!"]))) is UnavailableError
    assert cause_of(lambda: run(decode(cut_off, stored))) is UnavailableError
    run(client.close())


def test_every_target_gets_a_hold_under_its_namespace(run, driver, cc):
    activity = StorageDriverActivityInfo(namespace="prod", id="a")
    for target in (workflow("orders/7", "run-1"), workflow("orders/7", "run-2"), workflow(None), activity, None):
        run(encode(driver, [LARGE], target))
    names = [hold.name for hold in cc.list_holds(prefix=driver.hold_prefix("prod")).items]
    assert names == ["temporal/prod/activity/a", "temporal/prod/other", "temporal/prod/workflow/orders%2F7"]


def test_a_history_reads_years_later_until_its_own_workflow_is_released(run, driver, shared_service):
    ended, *others = (run(encode(driver, [name + LARGE], workflow(name))) for name in ("w", "w/child", "w2"))
    shared_service.advance(2 * YEAR)
    assert run(decode(driver, ended)) == ["w" + LARGE]
    assert run(driver.release("prod", "w")).released == 1
    shared_service.advance(3600)
    assert cause_of(lambda: run(decode(driver, ended))) is GoneError
    assert [run(decode(driver, each)) for each in others] == [["w/child" + LARGE], ["w2" + LARGE]]


def test_a_missing_workflow_id_never_releases_the_whole_namespace(run, driver):
    with pytest.raises(InvalidRequestError, match="name the workflow"):
        run(driver.release("prod", None))


def test_a_finite_retention_outlasts_the_services_default(run, async_cc, shared_service):
    driver = Driver(async_cc, retention="90d")
    payloads = run(encode(driver, [LARGE], workflow("w")))
    shared_service.advance(89 * 86_400)
    assert run(decode(driver, payloads)) == [LARGE]


def test_the_context_picks_the_tenant_and_another_tenants_claim_is_refused(run, driver, async_cc):
    async def encode_for_another():
        with async_cc.context(tenant="another"):
            return await encode(driver, [LARGE])

    payloads = run(encode_for_another())
    assert cause_of(lambda: run(decode(driver, payloads))) is TenantMismatchError


def test_a_claim_of_version_0_1_0_reads(run, shared_service):
    claim = Payload.FromString(
        b"\n\x19\n\x08encoding\x12\rjson/protobuf\n;\n\x0bmessageType\x12,temporal.api.sdk.v1.ExternalStorageReference"
        b'\x12\xff\x02{"claimData":{"envelope":"{\\"coatcheck\\":\\"v1\\",\\"control\\":{\\"pipeline\\":{\\"tenant\\":'
        b'\\"default\\"}},\\"payload\\":{\\"kind\\":\\"ref\\",\\"encoding\\":\\"protobuf\\",\\"content_type\\":'
        b'\\"application/x-protobuf\\",\\"schema_hint\\":\\"temporal.api.common.v1.Payload\\",\\"digest\\":'
        b'\\"sha256:92af17e4c05355a5255c151ba2112dd11bdb0abfc4569f71ac2b28bbad6ec139\\",\\"size\\":300030}}"},'
        b'"driverName":"coatcheck"}\x1a\x04\x08\xfe\xa7\x12'
    )
    client = shared_service.client(AsyncClient, tenant="default")
    run(client.put(b'\n\x16\n\x08encoding\x12\njson/plain\x12\xe2\xa7\x12"%b"' % (b"tide " * 60_000)))
    assert run(decode(Driver(client, retention="90d"), [claim])) == ["tide " * 60_000]
    run(client.close())
