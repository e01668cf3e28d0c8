import copy
import hashlib
import json
import subprocess
import sys

import pytest
from botocore.exceptions import ClientError

from coatcheck import AsyncClient, Envelope, GoneError, InvalidRequestError, TooLargeError, UnavailableError
from coatcheck.errors import TenantMismatchError
from coatcheck.integrations.aws_lambda import each_record
from coatcheck.integrations.sns import SnsClient
from coatcheck.integrations.sqs import SqsClient, group_id
from tests.integrations.queues import LARGE, LIMIT, bodies, entries, new_queue, new_topic, receive, requests_to
from tests.support.inspecting import DAY, GRACE

POINTER = json.dumps(["software.amazon.payloadoffloading.PayloadS3Pointer", {"s3BucketName": "b", "s3Key": "k"}])


def erased(cc):
    cc.erase(envelope := cc.put("erased"))
    return envelope.to_json().decode()


def test_a_small_message_is_untouched_and_needs_no_other_call(raw, cut_off, queue):
    sqs, lookups = SqsClient(raw, cut_off), requests_to(raw, "GetQueueAttributes")
    texts = ["plain", '{"about": "coatcheck"}']
    sqs.send_message(QueueUrl=queue, MessageBody=texts[0])
    sqs.send_message_batch(QueueUrl=queue, Entries=entries(texts[1:]))
    assert bodies(receive(raw, queue, VisibilityTimeout=0)) == bodies(receive(sqs, queue)) == texts
    assert lookups == []


@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_bytes_and_attributes_count_against_the_queues_own_limit(sqs, raw, queue, excess):
    attributes = {
        "k": {"DataType": "String", "StringValue": "漢"},
        "b": {"DataType": "Binary", "BinaryValue": b"\0\1\2"},
    }
    body = "é" * 1000 + "x" * (LIMIT - 2000 - 20 + excess)
    sent = requests_to(raw, "SendMessage")
    sqs.send_message(QueueUrl=queue, MessageBody=body, MessageAttributes=attributes)
    assert (sent[0]["MessageBody"] == body) == (excess <= 0)
    (message,) = receive(sqs, queue, MessageAttributeNames=["All"])["Messages"]
    assert (message["Body"], message["MessageAttributes"]) == (body, attributes)


def test_a_sender_that_may_not_read_the_limit_still_sends(sqs, raw):
    def deny(**_):
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "GetQueueAttributes")

    queue = new_queue(raw, MaximumMessageSize="262144")
    raw.meta.events.register("before-call.*.GetQueueAttributes", deny)
    sqs.send_message(QueueUrl=queue, MessageBody="x" * 300_000)
    assert bodies(receive(sqs, queue)) == ["x" * 300_000]


def test_50_mib_arrive_whole(sqs, queue, huge_text):
    sqs.send_message(QueueUrl=queue, MessageBody=huge_text)
    assert bodies(receive(sqs, queue)) == [huge_text]


def test_1000_mixed_messages_arrive_unchanged(sqs, raw, mixed_texts):
    received = []
    for start in range(0, 1000, 50):  # moto slows down as a queue grows
        queue = new_queue(raw)
        assert not sqs.send_message_batch(QueueUrl=queue, Entries=entries(mixed_texts[start : start + 50]))["Failed"]
        while batch := bodies(receive(sqs, queue)):
            received += batch
    assert sorted(received) == sorted(mixed_texts)


def test_what_looks_like_an_envelope_or_pointer_arrives_as_it_was_sent(sqs, cc, queue):
    envelope = cc.put("inner").to_json().decode()
    notification = json.dumps({"Type": "Notification", "Message": envelope})
    texts = [envelope, envelope[:-5], '{"coatcheck": "v9"}', notification, POINTER]
    sqs.send_message_batch(QueueUrl=queue, Entries=entries(texts))
    assert bodies(receive(sqs, queue)) == texts


def test_control_from_the_context_travels_inline(raw, cut_off, queue):
    sqs = SqsClient(raw, cut_off)
    with cut_off.context(control={"item": {"id": "page-3"}}, routing={"agent": "a"}):
        sqs.send_message(QueueUrl=queue, MessageBody="small")
    (message,) = receive(sqs, queue)["Messages"]
    assert (message["Body"], message["Envelope"].control.item.id) == ("small", "page-3")


