"""What every integration shares: whether a body travels untouched or in an envelope, and the way back."""

import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from coatcheck.client import downloads, holds, uploads, wrapping
from coatcheck.client.clients import AsyncClient, Client
from coatcheck.client.parcels import BaseParcel
from coatcheck.client.sources import SMALL, from_memory, utf8
from coatcheck.control import Control
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import (
    CoatcheckError,
    DigestMismatchError,
    EnvelopeError,
    NotAnEnvelopeError,
    TooLargeError,
)
from coatcheck.holding import Holding, consumer_hold, ttl_text
from coatcheck.integrations import message_holds
from coatcheck.payloads import (
    ENVELOPE_TYPE,
    FORWARDED,
    FORWARDED_AS_BYTES,
    OCTET_STREAM,
    SENT_AS_BYTES,
    TEXT_TYPE,
    RefPayload,
    describe,
)
from coatcheck.units import parse_ttl
from coatcheck.values.content import Content
from coatcheck.values.resolving import may_hold_references
from coatcheck.values.wrapping import Layout, wrap_value

log = logging.getLogger("coatcheck.integrations")

Body = str | bytes
DAY = 86_400
# A queue keeps a message for up to 14 days, as does its dead-letter queue, and a redrive starts the first again.
DEFAULT_TTL = "45d"
# With no closing quote, it is also found in an envelope that is nested in a JSON string.
MARK = '"coatcheck'
_BINARY_MARK = MARK.encode()
# However an envelope's members are ordered, one of them is first. So most messages are told by their first bytes.
ENVELOPE_OPENING = r'\{\s*"(?:coatcheck|control|routing|payload)"'
_TEXT_OPENING = re.compile(rf"\ufeff?\s*{ENVELOPE_OPENING}")
_BINARY_OPENING = re.compile(rf"(?:\xef\xbb\xbf)?\s*{ENVELOPE_OPENING}".encode())
opens_like_envelope = _BINARY_OPENING.match


def as_body(value: Any) -> Body:
    if isinstance(value, bytes | str):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Envelope):
        return value.to_json().decode()
    raise TypeError(f"a message's body is bytes, text or an envelope, not {type(value).__name__}: serialize it first")


def bytes_of(body: Body) -> bytes:
    return body.encode() if isinstance(body, str) else body


def size_of(body: Body) -> int:
    if isinstance(body, bytes) or body.isascii():
        return len(body)
    return len(body.encode(errors="surrogatepass"))


def envelope_in(body: Body) -> Envelope | None:
    """None for any other message. Raises for a broken envelope."""
    if isinstance(body, bytes):
        if not (_BINARY_OPENING.match(body) and _BINARY_MARK in body):
            return None
    elif not (_TEXT_OPENING.match(body) and MARK in body):
        return None
    try:
        return Envelope.parse(body)
    except NotAnEnvelopeError:
        return None


