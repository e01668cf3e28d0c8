"""Sending to a queue or topic, in requests that are each within its limit."""

import copy
import hashlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from boto3.resources.base import ServiceResource
from botocore.exceptions import BotoCoreError, ClientError

from coatcheck.client import holds
from coatcheck.client.batches import each
from coatcheck.client.transport import run_blocking
from coatcheck.control import ControlLike, hold_segment
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, InvalidRequestError, TooLargeError, is_outage
from coatcheck.integrations.aws_bodies import MOST_ENTRIES, ticket_in
from coatcheck.integrations.carrying import Body, Carrier, as_body, log, size_of
from coatcheck.lineage import Shape, broker_key
from coatcheck.units import KIB, Duration, parse_ttl

Entry = Mapping[str, Any]
_USUAL_LIMIT = 256 * KIB
_LOWEST_LIMIT = KIB
_ATTRIBUTES_LIFETIME = 300


def group_id(control: ControlLike, shape: Shape = "one-to-one") -> str:
    """The broker key as a `MessageGroupId`: hashed, if it has a length or characters that AWS refuses."""
    key = broker_key(control, shape)
    return key if re.fullmatch(r"[!-~]{1,128}", key) else hashlib.sha256(key.encode()).hexdigest()


def target_hold(service: str, target: str) -> str:
    """The hold that is named after a queue's URL or a topic's ARN, as in `sqs/orders`."""
    return f"{service}/{hold_segment(re.split('[/:]', target.rstrip('/'))[-1] or None)}"


class WithheldError(CoatcheckError):
    """An earlier message of the same FIFO group failed, and this one must not overtake it."""

    code = "withheld"

    def __init__(self, detail: str = "an earlier message of its group failed") -> None:
        super().__init__(detail)


def failure(entry_id: str, error: Exception) -> dict[str, Any]:
    """An item of `Failed`, in AWS's form and with the exception."""
    log.warning("message %s failed: %s", entry_id, error)
    ours = isinstance(error, CoatcheckError)
    return {
        "Id": entry_id,
        "SenderFault": ours and not is_outage(error),
        "Code": error.code if isinstance(error, CoatcheckError) else type(error).__name__,
        "Message": str(error),
        "Error": error,
    }


class Wrapper:
    """Stands in for a boto3 client. Given a resource, it makes a copy of that which calls through the stand-in."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        wrapped = arguments[0] if arguments else options.pop("sqs", None) or options.pop("sns", None)
        if not isinstance(wrapped, ServiceResource):
            return super().__new__(cls)
        resource = copy.copy(wrapped)
        resource.meta = resource.meta.copy()
        resource.meta.client = cls(resource.meta.client, *arguments[1:], **options)
        return resource


@dataclass
class Sender:
    carrier: Carrier
    service: str
    body_name: str
    ask_attributes: Callable[[str], Mapping[str, str]]
    limit: int | None
    ttl: Duration
    shape: Shape

    def __post_init__(self) -> None:
        self._lifetime = parse_ttl(self.ttl)
        self._attributes: dict[str, tuple[Mapping[str, str], float]] = {}

    def prepare(self, target: str, entry: Entry) -> Entry:
        """The entry as it travels. The caller's own is never changed."""
        entry = self._completed(target, entry)
        limit = self._limit(target, size := self._size(entry))
        return entry if self._passes(entry, size, limit) else run_blocking(self._enclosed(target, entry))

    def send_batch(self, target: str, entries: Sequence[Entry], send: Callable[[list[Entry]], Any]) -> Any:
        entries = [self._completed(target, entry) for entry in entries]
        sizes = [self._size(entry) for entry in entries]
        limit = self._limit(target, sum(sizes))
        changing = [entry for entry, size in zip(entries, sizes, strict=True) if not self._passes(entry, size, limit)]
        if not changing and sum(sizes) <= limit and len(entries) <= MOST_ENTRIES:
            return send(entries)
        if len({entry.get("Id") for entry in entries} - {None}) < len(entries):
            raise InvalidRequestError("each entry of a batch needs an Id of its own")
        results = run_blocking(each(self.carrier.session, partial(self._enclosed, target), changing, MOST_ENTRIES))
        enclosed = {entry["Id"]: result.error or result.value for entry, result in zip(changing, results, strict=True)}
        batch = _Batch(send, self._limit(target), ordered=target.endswith(".fifo"))
        for entry in entries:
            prepared = enclosed.get(entry["Id"], entry)
            if isinstance(prepared, Exception):
                batch.fail(entry, prepared)
            else:
                batch.add(prepared, self._size(prepared))
        batch.flush()
        return batch.response

    def _passes(self, entry: Entry, size: int, limit: int) -> bool:
        body = entry.get(self.body_name)
        if not isinstance(body, str):  # AWS takes no bytes, and boto3 says that a body is missing
            return body is None
        return size <= limit and self.carrier.passes(body, limit, ticket_in)

    async def _enclosed(self, target: str, entry: Entry) -> Entry:
        if entry.get("MessageStructure") == "json":
            raise InvalidRequestError("a message with MessageStructure='json' cannot travel in an envelope")
        limit, attributes = self._limit(target), _attributes_size(entry)
        if attributes >= limit:
            raise TooLargeError(f"the attributes alone are {attributes} bytes, and the limit is {limit}")
        hold = target_hold(self.service, target)
        body, room = entry[self.body_name], limit - attributes
        envelope = await self.carrier.enclose(body, room, self._lifetime, hold, shared=False)
        if (inside := _envelope_in_notification(body)) is not None:  # no release follows it there, so this hold expires
            await holds.hold(self.carrier.session, inside, hold, ttl=self.ttl)
        return {**self._deduplication(target, envelope), **entry, self.body_name: envelope.to_json().decode()}

    def _deduplication(self, target: str, envelope: Envelope) -> Entry:
        """AWS would hash the envelope, whose hold differs with each send."""
        if not (target.endswith(".fifo") and envelope.payload.hold):
            return {}
        if self.attributes(target).get("ContentBasedDeduplication") == "false":
            return {}
        content = envelope.model_copy(update={"payload": envelope.payload.model_copy(update={"hold": None})})
        return {"MessageDeduplicationId": hashlib.sha256(content.to_json()).hexdigest()}

    def _completed(self, target: str, entry: Entry) -> Entry:
        """With a body of text or bytes, and on a FIFO target a group."""
        if (body := entry.get(self.body_name)) is not None and not isinstance(body, str):
            entry = {**entry, self.body_name: as_body(body)}
        if "MessageGroupId" in entry or not target.endswith(".fifo"):
            return entry
        try:
            return {**entry, "MessageGroupId": group_id(self.carrier.control, self.shape)}
        except InvalidRequestError as error:
            raise InvalidRequestError(f"pass a MessageGroupId, or control in a context: {error}") from None

    def _size(self, entry: Entry) -> int:
        return size_of(entry.get(self.body_name) or "") + _attributes_size(entry)

    def _limit(self, target: str, needed: int | None = None) -> int:
        """The target's limit. AWS is not asked about a size that every target takes."""
        if self.limit is not None:
            return self.limit
        if needed is not None and needed <= _LOWEST_LIMIT:
            return _LOWEST_LIMIT
        return int(self.attributes(target).get("MaximumMessageSize", _USUAL_LIMIT))

    def attributes(self, target: str) -> Mapping[str, str]:
        """Those of the queue or topic, as AWS lately gave them."""
        attributes, valid_until = self._attributes.get(target, ({}, 0.0))
        if time.monotonic() >= valid_until:
            try:
                attributes = self.ask_attributes(target)
            except ClientError as error:  # a sender is often allowed nothing but to send
                log.warning("cannot read the attributes of %s, so the usual ones are assumed: %s", target, error)
            self._attributes[target] = attributes, time.monotonic() + _ATTRIBUTES_LIFETIME
        return attributes


