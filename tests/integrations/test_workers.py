import asyncio
import json
import secrets
import subprocess
import sys
import time
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.consumer.fetcher import READ_COMMITTED
from aiokafka.errors import NotEnoughReplicasError
from botocore.exceptions import EndpointConnectionError
from confluent_kafka import Producer

from coatcheck import Client, Envelope, InvalidRequestError
from coatcheck.errors import ConfigurationError
from coatcheck.integrations import kafka_worker
from coatcheck.integrations.sqs import SqsClient
from coatcheck.integrations.sqs_worker import SqsWorker
from coatcheck.steps import StepHost
from tests.integrations.working import OnKafka, OnSqs, serving, wait_until
from tests.sdk.steps import test_transports as suite
from tests.sdk.steps.sample_host import new_host
from tests.support.pages import blocks
from tests.support.service_process import ServiceProcess

EXAMPLE = Path(__file__).parents[2] / "examples" / "sqs_worker.py"
LARGE = "long " * 100_000

# The suite that every transport passes, but for its test of a signalled process.
call = suite.call
globals().update({name: test for name, test in vars(suite).items() if name[:5] == "test_" and "sigterm" not in name})


@pytest.fixture(scope="module", params=["sqs", "kafka"])
def new_broker(request, moto, kafka):
    return lambda: closing(OnSqs(moto) if request.param == "sqs" else OnKafka(kafka))


@pytest.fixture(scope="module")
def served(new_broker, shared_service):
    with (
        shared_service.client(tenants="*") as client,
        new_broker() as broker,
        serving(new_host(client), broker.worker()),
    ):
        yield broker


@pytest.fixture
def send(served):
    return served.send


@pytest.fixture
def queues(moto):
    sqs = moto.client("sqs")
    return {
        role: sqs.create_queue(QueueName=secrets.token_hex(6), Attributes={"MaximumMessageSize": "4096"})["QueueUrl"]
        for role in ("commands", "results", "failed")
    }


def days_left(cc, envelope):
    details = cc.details(envelope.payload.digest)
    return (details.expires_at - details.created_at) / timedelta(days=1)


def test_a_command_that_fails_for_good_is_kept_with_its_payload(served, cc):
    served.drain("failed")
    command = cc.wrap(LARGE, ttl="1h")
    assert served.send(command.to_json(), "nowhere")[0].control.outcome.code == "unknown-step"
    assert served.drain("failed") == [("key", command.to_json())]
    assert days_left(cc, command) >= 30


def test_an_outage_acknowledges_nothing_and_a_stop_lets_the_command_in_hand_finish(new_broker, tmp_path, caplog):
    with (
        ServiceProcess(tmp_path / "service", default_ttl="1h") as service,
        service.client(retries=0) as cc,
        new_broker() as broker,
    ):
        broker.submit(cc.wrap(LARGE, control={"item": {"id": "page-3", "fan_in_key": "doc-7"}}).to_json(), "echo")
        service.stop()
        with serving(new_host(cc), broker.worker(shape="fan-in")) as stop:
            wait_until(lambda: caplog.text.count("failed with unavailable") > 2)
            assert (broker.unacknowledged(), broker.drain("results")) == (1, [])
            service.start()
            wait_until(lambda: not broker.unacknowledged())
            ((key, result),) = broker.drain("results")
            assert (key, cc.unwrap(result).value()) == ("doc-7", LARGE)
            assert days_left(cc, cc.unwrap(result).envelope) >= 30

            broker.submit(cc.wrap(str(tmp_path)).to_json(), "gate")
            wait_until((tmp_path / "entered").exists)
            stop()
            (tmp_path / "open").touch()
        assert [cc.unwrap(result).value() for result in broker.results()] == ["through"]


def test_on_sqs_a_nested_command_is_answered_within_the_queues_limit_and_released(moto, queues, cc):
    sqs = moto.client("sqs")
    command = cc.wrap("é" * 5000, budget=1000, control={"item": {"id": "m"}}, consumers=["worker"])
    notification = {"Type": "Notification", "Message": command.to_json().decode()}
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=json.dumps(notification))
    with serving(new_host(cc), SqsWorker(sqs, **queues, step="echo", release_as="worker", wait=0)):
        wait_until(lambda: cc.list_holds().items[0].released_at)
    (result,) = sqs.receive_message(QueueUrl=queues["results"])["Messages"]
    assert len(result["Body"].encode()) <= 4096
    assert cc.unwrap(result["Body"]).value() == "é" * 5000


