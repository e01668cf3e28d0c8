"""A boto3 SNS client that takes messages of any size."""

from typing import Any

from coatcheck.client.clients import Client
from coatcheck.integrations.aws_sending import Entry, Sender, Wrapper
from coatcheck.integrations.carrying import DEFAULT_TTL, Carrier
from coatcheck.lineage import Shape
from coatcheck.units import Duration
from coatcheck.values.resolving import DEFAULT_MAX_SIZE


class SnsClient(Wrapper):
    """Has every method of the client or resource that it wraps, with the same arguments."""

    def __init__(
        self,
        sns: Any,
        client: Client,
        *,
        ttl: Duration = DEFAULT_TTL,
        limit: int | None = None,
        shape: Shape = "one-to-one",
        max_size: int = DEFAULT_MAX_SIZE,
    ) -> None:
        self._sns = sns
        carrier = Carrier(client, Client, max_size)
        self._sender = Sender(carrier, "sns", "Message", self._ask_attributes, limit, ttl, shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sns"), name)

    def publish(self, **request: Any) -> Any:
        topic = request.get("TopicArn") or request.get("TargetArn", "")
        if not topic or ":endpoint/" in topic:  # a phone cannot open an envelope
            return self._sns.publish(**request)
        return self._sns.publish(**self._sender.prepare(topic, request))

    def publish_batch(self, *, TopicArn: str, PublishBatchRequestEntries: list[Entry], **request: Any) -> Any:
        def send(entries: list[Entry]) -> Any:
            return self._sns.publish_batch(TopicArn=TopicArn, PublishBatchRequestEntries=entries, **request)

        return self._sender.send_batch(TopicArn, PublishBatchRequestEntries, send)

    def _ask_attributes(self, topic: str) -> Any:
        return self._sns.get_topic_attributes(TopicArn=topic)["Attributes"]
