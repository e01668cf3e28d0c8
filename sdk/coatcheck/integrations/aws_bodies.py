"""Reading what SQS and SNS deliver: an envelope or an extended client's pointer, raw or in a notification."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from coatcheck import jsontext
from coatcheck.envelope import Envelope
from coatcheck.errors import DeniedError, InvalidEnvelopeError, InvalidRequestError
from coatcheck.integrations import message_holds
from coatcheck.integrations.carrying import ENVELOPE_OPENING, MARK, Body, Carrier, envelope_in
from coatcheck.names import check_consumer
from coatcheck.payloads import FORWARDED_AS_BYTES, SENT_AS_BYTES
from coatcheck.units import Duration, parse_ttl

MOST_ENTRIES = 10
POINTER_ATTRIBUTES = ("ExtendedPayloadSize", "SQSLargePayloadSize")
_POINTER_CLASSES = (
    "software.amazon.payloadoffloading.PayloadS3Pointer",
    "com.amazon.sqs.javamessaging.MessageS3Pointer",
)
# Of an envelope, a notification (whose members all have capitals) or a pointer.
_OPENING = re.compile(rf'\ufeff?\s*(?:{ENVELOPE_OPENING}|\{{\s*"[A-Z]|\[\s*")')


class Pointer(NamedTuple):
    bucket: str
    key: str


class Ticket(NamedTuple):
    """What stands in for a body, and the notification around it."""

    claim: Envelope | Pointer
    notification: dict[str, Any] | None


def may_be_ticket(body: str) -> bool:
    return _OPENING.match(body) is not None and (MARK in body or "S3Pointer" in body)


def ticket_in(body: str) -> Ticket | None:
    if not may_be_ticket(body):
        return None
    document = _json_in(body)
    if isinstance(document, dict) and document.get("Type") == "Notification":
        message = document.get("Message")
        if isinstance(message, str) and (claim := _claim_in(message)):
            return Ticket(claim, document)
    claim = _claim_in(body)
    return None if claim is None else Ticket(claim, None)


class Delivery(NamedTuple):
    body: Body
    """As it would have arrived with no size limit."""
    claim: Envelope | Pointer | None = None
    notification: dict[str, Any] | None = None
    """The one that brought a body of bytes, which its JSON cannot hold."""


class BodyReader:
    def __init__(
        self, carrier: Carrier, release_as: str | None, ttl: Duration, s3: Any, buckets: Collection[str]
    ) -> None:
        if buckets and s3 is None:
            raise InvalidRequestError("reading from buckets needs a boto3 S3 client: pass s3=")
        self._carrier, self._lifetime, self._s3 = carrier, parse_ttl(ttl), s3
        self.consumer = None if release_as is None else check_consumer(release_as)
        self._buckets = frozenset([buckets] if isinstance(buckets, str) else buckets)

    async def read(self, body: str) -> Delivery:
        if (ticket := ticket_in(body)) is None:
            return Delivery(body)
        claim, notification = ticket
        if isinstance(claim, Pointer):
            content = self._download(claim)
        else:
            content = await self._carrier.receive(claim, self.consumer, self._lifetime)
            if claim.payload.schema_hint in (SENT_AS_BYTES, FORWARDED_AS_BYTES):
                return Delivery(content, claim, notification)
        try:
            text = content.decode()
        except UnicodeDecodeError:  # a file's envelope, from a plain client
            return Delivery(content, claim, notification)
        return Delivery(
            json.dumps({**notification, "Message": text}, ensure_ascii=False) if notification else text, claim
        )

    async def release(self, envelopes: Sequence[Envelope]) -> None:
        if self.consumer:
            jobs = [
                partial(message_holds.release, self._carrier.session, envelope, self.consumer) for envelope in envelopes
            ]
            await self._carrier.session.transport.gather(jobs, MOST_ENTRIES)

    def _download(self, pointer: Pointer) -> bytes:
        # Otherwise any sender could make us read whatever our credentials can.
        if pointer.bucket not in self._buckets:
            raise DeniedError(f"the message points into the bucket {pointer.bucket!r:.80}, which is not in buckets=")
        stored = self._s3.get_object(Bucket=pointer.bucket, Key=pointer.key)
        with closing(stored["Body"]) as stream:
            self._carrier.check_size(stored["ContentLength"])
            return bytes(stream.read())


def _claim_in(text: str) -> Envelope | Pointer | None:
    match _json_in(text) if "S3Pointer" in text else None:
        case [name, {"s3BucketName": str(bucket), "s3Key": str(key)}] if name in _POINTER_CLASSES:
            return Pointer(bucket, key)
        case [name, dict()] if name in _POINTER_CLASSES:
            raise InvalidEnvelopeError("the extended client's pointer lacks its s3BucketName or s3Key")
    return envelope_in(text)


def _json_in(text: str) -> Any:
    try:
        return jsontext.load(text)
    except ValueError:
        return None
