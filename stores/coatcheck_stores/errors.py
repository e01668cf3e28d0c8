"""The only errors that may leave a store. Their messages never hold a credential."""

from collections.abc import Iterator
from contextlib import contextmanager


class StoreError(Exception):
    """The root of the kinds below."""


class BlobMissingError(StoreError):
    """The store answered, and it has nothing under this key."""


class StoreUnavailableError(StoreError):
    """The store did not answer, or failed in a way that may pass."""


class StoreDeniedError(StoreError):
    """The store refused our credentials or this action."""


class StoreFullError(StoreError):
    """The store has no room for a write."""

    shortfall: int | None = None
    """How many more bytes it needs, if it can tell."""

    repeatable = False
    """Whether the writer's call can be made again once there is room."""


class StoreConfigError(StoreError):
    """The URL is wrong, or the store is set up in a way that could lose blobs."""


@contextmanager
def repeatable_when_full() -> Iterator[None]:
    """For a writer's step that leaves the writer as it was if it fails."""
    try:
        yield
    except StoreFullError as error:
        error.repeatable = True
        raise