def test_a_batch_that_fits_only_singly_is_split_and_the_callers_entries_stay(sqs, raw, queue):
    texts = ["漢" * 600] * 6 + [LARGE]
    batch = entries(texts, MessageAttributes={"k": {"DataType": "String", "StringValue": "v" * 243}})
    before, sent = copy.deepcopy(batch), requests_to(raw, "SendMessageBatch")
    assert len(sqs.send_message_batch(QueueUrl=queue, Entries=batch)["Successful"]) == 7
    assert all(sum(len(each["MessageBody"].encode()) + 250 for each in one["Entries"]) <= LIMIT for one in sent)
    assert (batch, bodies(receive(sqs, queue))) == (before, texts)


def test_a_refused_later_request_does_not_hide_the_entries_that_went(sqs, raw, queue):
    batch = entries(["x" * 3000] * 2)
    batch[1]["DelaySeconds"] = "soon"
    response = sqs.send_message_batch(QueueUrl=queue, Entries=batch)
    assert [[item["Id"] for item in response[name]] for name in ("Successful", "Failed")] == [["0"], ["1"]]


def test_an_outage_fails_only_the_large_sends_and_the_rest_of_their_group(raw, cut_off, queue, fifo):
    sqs = SqsClient(raw, cut_off)
    with pytest.raises(UnavailableError):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    batch = entries(["first", LARGE, "after", "other"], MessageGroupId="a")
    batch[3]["MessageGroupId"] = "b"
    failed = sqs.send_message_batch(QueueUrl=fifo, Entries=batch)["Failed"]
    assert [(item["Id"], item["Code"]) for item in failed] == [("1", "unavailable"), ("2", "withheld")]
    assert bodies(receive(raw, fifo)) == ["first", "other"]


def test_an_outage_leaves_a_message_in_the_queue(sqs, raw, cut_off, queue):
    sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    response = receive(SqsClient(raw, cut_off), queue, VisibilityTimeout=0)
    assert (bodies(response), type(response["Failed"][0]["Error"])) == ([], UnavailableError)
    assert bodies(receive(sqs, queue)) == [LARGE]


def test_one_expired_message_of_ten_fails_alone(sqs, raw, cc, queue, shared_service):
    raw.send_message(QueueUrl=queue, MessageBody=cc.put("brief", ttl="1m").to_json().decode())
    sqs.send_message_batch(QueueUrl=queue, Entries=entries(texts := [f"{n}{LARGE}" for n in range(9)]))
    shared_service.advance(120)
    response = receive(sqs, queue, VisibilityTimeout=0)
    assert (bodies(response), [type(item["Error"]) for item in response["Failed"]]) == (texts, [GoneError])
    assert len(bodies(receive(raw, queue))) == 10


def test_on_a_fifo_queue_nothing_overtakes_a_failed_message(sqs, raw, cc, fifo):
    for group, body in (("a", erased(cc)), ("a", "after"), ("b", "other")):
        raw.send_message(QueueUrl=fifo, MessageBody=body, MessageGroupId=group)
    response = receive(sqs, fifo)
    assert (bodies(response), [item["Code"] for item in response["Failed"]]) == (["other"], ["gone", "withheld"])


def test_siblings_share_a_group_and_none_is_taken_for_a_duplicate(raw, cc, fifo):
    sqs, sent = SqsClient(raw, cc, shape="fan-in"), requests_to(raw, "SendMessage")
    for page in ("1", "2"):
        with cc.context(control={"item": {"id": page, "fan_in_key": "doc-7"}}):
            sqs.send_message(QueueUrl=fifo, MessageBody=LARGE)
    assert [each["MessageGroupId"] for each in sent] == ["doc-7"] * 2
    assert bodies(receive(sqs, fifo)) == [LARGE] * 2
    assert group_id({"item": {"id": "é 1"}}) == hashlib.sha256("é 1".encode()).hexdigest()


def test_a_fifo_message_with_no_group_and_no_control_is_refused(sqs, fifo):
    with pytest.raises(InvalidRequestError, match="MessageGroupId"):
        sqs.send_message(QueueUrl=fifo, MessageBody="small")


def test_a_release_that_fails_does_not_hide_the_delete(raw, cc, queue, shared_service, tenant, caplog):
    with cc.context(control={"item": {"id": "m"}}, consumers=["me"]):
        SqsClient(raw, cc).send_message(QueueUrl=queue, MessageBody=LARGE)
    key = cc.create_key(tenants=[tenant], scopes=["read"])
    sqs = SqsClient(raw, shared_service.client(key=key.key), release_as="me")
    (message,) = receive(sqs, queue)["Messages"]
    cc.revoke_key(key.id)
    sqs.delete_message(QueueUrl=queue, ReceiptHandle=message["ReceiptHandle"])
    assert "was not released" in caplog.text


