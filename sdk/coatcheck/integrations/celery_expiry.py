"""How long each Celery result backend keeps a result."""

import re
from typing import Any

from coatcheck.errors import ConfigurationError
from coatcheck.integrations.carrying import DAY

# DynamoDB serves an expired item until it deletes it, which takes up to a few days.
_DYNAMODB_LAG = 7 * DAY


def result_lifetime(backend: Any, retention: float | None) -> float:
    """For how long a large result is held, in seconds."""
    if expiry := _expiry(backend):
        return max(expiry, retention or 0) + DAY
    if retention is None:
        raise ConfigurationError(
            f"results in {type(backend).__name__} do not expire by themselves here, so say how long large ones "
            "are kept: install(app, client, result_retention='30d'), or 'never'"
        )
    return retention


def is_backend(backend: Any, *names: str) -> bool:
    """By the class's name, so that no other backend's driver is imported."""
    return any(kind.__name__ in names for kind in type(backend).__mro__)


def _expiry(backend: Any) -> float | None:
    """None unless it is known: `supports_autoexpire` does not say that a backend follows `result_expires`."""
    if is_backend(backend, "RedisBackend"):
        periods = [backend.expires, backend.failure_expires]
        return float(max(periods)) if all(periods) else None
    if is_backend(backend, "CacheBackend"):
        # A header's result is kept while its chord runs, and then its expiry starts again.
        periods = [backend.expires, backend.chord_expires]
        return float(max(periods) + backend.expires) if all(periods) else None
    if is_backend(backend, "ConsulBackend", "CouchbaseBackend"):
        return float(backend.expires or 0)
    if is_backend(backend, "DynamoDBBackend"):
        seconds = backend.time_to_live_seconds
        return None if seconds is None or seconds < 0 else float(seconds + _DYNAMODB_LAG)
    if is_backend(backend, "CassandraBackend") and (ttl := re.search(r"\d+", backend.cqlexpires)):
        return float(ttl[0])
    return None
