"""Records of any size for aiokafka, whose own serializer hooks cannot await."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import IllegalStateError

from coatcheck.client.clients import AsyncClient
from coatcheck.errors import ConfigurationError, is_outage
from coatcheck.integrations.carrying import Carrier, as_body, bytes_of, envelope_in, log
from coatcheck.integrations.topics import PAUSE_IN_OUTAGE, BaseSerializer, UnreadableRecordError
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

__all__ = ["AsyncDeserializer", "AsyncSerializer", "UnreadableRecordError"]


class AsyncSerializer(BaseSerializer):
    """`inner(value)` runs first."""

    _client_kind = AsyncClient

    async def __call__(self, value: Any, topic: str) -> bytes | None:
        if value is not None and self._inner is not None:
            value = self._inner(value)
        if value is None:
            return None
        if self._carrier.passes(body := as_body(value), self._budget):
            return bytes_of(body)
        return await self._enclosed(body, topic)


class AsyncDeserializer:
    """`inner(value)` runs last."""

    def __init__(
        self, client: AsyncClient, inner: Callable[[bytes], Any] | None = None, *, max_size: int = DEFAULT_MAX_SIZE
    ) -> None:
        self._carrier, self._inner = Carrier(client, AsyncClient, max_size), inner

    async def __call__(self, value: bytes | None) -> Any:
        if value is None:
            return None
        if envelope := envelope_in(value):
            value = await self._carrier.open(envelope)
        return value if self._inner is None else self._inner(value)

    async def getone(self, consumer: AIOKafkaConsumer) -> Any:
        """The consumer's next record, resolved. An outage is waited out, and the position stays before the record."""
        if consumer._enable_auto_commit and consumer._group_id is not None:
            raise ConfigurationError(
                "auto-commit would acknowledge a record while its value is being fetched: "
                "pass enable_auto_commit=False, and commit after handling each record"
            )
        while True:
            record = await consumer.getone()
            try:
                value = await self(record.value)
            except BaseException as error:
                if isinstance(error, Exception) and not is_outage(error):
                    place = f"{record.topic}[{record.partition}]@{record.offset}"
                    raise UnreadableRecordError(record, place, error) from error
                with suppress(IllegalStateError):  # the partition's new owner starts from the last commit
                    consumer.seek(TopicPartition(record.topic, record.partition), record.offset)
                if not is_outage(error):
                    raise
                log.warning("waiting for the service, to read %s: %s", record.topic, error)
                await asyncio.sleep(PAUSE_IN_OUTAGE)
            else:
                return record if value is record.value else replace(record, value=value)
