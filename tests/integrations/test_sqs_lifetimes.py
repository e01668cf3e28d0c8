"""A payload lives as long as its message needs it, and arrives as it was sent."""

import hashlib
import json
import os
import time
from contextlib import nullcontext

import boto3
import pytest
from botocore.exceptions import ClientError

from coatcheck import GoneError
from coatcheck.errors import TenantMismatchError, UnsupportedValueError
from coatcheck.integrations.aws_lambda import each_record
from coatcheck.integrations.sns import SnsClient
from coatcheck.integrations.sqs import SqsClient
from tests.integrations.queues import LARGE, bodies, entries, new_queue, new_topic, receive
from tests.support.inspecting import DAY, GRACE, fate

PDF = b"%PDF-1.7\n\xff" + os.urandom(300_000)


@pytest.fixture
def mine(raw, cc):
    return SqsClient(raw, cc, release_as="me")


@pytest.fixture
def send(sqs, cc, queue):
    def send(body):
        with cc.context(consumers=["me"]):
            sqs.send_message(QueueUrl=queue, MessageBody=body)

    return send


def take_one(client, queue, **options):
    (message,) = client.receive_message(QueueUrl=queue, **options)["Messages"]
    return message


def delete(client, queue, message):
    client.delete_message(QueueUrl=queue, ReceiptHandle=message["ReceiptHandle"])


@pytest.mark.parametrize("body", [b"", b"ascii", b"\0\xff", PDF, bytearray(b"buffer")], ids=len)
def test_bytes_arrive_as_bytes(moto, sqs, raw, cc, queue, body):
    nested = new_queue(raw)
    topic = new_topic(moto, {queue: True, nested: False})
    sqs.send_message(QueueUrl=queue, MessageBody=body)
    sqs.send_message_batch(QueueUrl=queue, Entries=entries([body]))
    SnsClient(moto.client("sns"), cc).publish(TopicArn=topic, Message=body)
    assert bodies(receive(sqs, queue)) == [bytes(body)] * 3
    message = take_one(sqs, nested)
    assert (message["Body"], message["Notification"]["TopicArn"]) == (bytes(body), topic)


def test_a_body_of_another_type_is_refused_without_being_quoted(sqs, queue):
    with pytest.raises(TypeError, match="not dict") as refusal:
        sqs.send_message(QueueUrl=queue, MessageBody={"secret": 1})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("form", ["text", "bytes", "too large to stay inline"])
def test_a_forwarded_envelopes_payloads_are_held_and_released_with_the_message(
    send, mine, raw, cc, queue, shared_service, form
):
    value = {"pdf": PDF, "note": "n" * (5000 if "large" in form else 5)}
    envelope = cc.wrap(value, ttl="1h")
    sent = envelope.to_json() if form == "bytes" else json.dumps(envelope.to_dict(), indent=1)
    send(sent)
    shared_service.advance(40 * DAY)

    on_the_wire = take_one(raw, queue, VisibilityTimeout=0)["Body"]
    assert (cc.unwrap(on_the_wire).value(), cc.get(on_the_wire, "/pdf")) == (value, PDF)
    assert cc.unwrap(cc.wrap({"inside": cc.unwrap(on_the_wire)}, ttl="1m")).value() == {"inside": value}
    message = take_one(mine, queue)
    assert message["Body"] == sent
    delete(mine, queue, message)
    shared_service.advance(GRACE + 1)
    assert cc.list_payloads().items == []


def test_a_forwarded_file_goes_when_its_message_is_deleted(send, mine, cc, queue, shared_service):
    send(envelope := cc.put(PDF, ttl="1h"))
    shared_service.advance(DAY)
    message = take_one(mine, queue)
    assert cc.get(message["Body"]) == PDF
    delete(mine, queue, message)
    shared_service.advance(GRACE + 1)
    assert fate(cc, envelope) == "released"


def test_an_envelope_that_cannot_be_held_is_not_sent(send, cc, raw, queue, shared_service, tenant):
    cc.erase(erased := cc.put(PDF))
    with pytest.raises(GoneError):
        send(erased)
    with pytest.raises(TenantMismatchError):
        send(shared_service.client(tenant=f"{tenant}-other").put(PDF))
    assert bodies(receive(raw, queue)) == []


def test_each_send_of_one_body_has_its_own_hold(sqs, mine, cc, queue, shared_service):
    with cc.context(control={"item": {"id": "m"}}, consumers=["me"]):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
        sqs.send_message_batch(QueueUrl=queue, Entries=entries([LARGE, LARGE]))
    assert len(cc.list_holds(prefix=f"sqs/{queue.rpartition('/')[2]}").items) == 3
    for _ in range(3):
        delete(mine, queue, message := take_one(mine, queue))
        shared_service.advance(GRACE + 1)
    assert fate(cc, message["Envelope"]) == "released"