def test_on_sqs_a_slow_command_stays_hidden_and_a_refused_result_leaves_it_queued(moto, queues, cc, tmp_path, caplog):
    sqs, renewals = moto.client("sqs"), []
    sqs.meta.events.register("after-call.*.ChangeMessageVisibility", lambda **_: renewals.append(1))
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=cc.wrap(str(tmp_path)).to_json().decode())
    with serving(new_host(cc), SqsWorker(sqs, **queues, step="gate", visibility=1, wait=0)):
        wait_until(lambda: renewals)
        sqs.delete_queue(QueueUrl=queues["results"])
        (tmp_path / "open").touch()
        wait_until(lambda: "cannot finish command" in caplog.text)
    assert len(sqs.receive_message(QueueUrl=queues["commands"], WaitTimeSeconds=20)["Messages"]) == 1


def test_on_kafka_a_refused_result_is_not_committed_and_a_tombstone_is(kafka, cc, caplog, monkeypatch):
    async def refuse(*_, **__):
        raise NotEnoughReplicasError

    monkeypatch.setattr(kafka_worker.AIOKafkaProducer, "send", refuse)  # the mock cluster has no replicas to lose
    with closing(OnKafka(kafka)) as broker:
        for command in (None, cc.wrap(0).to_json(), cc.wrap(1).to_json()):
            broker.submit(command, "echo")
        with serving(new_host(cc), broker.worker()):
            wait_until(lambda: "cannot finish the command" in caplog.text)
        assert (broker.unacknowledged(), broker.drain("results")) == (2, [])


def test_on_kafka_a_result_or_failed_command_too_large_for_its_topic_holds_up_no_other(kafka, cc):
    host, text = new_host(cc), "x" * 1_200_000
    host.step(lambda _: text, name="oversized", budget=3_000_000)
    small, large = cc.wrap(0).to_json(), cc.wrap(text, budget=3_000_000).to_json()
    with closing(OnKafka(kafka)) as broker:
        for command, step in [(small, "oversized"), (large, "nowhere"), (small, "echo")]:
            broker.submit(command, step)
        with serving(host, broker.worker()):
            results = broker.results()
        assert [each.control.outcome.code for each in results] == ["too-large", "unknown-step", None]
        assert results[0].control.execution.step_id == "oversized"
        (_, copied), (_, stored) = broker.drain("failed")
    assert (copied, cc.get(stored) == large) == (small, True)
    assert days_left(cc, Envelope.parse(stored)) >= 60


def test_on_kafka_a_command_in_hand_survives_a_rebalance(kafka, cc, tmp_path, monkeypatch):
    # The mock cluster refuses a follower that syncs after its leader, so the only member asks for the rebalance.
    class Member(AIOKafkaConsumer):
        async def start(self):
            await super().start()
            rejoin.append(partial(asyncio.get_running_loop().call_soon_threadsafe, self._coordinator.request_rejoin))

    rejoin = []
    monkeypatch.setattr(kafka_worker, "AIOKafkaConsumer", Member)
    with closing(OnKafka(kafka)) as broker, serving(new_host(cc), broker.worker()):
        broker.submit(cc.wrap(str(tmp_path)).to_json(), "gate")
        broker.submit(cc.wrap("next").to_json(), "echo")
        wait_until((entered := tmp_path / "entered").exists)
        entered.unlink()
        rejoin[0]()
        wait_until(entered.exists)
        (tmp_path / "open").touch()
        assert [cc.unwrap(each).value() for each in broker.results()] == ["through", "next"]


def test_a_worker_refuses_a_wrapped_client_and_a_loop(moto, queues, cc):
    with pytest.raises(TypeError, match="plain boto3 client"):
        SqsWorker(SqsClient(moto.client("sqs"), cc), **queues)
    with pytest.raises(InvalidRequestError, match="its own output"):
        SqsWorker(moto.client("sqs"), **queues | {"results": queues["commands"]})


def test_the_example_serves_until_sigterm(moto, queues, cc, service_env):
    sqs = moto.client("sqs")
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=cc.wrap(LARGE).to_json().decode())
    with subprocess.Popen([sys.executable, EXAMPLE, *queues.values()], env=service_env | moto.env) as worker:
        try:
            while not (results := sqs.receive_message(QueueUrl=queues["results"], WaitTimeSeconds=1).get("Messages")):
                assert worker.poll() is None
        finally:
            worker.terminate()
    assert (cc.unwrap(results[0]["Body"]).value(), worker.returncode) == (100_000, 0)


