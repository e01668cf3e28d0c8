"""What both Kafka clients share: how long a topic keeps a record, and its value on the way in and out."""

from collections.abc import Callable
from typing import Any, ClassVar

from coatcheck.client.clients import AsyncClient, Client
from coatcheck.control import hold_segment
from coatcheck.errors import CoatcheckError
from coatcheck.integrations.carrying import DAY, Body, Carrier
from coatcheck.lineage import Shape, broker_key
from coatcheck.names import check_hold_prefix
from coatcheck.units import Duration, parse_duration, parse_ttl
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

# librdkafka's limit is 1,000,000 bytes for the whole record, with its key and headers.
DEFAULT_BUDGET = 900_000
PAUSE_IN_OUTAGE = 0.5


class UnreadableRecordError(CoatcheckError):
    """A record that no retry will read. The cause says why. Reading on passes over it."""

    def __init__(self, record: Any, place: str, cause: Exception) -> None:
        super().__init__(f"cannot read the record at {place}: {cause}")
        self.record = record


class BaseSerializer:
    _client_kind: ClassVar[type[Client | AsyncClient]]

    def __init__(
        self,
        client: Client | AsyncClient,
        inner: Callable[..., Any] | None = None,
        *,
        retention: Duration,
        segment: Duration = "7d",
        prefix: str = "kafka",
        budget: int = DEFAULT_BUDGET,
        max_size: int = DEFAULT_MAX_SIZE,
    ) -> None:
        """`retention` and `segment` are the topic's `retention.ms` and `segment.ms`; a compacted one has `never`."""
        self._carrier = Carrier(client, self._client_kind, max_size)
        self._inner, self._budget, self._prefix = inner, budget, check_hold_prefix(prefix)
        self._lifetime = topic_lifetime(retention, segment)

    def hold_prefix(self, topic: str | None) -> str:
        """The hold on this topic's payloads, for `release_holds` and `renew_holds`."""
        return topic_hold(self._prefix, topic)

    def key(self, shape: Shape = "one-to-one") -> bytes:
        """The broker key of the context's control."""
        return broker_key(self._carrier.control, shape).encode()

    async def _enclosed(self, body: Body, topic: str | None) -> bytes:
        return (await self._carrier.enclose(body, self._budget, self._lifetime, self.hold_prefix(topic))).to_json()


def topic_lifetime(retention: Duration, segment: Duration) -> float:
    # Kafka deletes a segment only when its newest record is past the retention.
    return parse_ttl(retention) + parse_duration(segment) + DAY


def topic_hold(prefix: str, topic: str | None) -> str:
    return f"{prefix}/{hold_segment(topic)}"
