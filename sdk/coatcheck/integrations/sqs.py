"""A boto3 SQS client that takes and gives messages of any size."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from coatcheck.client.batches import each
from coatcheck.client.clients import Client
from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.integrations.aws_bodies import MOST_ENTRIES, POINTER_ATTRIBUTES, BodyReader, Pointer, may_be_ticket
from coatcheck.integrations.aws_sending import Entry, Sender, WithheldError, Wrapper, failure, group_id
from coatcheck.integrations.carrying import DEFAULT_TTL, Carrier
from coatcheck.integrations.sqs_receipts import Receipts
from coatcheck.lineage import Shape
from coatcheck.units import Duration
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

__all__ = ["SqsClient", "WithheldError", "group_id"]

_USUAL_VISIBILITY_TIMEOUT = 30


class SqsClient(Wrapper):
    """Has every method of the client or resource that it wraps, with the same arguments."""

    def __init__(
        self,
        sqs: Any,
        client: Client,
        *,
        release_as: str | None = None,
        ttl: Duration = DEFAULT_TTL,
        limit: int | None = None,
        shape: Shape = "one-to-one",
        s3: Any = None,
        buckets: Collection[str] = (),
        max_size: int = DEFAULT_MAX_SIZE,
    ) -> None:
        """With `release_as`, a confirmed delete ends that consumer's hold.

        The pointers of AWS's extended clients are read with `s3`, from `buckets` only.
        """
        carrier = Carrier(client, Client, max_size)
        self._sqs, self._session = sqs, carrier.session
        self._sender = Sender(carrier, "sqs", "MessageBody", self._ask_attributes, limit, ttl, shape)
        self._reader = BodyReader(carrier, release_as, ttl, s3, buckets)
        self._receipts = Receipts()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sqs"), name)

    def send_message(self, *, QueueUrl: str, **request: Any) -> Any:
        return self._sqs.send_message(QueueUrl=QueueUrl, **self._sender.prepare(QueueUrl, request))

    def send_message_batch(self, *, QueueUrl: str, Entries: list[Entry], **request: Any) -> Any:
        def send(entries: list[Entry]) -> Any:
            return self._sqs.send_message_batch(QueueUrl=QueueUrl, Entries=entries, **request)

        return self._sender.send_batch(QueueUrl, Entries, send)

    def receive_message(self, *, QueueUrl: str, **request: Any) -> Any:
        """Messages that cannot be resolved are in `Failed`, not `Messages`, and SQS delivers them again."""
        if ordered := QueueUrl.endswith(".fifo"):
            names = "AttributeNames" if "AttributeNames" in request else "MessageSystemAttributeNames"
            request[names] = [*request.get(names, ()), "MessageGroupId"]
        response = self._sqs.receive_message(QueueUrl=QueueUrl, **request)
        messages = response.get("Messages", ())
        if not any(may_be_ticket(message["Body"]) for message in messages):
            return response
        received_at = time.monotonic()
        results = run_blocking(each(self._session, self._resolved, messages, MOST_ENTRIES))
        self._remember(QueueUrl, request.get("VisibilityTimeout"), received_at, [r.value for r in results if r.ok])
        response["Messages"], broken_groups = [], set()
        for message, result in zip(messages, results, strict=True):
            group = message["Attributes"]["MessageGroupId"] if ordered else message["ReceiptHandle"]
            if error := WithheldError() if group in broken_groups else result.error:
                response.setdefault("Failed", []).append(failure(message["MessageId"], error) | {"Received": message})
                broken_groups.add(group)
            else:
                response["Messages"].append(result.value)
        return response

    def change_message_visibility(self, **request: Any) -> Any:
        response = self._sqs.change_message_visibility(**request)
        self._receipts.hide_for(request["ReceiptHandle"], request["VisibilityTimeout"])
        return response

    def change_message_visibility_batch(self, *, Entries: list[Entry], **request: Any) -> Any:
        response = self._sqs.change_message_visibility_batch(Entries=Entries, **request)
        for entry in _successful(Entries, response):
            self._receipts.hide_for(entry["ReceiptHandle"], entry.get("VisibilityTimeout", 0))
        return response

    def delete_message(self, *, ReceiptHandle: str, **request: Any) -> Any:
        response = self._sqs.delete_message(ReceiptHandle=ReceiptHandle, **request)
        if self._receipts:
            self._release([ReceiptHandle])
        return response

    def delete_message_batch(self, *, Entries: list[Entry], **request: Any) -> Any:
        response = self._sqs.delete_message_batch(Entries=Entries, **request)
        if self._receipts:
            self._release(entry["ReceiptHandle"] for entry in _successful(Entries, response))
        return response

    async def _resolved(self, message: dict[str, Any]) -> dict[str, Any]:
        body, claim, notification = await self._reader.read(message["Body"])
        message = {**message, "Body": body, **({"Notification": notification} if notification else {})}
        if isinstance(claim, Envelope):
            message["Envelope"] = claim
        elif isinstance(claim, Pointer) and (attributes := message.get("MessageAttributes")):
            message["MessageAttributes"] = {k: v for k, v in attributes.items() if k not in POINTER_ATTRIBUTES}
        return message

    def _remember(self, queue: str, timeout: int | None, received_at: float, messages: list[dict[str, Any]]) -> None:
        for message in messages if self._reader.consumer else ():
            if (envelope := message.get("Envelope")) and envelope.payload.hold:
                if timeout is None:
                    timeout = int(self._sender.attributes(queue).get("VisibilityTimeout", _USUAL_VISIBILITY_TIMEOUT))
                self._receipts.add(message["ReceiptHandle"], message["MessageId"], envelope, received_at + timeout)

    def _release(self, handles: Iterable[str]) -> None:
        run_blocking(self._reader.release([each for handle in handles for each in self._receipts.deleted(handle)]))

    def _ask_attributes(self, queue: str) -> Any:
        return self._sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]


def _successful(entries: list[Entry], response: Any) -> list[Entry]:
    ids = {item["Id"] for item in response.get("Successful", ())}
    return [entry for entry in entries if entry["Id"] in ids]