def test_a_steps_own_ttl_does_not_end_a_result_before_its_broker_does(new_broker, cc):
    host = new_host(cc)
    host.step(lambda _: LARGE, name="brief", ttl="1h")
    with new_broker() as broker, serving(host, broker.worker()):
        (result,) = broker.send(cc.wrap(0).to_json(), "brief")
    assert days_left(cc, result) >= 30


def received(sqs, queue):
    options = {"QueueUrl": queue, "MessageSystemAttributeNames": ["All"]}
    messages = []
    wait_until(lambda: messages.extend(sqs.receive_message(**options).get("Messages", ())) or messages)
    return messages[0]


def test_a_chain_with_no_next_step_or_a_mistyped_one_is_refused_at_start_up(new_broker, cc):
    with new_broker() as broker:
        second = broker.worker(commands=broker.names["results"], results="last")
        with pytest.raises(ConfigurationError, match="pass step=, one of echo"):
            new_host(cc).serve(broker.worker(step="echo"), second)
        with pytest.raises(ConfigurationError, match="no step 'ehco'"):
            new_host(cc).serve(broker.worker(step="ehco"))


def test_on_sqs_chained_hosts_each_run_their_own_step(moto, queues, cc):
    sqs, first, second = moto.client("sqs"), StepHost(cc), StepHost(cc)
    first.step(lambda number: number + 1, name="add")
    second.step(lambda number: number * 10, name="scale")
    between = sqs.create_queue(QueueName=secrets.token_hex(6))["QueueUrl"]
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=cc.wrap(1).to_json().decode())
    with (
        serving(first, SqsWorker(sqs, **queues | {"results": between}, wait=0)),
        serving(second, SqsWorker(sqs, **queues | {"commands": between}, wait=0)),
    ):
        assert cc.unwrap(received(sqs, queues["results"])["Body"]).value() == 20


def test_on_a_fair_queue_a_result_and_a_failed_command_keep_their_group(moto, queues, cc):
    sqs = moto.client("sqs")
    command = cc.wrap("for good", control={"item": {"id": "page-3"}}).to_json().decode()
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=command, MessageGroupId="acme")
    with serving(new_host(cc), SqsWorker(sqs, **queues, step="fail", shape="one-to-one", wait=0)):
        groups = [received(sqs, queues[role])["Attributes"]["MessageGroupId"] for role in ("results", "failed")]
    assert groups == ["acme", "acme"]


def test_a_command_that_the_key_may_not_read_is_denied_and_holds_up_no_other(new_broker, shared_service, cc, tenant):
    key = cc.create_key(tenants=[tenant, "north"], scopes=["read", "write"]).key
    with shared_service.client(tenant="south") as south:
        foreign = south.wrap(LARGE)
    good = cc.wrap(LARGE)
    with Client(shared_service.url, key=key, tenants="*") as client, new_broker() as broker:
        for command in (foreign, good):
            broker.submit(command.to_json(), "echo")
        with serving(new_host(client), broker.worker()):
            assert [each.control.outcome.code for each in broker.results()] == ["denied", None]
        assert [body for _, body in broker.drain("failed")] == [foreign.to_json()]


@pytest.mark.parametrize("code", ["unauthenticated", "denied"])
def test_a_revoked_key_or_one_that_cannot_read_sets_nothing_aside(moto, shared_service, cc, tenant, caplog, code):
    key = cc.create_key(tenants=[tenant], scopes=["write"])
    if code == "unauthenticated":
        cc.revoke_key(key.id)
    with Client(shared_service.url, key=key.key, tenant=tenant) as client, closing(OnSqs(moto)) as broker:
        broker.submit(cc.wrap(LARGE).to_json(), "echo")
        with serving(new_host(client), broker.worker()):
            wait_until(lambda: caplog.text.count(f"failed with {code}") > 2)
        assert (broker.unacknowledged(), broker.drain("failed"), broker.drain("results")) == (1, [], [])