class Carrier:
    def __init__(self, client: Client | AsyncClient, kind: type[Client | AsyncClient], max_size: int) -> None:
        if not isinstance(client, kind):
            raise TypeError(f"this integration takes a coatcheck.{kind.__name__}, not {type(client).__name__}")
        self.session = client._session
        self.max_size = max_size

    @property
    def control(self) -> Control:
        return Control.of(self.session.ambient.options.get("control"))

    def passes(self, body: Body, budget: int, claim_in: Callable[[Any], object] = envelope_in) -> bool:
        """Whether the body travels untouched. Every small message comes through here, so it stays cheap.

        `claim_in` is the receiver's own test, so that whatever it would take for a claim is enclosed.
        """
        options = self.session.ambient.options
        if options and (options.get("control") or options.get("routing") or options.get("consumers")):
            return False
        try:
            return len(body) <= budget and size_of(body) <= budget and claim_in(body) is None
        except CoatcheckError:
            return False

    async def enclose(self, body: Body, budget: int, lifetime: float, hold: str, shared: bool = True) -> Envelope:
        """An envelope within the budget. All that the body needs is kept for at least `lifetime` seconds.

        `hold` names the queue or topic. If it is `shared`, that one hold keeps every message's payloads.
        Otherwise each send has a hold of its own below it, or one for each of the context's consumers.
        """
        self.check_size(size_of(body))  # refused now, while the sender still has it
        session, as_bytes = self.session, isinstance(body, bytes)
        control, routing, holding = self._message(lifetime, hold, shared)
        value: Any = body
        hint = SENT_AS_BYTES if as_bytes else None
        if forwarded := _forwarded_in(body):
            if may_hold_references(forwarded.payload) and (tenant := await session.admit(forwarded)):
                control = control.for_tenant(tenant)
            if forwarded.control.outcome.status:  # readers follow to its value, which may be a failure's
                control = control.model_copy(update={"outcome": forwarded.control.outcome})
            # As bytes in a parcel, it keeps its exact text, and `wrap` holds what it names.
            text = Content(bytes_of(body), "json", ENVELOPE_TYPE)
            value = BaseParcel(Envelope.assemble(control, {}, text.as_bytes()), session)
            hint = FORWARDED_AS_BYTES if as_bytes else FORWARDED
        if len(body) > max(budget, SMALL) and not forwarded:  # this hashes while it sends, which saves a seventh
            data = from_memory(memoryview(body if isinstance(body, bytes) else utf8(body)))
            description = describe(OCTET_STREAM if as_bytes else TEXT_TYPE, None, hint)
            envelope = await uploads.put_body(session, data, description, control, routing, holding)
            if (size := len(envelope.to_json())) > budget:
                raise TooLargeError(f"with its control and routing the envelope is {size} bytes, and {budget} fit")
        else:
            layout, depot = Layout(min(budget, MAX_ENVELOPE_SIZE), schema_hint=hint), wrapping.ServiceDepot(session)
            envelope = await wrap_value(value, control, routing, holding, layout, session.codecs, depot)
        await self.keep_for_context(envelope)
        return envelope

    async def keep_for_context(self, envelope: Envelope) -> None:
        """A context's named holds with no `ttl` last until they are released, and not only as long as the broker's."""
        options = self.session.ambient.options
        if options.get("hold") and options.get("ttl") is None:
            await holds.hold(self.session, envelope)

    def _message(self, lifetime: float, hold: str, shared: bool) -> tuple[Control, dict[str, str], Holding]:
        consumers = self.session.ambient.options.get("consumers") or ()
        consumers = [consumers] if isinstance(consumers, str) else consumers
        options: Any = {**self.holding(lifetime, hold if shared else None), "consumers": ()}
        if send := f"{hold}/{secrets.token_hex(8)}" if consumers or not shared else None:
            options["hold"] += [consumer_hold(send, each) for each in consumers] or [send]
        control, routing, holding = self.session.message(options)
        return control, routing, replace(holding, message_hold=send)

    def holding(self, lifetime: float, hold: str | None) -> dict[str, Any]:
        """A context can lengthen the broker's hold and add its own, but never take from it."""
        options = self.session.ambient.options
        ttl, named = options.get("ttl"), options.get("hold") or ()
        names = [named] if isinstance(named, str) else list(named)
        return {
            "ttl": ttl_text(lifetime if ttl is None else max(lifetime, parse_ttl(ttl))),
            "hold": [*names, hold] if hold else names,
        }

    async def open(self, envelope: Envelope) -> bytes:
        """The verified bytes that were enclosed. Those of a forwarded envelope are its own JSON."""
        self.session.screen(envelope.tenant)
        resolver = downloads.resolver_for(self.session, envelope, self.max_size)
        content = await resolver.content(envelope.payload.model_copy(update={"schema_hint": None}), ())
        if not isinstance(content, RefPayload):
            return content.data
        self.check_size(content.size)
        return await downloads.get(self.session, Envelope.assemble(envelope.control, {}, content))

    async def receive(self, envelope: Envelope, consumer: str | None, lifetime: float) -> bytes:
        """`open` a message that may now wait in a queue again, and so lengthen its hold."""
        # First, as that can bring an expired payload back.
        await message_holds.renew(self.session, envelope, consumer, lifetime)
        return await self.open(envelope)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise TooLargeError(f"the message is {size} bytes and max_size is {self.max_size}: raise it on both sides")


def _forwarded_in(body: Body) -> Envelope | None:
    """A broken envelope travels as any other body does."""
    with suppress(EnvelopeError, DigestMismatchError, TooLargeError):
        return envelope_in(body)
    return None