def test_a_fifo_queue_without_content_based_deduplication_still_asks_for_an_id(sqs, raw):
    fifo = new_queue(raw, ".fifo", FifoQueue="true", ContentBasedDeduplication="false")
    with pytest.raises(ClientError, match="Deduplication"):
        sqs.send_message(QueueUrl=fifo, MessageBody=LARGE, MessageGroupId="a")


@pytest.mark.parametrize("how", ["it timed out", "it was given back", "it came again"])
def test_a_delete_with_a_stale_receipt_releases_nothing(send, mine, raw, cc, queue, shared_service, how):
    send(LARGE)
    stale = take_one(mine, queue, VisibilityTimeout=0 if how == "it timed out" else 600)
    giver = mine if how == "it was given back" else raw
    giver.change_message_visibility(QueueUrl=queue, ReceiptHandle=stale["ReceiptHandle"], VisibilityTimeout=0)
    take_one(mine if how == "it came again" else raw, queue)
    delete(mine, queue, stale)
    shared_service.advance(DAY)
    assert fate(cc, stale["Envelope"]) == "held"


def test_a_message_that_is_kept_hidden_is_released(send, mine, cc, queue):
    send(LARGE)
    message = take_one(mine, queue, VisibilityTimeout=2)
    mine.change_message_visibility_batch(
        QueueUrl=queue, Entries=entries([message["ReceiptHandle"]], "ReceiptHandle", VisibilityTimeout=600)
    )
    time.sleep(2)
    delete(mine, queue, message)
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True]


def test_a_duplicate_that_comes_after_the_release_still_reads(send, mine, raw, queue, shared_service):
    send(LARGE)
    duplicate = take_one(raw, queue, VisibilityTimeout=0)["Body"]
    delete(mine, queue, take_one(mine, queue))
    shared_service.advance(GRACE + 1)
    raw.send_message(QueueUrl=queue, MessageBody=duplicate)
    assert take_one(mine, queue)["Body"] == LARGE


@pytest.mark.parametrize("consumers", [None, ["me", "other"]])
def test_a_receipt_lengthens_the_receivers_own_hold(sqs, mine, cc, queue, shared_service, consumers):
    with cc.context(consumers=consumers):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    for _ in range(3):
        shared_service.advance(44 * DAY)
        assert take_one(mine, queue, VisibilityTimeout=0)["Body"] == LARGE
    assert len(cc.list_holds().items) == 1


def test_a_consumer_whose_key_may_only_read_receives_in_silence(send, raw, cc, queue, shared_service, tenant, caplog):
    send(LARGE)
    reader = shared_service.client(key=cc.create_key(tenants=[tenant], scopes=["read"]).key)
    assert (take_one(SqsClient(raw, reader), queue)["Body"], caplog.text) == (LARGE, "")


def test_messages_that_the_first_release_sent_read_and_release(mine, raw, cc, queue, tenant):
    cc.put(LARGE, hold="-/-/-/m/me", ttl="30d")
    inner = cc.put(b"inner").to_json().decode()

    def as_it_sent(text, **payload):
        digest = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
        described = {"encoding": "text", "content_type": "text/plain; charset=utf-8", "size": len(text.encode())}
        control = {"pipeline": {"tenant": tenant}, "item": {"id": "m"}}
        return json.dumps({"coatcheck": "v1", "control": control, "payload": described | {"digest": digest} | payload})

    queued = [as_it_sent(LARGE, kind="ref", hold="-/-/-/m"), as_it_sent(inner, kind="text", data=inner), inner]
    raw.send_message_batch(QueueUrl=queue, Entries=entries(queued))
    response = receive(mine, queue)
    assert bodies(response) == [LARGE, inner, "inner"]
    delete(mine, queue, response["Messages"][0])
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True]


def test_resources_send_receive_and_release(moto, cc, queue):
    def resource(name):
        credentials = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        return boto3.Session(**credentials).resource(name, "us-east-1", endpoint_url=moto.url)

    plain = resource("sqs")
    ours, topic = SqsClient(plain, cc, release_as="me").Queue(queue), new_topic(moto, {queue: True})
    with cc.context(consumers=["me"]):
        SqsClient(sqs=plain.Queue(queue), client=cc).send_message(MessageBody=LARGE)
        SnsClient(resource("sns"), cc).Topic(topic).publish(Message=PDF)
    assert "coatcheck" in plain.Queue(queue).receive_messages(VisibilityTimeout=0)[0].body
    messages = ours.receive_messages(MaxNumberOfMessages=10)
    assert [message.body for message in messages] == [LARGE, PDF]
    for message in messages:
        message.delete()
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True, True]


