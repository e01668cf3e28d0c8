"""A store as the service uses it: with its identity and options, retries, and errors in the caller's terms."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import structlog

from coatcheck.errors import CoatcheckError, StorageFullError, UnavailableError
from coatcheck_app import metrics, tracing
from coatcheck_app.blobs.cache import ReadCache
from coatcheck_stores import (
    BlobMissingError,
    Store,
    StoreDeniedError,
    StoreError,
    StoreFullError,
    StoreUnavailableError,
)

T = TypeVar("T")
_PAUSES = (0.05, 0.25)
_READS_AHEAD = 16
log = structlog.get_logger()


@dataclass(frozen=True, eq=False)
class Site:
    id: str
    name: str
    store: Store
    compress: bool
    encrypt: bool
    cache: ReadCache | None
    read_ahead: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_READS_AHEAD))
    """Shared by all readers, so that many slow clients do not each pin several reads' worth of memory."""

    def __post_init__(self) -> None:
        if (tracer := tracing.service_tracer()) is not None:
            from coatcheck_app.blobs.spans import TracedStore

            object.__setattr__(self, "store", TracedStore(self.store, self.name, tracer))

    def keeps_for(self, seconds: float) -> bool:
        return self.store.max_ttl is None or seconds <= self.store.max_ttl

    def cap(self, seconds: float) -> float:
        return min(seconds, self.store.max_ttl or seconds)

    def call(self, action: Callable[[], T]) -> T:
        """Run something that may be repeated, again after a passing failure."""
        with self.translating_errors():
            for pause in _PAUSES:
                try:
                    return action()
                except StoreUnavailableError:
                    time.sleep(pause)
            return action()

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """A store's own words go to the log only, as they name its paths and hosts."""
        try:
            yield
        except BlobMissingError:
            raise
        except StoreError as error:
            log.warning("store failed", store=self.name, error=str(error))
            kind, refusal, fault = _classify(error)
            metrics.STORE_ERRORS.labels(self.name, kind).inc()
            raise refusal(f"the store {self.name!r} {fault}") from error


def _classify(error: StoreError) -> tuple[str, type[CoatcheckError], str]:
    """Its label in the metrics, the caller's error, and what that says of the store."""
    if isinstance(error, StoreFullError):
        return "full", StorageFullError, "is full"
    if isinstance(error, StoreDeniedError):
        return "denied", UnavailableError, "denies the service access"
    return "unavailable", UnavailableError, "is unavailable"