class _Batch:
    """One batch of the caller's, sent in order in as many requests as it takes."""

    def __init__(self, send: Callable[[list[Entry]], Any], limit: int, ordered: bool) -> None:
        self.response: dict[str, Any] = {"Successful": [], "Failed": []}
        self._send, self._limit, self._ordered = send, limit, ordered
        self._waiting: list[Entry] = []
        self._size = 0
        self._broken_groups: set[str] = set()

    def add(self, entry: Entry, size: int) -> None:
        if self._size + size > self._limit or len(self._waiting) == MOST_ENTRIES:
            self.flush()
        if self._ordered and entry["MessageGroupId"] in self._broken_groups:
            self.fail(entry, WithheldError())
        else:
            self._waiting.append(entry)
            self._size += size

    def fail(self, entry: Entry, error: Exception) -> None:
        self.response["Failed"].append(failure(entry["Id"], error))
        self._broken_groups.add(entry.get("MessageGroupId", ""))

    def flush(self) -> None:
        entries, self._waiting, self._size = self._waiting, [], 0
        if not entries:
            return
        try:
            reply = self._send(entries)
        except (BotoCoreError, ClientError) as error:
            if not self.response["Successful"]:
                raise
            for entry in entries:  # raising would hide that the earlier ones went
                self.fail(entry, error)
            return
        self.response = reply | {name: self.response[name] + reply.get(name, []) for name in ("Successful", "Failed")}
        refused = {item["Id"] for item in reply.get("Failed", ())}
        self._broken_groups.update(entry.get("MessageGroupId", "") for entry in entries if entry["Id"] in refused)


def _envelope_in_notification(body: Body) -> Envelope | None:
    with suppress(CoatcheckError):  # a broken one is plain data
        if isinstance(body, str) and (ticket := ticket_in(body)) and ticket.notification:
            return ticket.claim if isinstance(ticket.claim, Envelope) else None
    return None


def _attributes_size(entry: Entry) -> int:
    size = 0
    for name, attribute in (entry.get("MessageAttributes") or {}).items():
        parts = (name, *(attribute.get(part, "") for part in ("DataType", "StringValue", "BinaryValue")))
        size += sum(size_of(part) if isinstance(part, str) else len(part) for part in parts)
    return size
