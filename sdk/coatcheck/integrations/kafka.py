"""Records of any size for confluent-kafka."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.serialization import MessageField, SerializationContext

from coatcheck.client.clients import Client
from coatcheck.client.session import contexts
from coatcheck.client.transport import run_blocking
from coatcheck.errors import is_outage
from coatcheck.integrations.carrying import Carrier, as_body, envelope_in, log, opens_like_envelope
from coatcheck.integrations.topics import PAUSE_IN_OUTAGE, BaseSerializer, UnreadableRecordError
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

__all__ = ["Consumer", "Deserializer", "Serializer", "UnreadableRecordError"]

_AUTO_STORE = "enable.auto.offset.store"
_poll = confluent_kafka.Consumer.poll


class Serializer(BaseSerializer):
    """A `value.serializer`. `inner(value, ctx)` is one of confluent-kafka's, and runs first."""

    _client_kind = Client

    def __call__(self, value: Any, ctx: SerializationContext | None = None) -> Any:
        if value is not None and self._inner is not None:
            value = self._inner(value, ctx)
        # A record costs Kafka's client 15 µs, so the usual one takes no further Python call.
        if type(value) is bytes and len(value) <= self._budget and not (opens_like_envelope(value) or contexts(None)):
            return value
        if value is None or (ctx is not None and ctx.field == MessageField.KEY):
            return value
        if self._carrier.passes(body := as_body(value), self._budget):
            return body
        return run_blocking(self._enclosed(body, None if ctx is None else ctx.topic))


class Deserializer:
    """A `value.deserializer`. `inner(value, ctx)` is one of confluent-kafka's, and runs last."""

    def __init__(
        self, client: Client, inner: Callable[..., Any] | None = None, *, max_size: int = DEFAULT_MAX_SIZE
    ) -> None:
        self._carrier, self._inner = Carrier(client, Client, max_size), inner

    def __call__(self, value: bytes | None, ctx: SerializationContext | None = None) -> Any:
        if value is None:
            return None
        if (ctx is None or ctx.field != MessageField.KEY) and (envelope := envelope_in(value)):
            value = run_blocking(self._carrier.open(envelope))
        return value if self._inner is None else self._inner(value, ctx)


class Consumer(confluent_kafka.Consumer):
    """A consumer whose offset never passes a record because the service was out.

    confluent-kafka's own stores a record's offset before the deserializer runs.
    """

    def __init__(self, config: Mapping[str, Any], deserializer: Deserializer) -> None:
        super().__init__({**config, _AUTO_STORE: False})
        self._deserializer = deserializer
        self._changes_every_value = type(deserializer) is not Deserializer or deserializer._inner is not None
        self._stores_offsets = str(config.get(_AUTO_STORE, True)).lower() in ("true", "t", "1")

    def poll(self, timeout: float = -1) -> Message | None:
        """None during an outage: the record comes again."""
        if (record := _poll(self, timeout)) is None:
            return None
        if self._changes_every_value or record.error() or opens_like_envelope(record.value() or b""):
            return record if self._resolved([record]) else None
        if self._stores_offsets:
            try:
                self.store_offsets(record)
            except KafkaException:
                _if_still_assigned(self.store_offsets, record)
        return record

    def consume(self, num_messages: int = 1, timeout: float = -1) -> list[Message]:
        """The records before the first that fails. That one comes first in the next call."""
        return self._resolved(super().consume(num_messages, timeout))

    def _resolved(self, records: list[Message]) -> list[Message]:
        for index, record in enumerate(records):
            if record.error() is not None:
                continue
            try:
                self._resolve(record)
            except Exception as error:
                if not (index or is_outage(error)):
                    self._rewind(records[1:])
                    place = f"{record.topic()}[{record.partition()}]@{record.offset()}"
                    raise UnreadableRecordError(record, place, error) from error
                self._rewind(records[index:])
                records = records[:index]
                if not records:
                    log.warning("waiting for the service, to read %s: %s", record.topic(), error)
                    time.sleep(PAUSE_IN_OUTAGE)
                break
            except BaseException:
                self._rewind(records)
                raise
        if self._stores_offsets:
            for record in records:
                if record.error() is None:
                    _if_still_assigned(self.store_offsets, record)
        return records

    def _resolve(self, record: Any) -> None:
        value, deserializer = record.value(), self._deserializer
        ctx = deserializer._inner and SerializationContext(record.topic(), MessageField.VALUE, record.headers())
        if (resolved := deserializer(value, ctx)) is not value:
            record.set_value(resolved)

    def _rewind(self, records: list[Any]) -> None:
        earliest = {(each.topic(), each.partition()): each.offset() for each in records[::-1] if each.error() is None}
        for (topic, partition), offset in earliest.items():
            _if_still_assigned(self.seek, TopicPartition(topic, partition, offset))


def _if_still_assigned(move: Callable[[Any], object], place: Any) -> None:
    """A partition's new owner starts from the last commit. Raising would lose the other partitions' records."""
    try:
        move(place)
    except KafkaException as error:
        if error.args[0].code() != KafkaError._STATE:
            raise
