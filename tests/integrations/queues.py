"""Queues and topics on moto."""

import secrets

LIMIT = 4096
LARGE = "é" * LIMIT


def new_queue(raw, suffix="", **attributes):
    attributes = {"MaximumMessageSize": str(LIMIT), "VisibilityTimeout": "600", **attributes}
    return raw.create_queue(QueueName=secrets.token_hex(6) + suffix, Attributes=attributes)["QueueUrl"]


def new_topic(moto, queues):
    """`queues` says of each whether its delivery is raw."""
    sns, sqs = moto.client("sns"), moto.client("sqs")
    topic = sns.create_topic(Name=secrets.token_hex(6))["TopicArn"]
    for queue, is_raw in queues.items():
        arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        attributes = {"RawMessageDelivery": str(is_raw).lower()}
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes=attributes)
    return topic


def receive(client, queue, **options):
    return client.receive_message(QueueUrl=queue, MaxNumberOfMessages=10, **options)


def bodies(response):
    return [message["Body"] for message in response.get("Messages", ())]


def entries(texts, name="MessageBody", **more):
    return [{"Id": str(index), name: text, **more} for index, text in enumerate(texts)]


def requests_to(client, operation):
    seen = []
    client.meta.events.register(f"provide-client-params.*.{operation}", lambda params, **_: seen.append(params))
    return seen