@pytest.mark.parametrize(("partial_batch", "released"), [(True, 1), (False, 0)])
def test_lambda_releases_only_what_will_not_come_again(send, raw, cc, queue, partial_batch, released):
    @each_record(cc, release_as="me", partial_batch=partial_batch)
    def handler(record, _):
        assert record["body"] == LARGE

    for body in (LARGE, PDF):
        send(body)
    records = [{"messageId": str(n), "body": body} for n, body in enumerate(bodies(receive(raw, queue)))]
    with nullcontext() if partial_batch else pytest.raises(AssertionError):
        handler({"Records": records}, None)
    assert sum(hold.released_at is not None for hold in cc.list_holds().items) == released


def test_a_rolling_deploy_and_its_rollback(sqs, raw, queue):
    """Plain clients stand for the processes that have no coatcheck."""
    large = "x" * 5000
    # Consumers go first: a new one reads what old producers send.
    raw.send_message(QueueUrl=queue, MessageBody="from an old producer")
    assert bodies(receive(sqs, queue)) == ["from an old producer"]
    # A new producer's small messages are readable by an old consumer, and its large ones are not.
    sqs.send_message_batch(QueueUrl=queue, Entries=entries(["small", large]))
    assert [body in ("small", large) for body in bodies(receive(raw, queue, VisibilityTimeout=0))] == [True, False]
    # So producers roll back first, and new consumers drain what is left.
    raw.send_message(QueueUrl=queue, MessageBody="rolled back")
    assert bodies(receive(sqs, queue)) == ["small", large, "rolled back"]


def test_the_fan_out_example_reaches_a_node_consumer_after_a_late_redrive(
    moto, raw, cc, shared_service, run_example, tmp_path
):
    ocr, dead, archive = (new_queue(raw, MaximumMessageSize="262144") for _ in range(3))
    (path := tmp_path / "scan.pdf").write_bytes(pdf := PDF * 20)
    run_example("sns_fan_out.py", new_topic(moto, {ocr: False, archive: True}), path, env=moto.env)
    expected = f"{len(pdf)} {hashlib.sha256(pdf).hexdigest()}\n"
    assert run_example("sqs_consumer.mjs", archive, "archive", env=moto.env) == expected

    for source, target in ((ocr, dead), (dead, ocr)):  # each after its longest wait
        shared_service.advance(14 * DAY)
        raw.send_message(QueueUrl=target, MessageBody=(message := take_one(raw, source))["Body"])
        delete(raw, source, message)
    shared_service.advance(14 * DAY)
    assert run_example("sqs_consumer.mjs", ocr, "ocr", env=moto.env) == expected
    shared_service.advance(GRACE + 1)
    assert cc.list_payloads().items == []


def test_a_message_sent_straight_to_a_queue_is_released_with_no_consumers_named(sqs, mine, cc, queue, caplog):
    sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    sqs.send_message(QueueUrl=queue, MessageBody=cc.put(PDF, control={"item": {"id": "7"}}, consumers=["me"]))
    for message in receive(mine, queue)["Messages"]:
        delete(mine, queue, message)
    assert ([hold.released_at is not None for hold in cc.list_holds().items], caplog.text) == ([True] * 3, "")


def test_a_receiver_that_is_no_consumer_lengthens_the_holds_that_are_not_released(sqs, cc, queue, shared_service):
    with cc.context(consumers=["done", "stuck"]):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    shared_service.advance(40 * DAY)
    cc.release_holds(prefix="sqs", consumer="done")
    take_one(sqs, queue)
    shared_service.advance(40 * DAY)
    assert [hold.name.rpartition("/")[2] for hold in cc.list_holds().items] == ["stuck"]


def test_a_contexts_named_hold_lasts_until_it_is_released(sqs, cc, queue, shared_service):
    with cc.context(hold="runs/42"):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    shared_service.advance(400 * DAY)
    assert [hold.name for hold in cc.list_holds().items] == ["runs/42"]


def test_an_envelope_in_a_notification_that_is_passed_on_stays_held(sqs, cc, queue, shared_service):
    envelope = cc.put(PDF, ttl="1h").to_json().decode()
    sqs.send_message(QueueUrl=queue, MessageBody=json.dumps({"Type": "Notification", "Message": envelope}))
    shared_service.advance(40 * DAY)
    assert cc.get(json.loads(take_one(sqs, queue)["Body"])["Message"]) == PDF


def test_a_forwarded_failure_does_not_pass_for_data(sqs, cc, queue):
    sqs.send_message(QueueUrl=queue, MessageBody=cc.wrap({"detail": "x"}, control={"outcome": {"status": "failed"}}))
    with pytest.raises(UnsupportedValueError, match="failed"):
        cc.wrap([take_one(sqs, queue)["Envelope"]])


def test_a_lambda_handler_that_would_not_run_fails_its_records(cc):
    @each_record(cc)
    def handler(*_):
        yield

    with pytest.raises(TypeError, match="has not run"):
        handler({"Records": [{"body": "small"}]}, None)