def test_on_kafka_a_denied_command_too_large_to_copy_holds_up_no_other(kafka, shared_service, cc, tenant, caplog):
    key = cc.create_key(tenants=[tenant, "north"], scopes=["read", "write"]).key
    with Client(shared_service.url, key=key, tenants="*") as client, closing(OnKafka(kafka)) as broker:
        for named in ("south", tenant):
            control = {"pipeline": {"tenant": named}}
            broker.submit(client.wrap("x" * 1_200_000, budget=3_000_000, control=control).to_json(), "nowhere")
        with serving(new_host(client), broker.worker()):
            assert len(broker.results()) == 2
        ((_, stored),) = broker.drain("failed")
    assert Envelope.parse(stored).tenant == tenant
    assert "[0]@0 is too large to copy" in caplog.text


def test_on_kafka_compressed_commands_run_and_only_committed_ones_are_asked_for(kafka, cc, monkeypatch):
    # The mock cluster does not list aborted transactions, so this checks what the worker asks a broker for.
    class Member(AIOKafkaConsumer):
        async def start(self):
            await super().start()
            levels.append(self._fetcher._isolation_level)

    levels, codecs = [], ["gzip", "lz4", "snappy", "zstd"]
    monkeypatch.setattr(kafka_worker, "AIOKafkaConsumer", Member)
    with closing(OnKafka(kafka)) as broker:
        for codec in codecs:
            with Producer({"bootstrap.servers": kafka.address, "compression.type": codec}) as producer:
                broker.submit(cc.wrap(codec * 1000).to_json(), "echo", producer)
        with serving(new_host(cc), broker.worker()):
            assert [cc.unwrap(each).value() for each in broker.results()] == [codec * 1000 for codec in codecs]
    assert levels == [READ_COMMITTED]


def test_on_sqs_holds_are_named_by_queue_for_45_days_unless_the_step_has_consumers(moto, cc):
    host = new_host(cc)
    host.step(lambda _: "plain" + LARGE, name="plain")
    host.step(lambda _: "shared" + LARGE, name="shared", consumers=["index"])
    command = cc.wrap(LARGE, ttl="1h", control={"item": {"id": "page-3"}})
    with closing(OnSqs(moto)) as broker, serving(host, broker.worker()):
        (plain,), (shared,), _ = (broker.send(command.to_json(), step) for step in ("plain", "shared", "nowhere"))
    results, failed = (f"sqs/{broker.names[role].rpartition('/')[2]}" for role in ("results", "failed"))
    for envelope, name in [(plain, results), (shared, f"{shared.payload.hold}/index"), (command, failed)]:
        assert [hold.name for hold in cc.details(envelope).holds] == [name]
        assert round(days_left(cc, envelope)) == 45


def test_on_sqs_a_forwarded_command_is_renewed_on_receipt_and_released(moto, queues, cc, shared_service, tmp_path):
    sqs = moto.client("sqs")
    command = cc.wrap(str(tmp_path), offload="", ttl="1h", control={"execution": {"step_id": "gate"}})
    with cc.context(consumers=["worker"]):
        SqsClient(sqs, cc, ttl="1d").send_message(QueueUrl=queues["commands"], MessageBody=command)
    with serving(new_host(cc), SqsWorker(sqs, **queues, release_as="worker", wait=0)):
        wait_until((tmp_path / "entered").exists)
        days = days_left(cc, command)
        (tmp_path / "open").touch()
    assert round(days) == 45
    assert cc.unwrap(received(sqs, queues["results"])["Body"]).value() == "through"
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True]


@pytest.mark.parametrize("trouble", [None, "failed renewal", "late renewal", "late delete"])
def test_on_sqs_a_delete_whose_receipt_may_be_stale_releases_nothing(moto, queues, cc, tmp_path, trouble):
    sqs, renewals, deletes = moto.client("sqs"), [], []

    def renew(**_):
        time.sleep(2 * (trouble == "late renewal" and not renewals))
        renewals.append(1)
        if trouble == "failed renewal" and len(renewals) == 1:
            raise EndpointConnectionError(endpoint_url=moto.url)

    def delete(**_):
        time.sleep(2 * (trouble == "late delete"))
        deletes.append(1)

    sqs.meta.events.register("before-call.*.ChangeMessageVisibility", renew)
    sqs.meta.events.register("before-call.*.DeleteMessage", delete)
    command = cc.wrap(str(tmp_path), offload="", control={"item": {"id": "m"}}, consumers=["worker"])
    sqs.send_message(QueueUrl=queues["commands"], MessageBody=command.to_json().decode())
    options = {"step": "gate", "release_as": "worker", "visibility": 2, "wait": 0, "concurrency": 1}
    with serving(new_host(cc), SqsWorker(sqs, **queues, **options)) as stop:
        wait_until(lambda: len(renewals) > (3 if trouble is None else 1))
        stop()
        (tmp_path / "open").touch()
    assert deletes == [1]
    assert [hold.released_at is None for hold in cc.list_holds().items] == [trouble is not None]