def test_the_hold_outlives_a_queue_its_dead_letter_queue_and_a_redrive_whatever_the_context_says(
    sqs, cc, queue, shared_service
):
    with cc.context(ttl="1m"):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    shared_service.advance(42 * DAY)
    assert bodies(receive(sqs, queue)) == [LARGE]


def test_another_tenants_envelope_and_an_oversized_payload_are_refused(sqs, raw, cc, queue):
    with cc.context(tenant="other"):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    modest = SqsClient(raw, cc, max_size=LIMIT)
    assert [type(item["Error"]) for item in receive(modest, queue)["Failed"]] == [TenantMismatchError, TooLargeError]
    with pytest.raises(TooLargeError, match="max_size"):
        modest.send_message(QueueUrl=queue, MessageBody=LARGE)


def test_the_wrong_kind_of_client_is_refused(raw, dead_url):
    with pytest.raises(TypeError, match="not AsyncClient"):
        SqsClient(raw, AsyncClient(dead_url))


def test_a_payload_stays_until_the_last_of_three_consumers_has_deleted_it(moto, raw, cc, shared_service):
    queues = {name: new_queue(raw) for name in ("a", "b", "c")}
    topic, text = new_topic(moto, dict.fromkeys(queues.values(), True)), "x" * 300_000
    with cc.context(control={"item": {"id": "m"}}, consumers=list(queues)):
        SnsClient(moto.client("sns"), cc).publish(TopicArn=topic, Message=text)
    for name, queue in queues.items():
        sqs = SqsClient(raw, cc, release_as=name)
        (message,) = receive(sqs, queue)["Messages"]
        assert message["Body"] == text
        sqs.delete_message(QueueUrl=queue, ReceiptHandle=message["ReceiptHandle"])
        shared_service.advance(GRACE + 1)
    with pytest.raises(GoneError):
        cc.get(message["Envelope"])


def test_only_a_requested_release_after_a_confirmed_delete_ends_a_hold(sqs, raw, cc, queue):
    for item in "123":
        with cc.context(control={"item": {"id": item}}, consumers=["me"]):
            sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    first = sqs.receive_message(QueueUrl=queue)["Messages"][0]
    sqs.delete_message(QueueUrl=queue, ReceiptHandle=first["ReceiptHandle"])
    releasing, elsewhere = SqsClient(raw, cc, release_as="me"), new_queue(raw)
    last = receive(releasing, queue)["Messages"]
    second, third = (message["ReceiptHandle"] for message in last)
    with pytest.raises(ClientError):
        releasing.delete_message(QueueUrl=elsewhere, ReceiptHandle=second)
    assert releasing.delete_message_batch(QueueUrl=elsewhere, Entries=entries([second], "ReceiptHandle"))["Failed"]
    releasing.delete_message_batch(QueueUrl=queue, Entries=entries([third], "ReceiptHandle"))
    assert [hold.name for hold in cc.list_holds().items if hold.released_at] == [
        f"{last[1]['Envelope'].payload.hold}/me"
    ]


def test_a_message_whose_delete_was_refused_resolves_when_it_comes_again(raw, cc, queue, shared_service):
    sqs = SqsClient(raw, cc, release_as="me")
    with cc.context(control={"item": {"id": "m"}}, consumers=["me"]):
        sqs.send_message(QueueUrl=queue, MessageBody=LARGE)
    (first,) = receive(sqs, queue, VisibilityTimeout=0)["Messages"]
    with pytest.raises(ClientError):
        sqs.delete_message(QueueUrl=new_queue(raw), ReceiptHandle=first["ReceiptHandle"])
    shared_service.advance(GRACE + 1)
    (again,) = receive(sqs, queue)["Messages"]
    assert again["Body"] == LARGE
    sqs.delete_message(QueueUrl=queue, ReceiptHandle=again["ReceiptHandle"])
    shared_service.advance(GRACE + 1)
    with pytest.raises(GoneError):
        cc.get(again["Envelope"])


def test_one_envelope_resolves_raw_nested_and_in_lambda_events(moto, sqs, raw, cc):
    plain, nested = new_queue(raw), new_queue(raw)
    sns, text = SnsClient(moto.client("sns"), cc), '"漢' * 70_000
    topic = new_topic(moto, {plain: True, nested: False})
    sns.publish_batch(TopicArn=topic, PublishBatchRequestEntries=entries([text], "Message"))
    envelope, notification = (bodies(receive(raw, queue, VisibilityTimeout=0))[0] for queue in (plain, nested))
    assert Envelope.parse(envelope).payload.kind == "ref"
    assert bodies(receive(sqs, plain)) == [text]
    assert json.loads(bodies(receive(sqs, nested))[0]) == json.loads(notification) | {"Message": text}

    event, seen = {"Records": [{"body": envelope}, {"body": notification}, {"Sns": json.loads(notification)}]}, []
    before = copy.deepcopy(event)
    each_record(cc)(lambda record, _: seen.append(record))(event, None)
    assert [seen[0]["body"], json.loads(seen[1]["body"])["Message"], seen[2]["Sns"]["Message"]] == [text] * 3
    assert event == before


