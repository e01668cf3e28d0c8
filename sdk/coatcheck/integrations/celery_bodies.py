"""Celery's serialized tasks and results, with the values that its serializers refuse and the envelopes among them."""

import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from celery._state import get_current_worker_task
from kombu.exceptions import EncodeError

from coatcheck.client import downloads, holds, wrapping
from coatcheck.client.claims import read_value
from coatcheck.client.parcels import BaseParcel, Parcel
from coatcheck.client.transport import run_blocking
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import (
    CoatcheckError,
    DeniedError,
    GoneError,
    UnauthenticatedError,
    UnknownPayloadError,
    is_outage,
)
from coatcheck.integrations.carrying import Body, Carrier, envelope_in, log
from coatcheck.values.resolving import may_hold_references

T = TypeVar("T")
Values = dict[str, Any]
"""What the serializer refused, by the placeholder string that it was given instead."""

# The only argument of an enclosed task.
TICKET = "__coatcheck__"
_WITH_VALUES = "coatcheck.celery"
_LONGEST_WAIT = 10.0
_PARALLEL_HOLDS = 8


def run_through_outage(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Inside a worker, wait out an outage: Celery drops a task whose retry, successor or result cannot be written."""
    wait = 0.25
    while True:
        try:
            return run_blocking(call())
        except CoatcheckError as error:
            task = get_current_worker_task()
            if not is_outage(error) or task is None or task.request.is_eager:
                raise
            log.warning("task %s is waiting for the service: %s", task.request.id, error)
        time.sleep(wait)
        wait = min(2 * wait, _LONGEST_WAIT)


class Bodies:
    """Checks a task's or a result's data in, and out again."""

    def __init__(self, carrier: Carrier, budget: int, read_only: bool) -> None:
        self.carrier, self.session, self.budget, self.read_only = carrier, carrier.session, budget, read_only

    def serialize(self, data: Any, dumps: Callable[[Any], T]) -> tuple[T, Any, Values]:
        """What `dumps` gave, the data that it was given, and the values that had to be taken out of that."""
        try:
            return dumps(data), data, {}
        except EncodeError:
            if not (found := self.values_in(data)):
                raise
        if self.read_only:
            kind = type(found.popitem()[1]).__name__
            raise EncodeError(f"a {kind} needs coatcheck to carry it, which is installed with read_only=True")
        token = secrets.token_hex(8)
        placeholders = {identity: f"{TICKET}{token}-{number}" for number, identity in enumerate(found)}
        data = _replaced(data, lambda node: placeholders.get(id(node), node))
        return dumps(data), data, {placeholders[identity]: node for identity, node in found.items()}

    def values_in(self, data: Any) -> dict[int, Any]:
        """By their ids, the objects that only coatcheck can carry. JSON takes subclasses of its own scalars."""
        others = (node for node in _nodes(data) if not isinstance(node, (str, int, float)))
        codec_for = self.session.codecs.for_value
        return {id(node): node for node in others if isinstance(node, Envelope | BaseParcel) or codec_for(node)}

    def enclose(self, body: Body, values: Values, budget: int, lifetime: float, hold: str) -> Envelope:
        async def with_values() -> Envelope:
            self.carrier.check_size(len(body))
            tree = {"body": body, "values": {name: _tagged(value) for name, value in values.items()}}
            options = {"budget": min(budget, MAX_ENVELOPE_SIZE), **self.carrier.holding(lifetime, hold)}
            envelope = await wrapping.wrap(self.session, tree, schema_hint=_WITH_VALUES, **options)
            self.carrier.check_size(sum(each.size for each in await downloads.references(self.session, envelope)))
            await self.carrier.keep_for_context(envelope)
            return envelope

        return run_through_outage(
            with_values if values else partial(self.carrier.enclose, body, budget, lifetime, hold)
        )

    def hold(self, envelopes: list[Envelope], lifetime: float, hold: str) -> None:
        """Keep the payloads of the user's own envelopes with the task or result that carries them."""
        holding = self.carrier.holding(lifetime, hold)

        async def place(envelope: Envelope) -> None:
            try:
                await holds.hold(self.session, envelope, holding["hold"], ttl=holding["ttl"])
            except UnauthenticatedError:
                raise
            except (DeniedError, GoneError, UnknownPayloadError) as error:
                # The task may only mention it, as one that erases or audits does.
                log.warning("an envelope travels without a hold on its payloads: %s", error)

        jobs = [partial(place, envelope) for envelope in envelopes]
        run_through_outage(lambda: self.session.transport.gather(jobs, _PARALLEL_HOLDS))

    async def open(self, envelope: Envelope, loads: Callable[[Body], Any]) -> Any:
        """The data that was enclosed."""
        if envelope.payload.schema_hint != _WITH_VALUES:
            return loads(await self.carrier.open(envelope))
        tree = await read_value(self.session, envelope, (), Any, self.carrier.max_size)
        values = {name: self._untagged(*tagged) for name, tagged in tree["values"].items()}
        return _replaced(loads(tree["body"]), lambda node: values.get(node, node) if type(node) is str else node)

    def _untagged(self, kind: str, value: Any) -> Any:
        if kind == "parcel":
            return Parcel(value, self.session)
        return Envelope.parse(value) if kind == "envelope" else value


def mentions_coatcheck(body: Body) -> bool:
    """True of any serialized envelope, so that other data need not be searched."""
    return b"coatcheck" in body if isinstance(body, bytes) else "coatcheck" in body


def envelopes_in(data: Any) -> list[Envelope]:
    """The envelopes that name stored payloads, whether they are objects, parcels, dicts or JSON text."""
    found = {}
    for node in _nodes(data):
        with suppress(CoatcheckError):  # a broken one is plain data
            if (envelope := _as_envelope(node)) and may_hold_references(envelope.payload):
                found[envelope.to_json()] = envelope
    return list(found.values())


def _as_envelope(node: Any) -> Envelope | None:
    if isinstance(node, str | bytes):
        return envelope_in(node)
    if isinstance(node, BaseParcel):
        return node.envelope
    if isinstance(node, Envelope) or (isinstance(node, dict) and isinstance(node.get("coatcheck"), str)):
        return Envelope.parse(node)
    return None


def _tagged(value: Any) -> list[Any]:
    # As text, since `wrap` would read an envelope back as its value.
    if isinstance(value, BaseParcel):
        return ["parcel", value.envelope.to_json().decode()]
    return ["envelope", value.to_json().decode()] if isinstance(value, Envelope) else ["value", value]


def _nodes(data: Any) -> Iterator[Any]:
    """The data and all that its dicts, lists and tuples have, but for a ticket. Pickled data may have cycles."""
    waiting, seen = [data], set()
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            waiting += (member for key, member in node.items() if key != TICKET) if isinstance(node, dict) else node


def _replaced(node: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy, in which `replace` has been applied to every node."""
    if (other := replace(node)) is not node:
        return other
    if isinstance(node, dict):
        return {key: _replaced(member, replace) for key, member in node.items()}
    if isinstance(node, list | tuple):
        members = [_replaced(member, replace) for member in node]
        return members if isinstance(node, list) else tuple(members)
    return node