# As version 0.1.0 sent a command, and as its worker answered.
OLD_PAYLOAD = (
    b'"payload":{"kind":"text","encoding":"text","content_type":"text/plain; charset=utf-8",'
    b'"digest":"sha256:8a28929ac7f9a17e97a421ac2cd63ac73568ebe87bc0cee641a193d91c761577","size":4,"data":"tide"}}'
)
OLD_COMMAND = b'{"coatcheck":"v1","control":{"execution":{"step_id":"echo"},"item":{"id":"doc-7"}},' + OLD_PAYLOAD
OLD_RESULT = (
    b'{"coatcheck":"v1","control":{"execution":{"step_id":"echo"},"item":{"id":"b14f60532723a18fa48044697f0fd25f",'
    b'"parent_ids":["doc-7"],"lineage_key":"doc-7"},"outcome":{"status":"completed"}},' + OLD_PAYLOAD
)


def test_an_old_senders_command_gets_the_result_that_an_old_worker_gives(served):
    assert [each.to_json() for each in served.send(OLD_COMMAND)] == [OLD_RESULT]


def test_a_rolling_deploy_and_a_rollback_of_a_step_lose_no_command(moto, cc):
    old, new = new_host(cc), new_host(cc)
    new.step(lambda text: text.upper(), name="shout")
    with closing(OnSqs(moto)) as broker:

        def run(step):
            (result,) = broker.send(cc.wrap("tide").to_json(), step)
            return result.control.outcome.code or cc.unwrap(result).value()

        with serving(old, broker.worker()), serving(new, broker.worker()):
            assert [run("echo") for _ in range(4)] == ["tide"] * 4
        with serving(new, broker.worker()):
            assert run("shout") == "TIDE"
        with serving(old, broker.worker()):  # rolled back before its senders
            assert run("shout") == "unknown-step"
            assert broker.send(b"a plain body", "echo")[0].control.outcome.code == "not-an-envelope"
        (_, command), (_, plain) = broker.drain("failed")
        with serving(new, broker.worker()):
            assert cc.unwrap(broker.send(command, "shout")[0]).value() == "TIDE"
    assert plain == b"a plain body"


def test_every_example_on_the_page_runs(moto, kafka, queues, cc):
    serve, send = blocks("docs/integrations/workers.md", "py")
    host, workers = StepHost(cc), []
    host.step(lambda scan: len(scan), name="ocr")
    urls = dict(zip(("scans_url", "pages_url", "failed_url"), queues.values(), strict=True))
    names = {"boto3": moto, "cc": cc, "scan": LARGE, "kafka_address": kafka.address, **urls}
    exec(serve, names | {"host": SimpleNamespace(serve=lambda *given: workers.extend(given))})
    with Producer({"bootstrap.servers": kafka.address}) as producer:
        exec(send, names | {"producer": producer})
    workers[0]._wait = 0  # a stop would wait for the long poll
    with closing(OnKafka(kafka, results="pages")) as broker, serving(host, *workers):
        results = []
        wait_until(lambda: results.extend(broker.drain("results")) or results)
        bodies = [results[0][1], received(moto.client("sqs"), queues["results"])["Body"]]
    assert [cc.unwrap(body).value() for body in bodies] == [len(LARGE)] * 2


def test_on_kafka_a_result_that_cannot_be_held_fails_its_command_and_holds_up_no_other(kafka, cc):
    host = new_host(cc)

    @host.step(hold="own")
    def vanishing(_):
        yield LARGE
        cc.erase(cc.list_holds(name="own").items[0].digest)

    with closing(OnKafka(kafka)) as broker:
        for step in ("vanishing", "echo"):
            broker.submit(cc.wrap(0).to_json(), step)
        with serving(host, broker.worker()):
            assert [each.control.outcome.code for each in broker.results()] == ["gone", None]