def test_a_large_message_with_a_body_for_each_protocol_is_refused(moto, cc):
    message = json.dumps({"default": "x" * 300_000})
    with pytest.raises(InvalidRequestError, match="MessageStructure"):
        SnsClient(moto.client("sns"), cc).publish(
            TopicArn=new_topic(moto, {}), Message=message, MessageStructure="json"
        )


def test_lambda_failures_are_raised_unless_partial_batches_are_asked_for(cc):
    def handle(record, _):
        handled.append(int(record["body"]))

    sent = [("a", erased(cc)), ("a", "1"), ("b", "2"), ("c", "no number")]
    records = [
        {"messageId": str(n), "body": body, "eventSourceARN": "arn:q.fifo", "attributes": {"MessageGroupId": group}}
        for n, (group, body) in enumerate(sent)
    ]
    handled = []
    with pytest.raises(GoneError):
        each_record(cc)(handle)({"Records": records}, None)
    response = each_record(cc, partial_batch=True)(handle)({"Records": records}, None)
    assert (handled, response) == ([2, 2], {"batchItemFailures": [{"itemIdentifier": n} for n in "013"]})


def test_the_real_extended_clients_pointers_are_read_from_listed_buckets_only(moto, sqs, raw, cc, queue, service_env):
    # Importing it patches boto3, so it gets a process of its own.
    producer = """
import sys, boto3, sqs_extended_client
sqs = boto3.client("sqs")
sqs.large_payload_support, sqs.always_through_s3 = "old-bucket", True
for sqs.use_legacy_attribute in (False, True):
    sqs.send_message(QueueUrl=sys.argv[1], MessageBody="é" * 300_000)
"""
    (s3 := moto.client("s3")).create_bucket(Bucket="old-bucket")
    subprocess.run([sys.executable, "-c", producer, queue], env=service_env | moto.env, check=True)
    assert [item["Code"] for item in receive(sqs, queue, VisibilityTimeout=0)["Failed"]] == ["denied"] * 2
    response = receive(SqsClient(raw, cc, s3=s3, buckets=["old-bucket"]), queue, MessageAttributeNames=["All"])
    assert [(each["Body"], each["MessageAttributes"]) for each in response["Messages"]] == [("é" * 300_000, {})] * 2


def test_the_python_example_runs(moto, queue, run_example):
    assert run_example("sqs_round_trip.py", queue, env=moto.env) == "received 5000000 characters\n"


def test_the_node_example_unnests_resolves_verifies_and_releases(moto, raw, cc, queue, run_example):
    sns, topic = SnsClient(moto.client("sns"), cc), new_topic(moto, {queue: False})
    raw.send_message(QueueUrl=queue, MessageBody=erased(cc))
    sns.publish(TopicArn=topic, Message="plain")
    with cc.context(control={"item": {"id": "m"}}, consumers=["node"]):
        sns.publish(TopicArn=topic, Message="inline")
        sns.publish(TopicArn=topic, Message="é" * 200_000)
    contents = [b"plain", b"inline", "é".encode() * 200_000]
    output = run_example("sqs_consumer.mjs", queue, "node", env=moto.env)
    assert output.splitlines() == [f"{len(each)} {hashlib.sha256(each).hexdigest()}" for each in contents]
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True]
    left = raw.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]
    assert (left["ApproximateNumberOfMessages"], left["ApproximateNumberOfMessagesNotVisible"]) == ("0", "1")


def test_importing_coatcheck_imports_no_integration():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, coatcheck; print(*sys.modules)"], text=True)
    assert not {"coatcheck.integrations", "botocore", "celery", "confluent_kafka", "temporalio"} & set(loaded.split())


@pytest.mark.parametrize("consumers", [None, ["me"]])
def test_content_based_deduplication_treats_large_bodies_like_small_ones(sqs, cc, fifo, shared_service, consumers):
    for body in (LARGE, LARGE, LARGE + "!"):
        with cc.context(consumers=consumers):
            sqs.send_message(QueueUrl=fifo, MessageBody=body, MessageGroupId="a")
        shared_service.advance(2)
    assert bodies(receive(sqs, fifo)) == [LARGE, LARGE + "!"]
