"""What a store must do. Hashing, limits, retries, compression and encryption happen above it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

MARKER_NAME = "coatcheck-store.json"
BLOB_KEY = re.compile("[0-9a-f]{32}")


class StoredObject(NamedTuple):
    key: str
    size: int


class Writer(ABC):
    """One blob on its way in. Its calls come one at a time, though not always from one thread."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Append up to about 1 MiB. Buffer a bounded amount, and keep no transaction open."""

    @abstractmethod
    def commit(self) -> None:
        """Return only when the whole blob is durable and readable."""

    @abstractmethod
    def abort(self) -> None:
        """Stop writing and free what this process holds. May follow any call, and never raises.

        Bytes already sent may stay: `discard_unfinished` and `delete` follow.
        """


class Store(ABC):
    """Blobs under keys of 32 lower-case hex digits, and one marker.

    A store is built from its URL, without I/O. Its methods block, are called from many threads at
    once, and raise only `StoreError`s. A key is only ever written with one content.
    """

    remote: bool = True
    """Whether reads cost enough for compression and the read cache to pay."""

    volatile: bool = False
    """Whether the store may lose blobs by design. A missing blob is then evicted, not damaged."""

    max_ttl: float | None = None
    """The longest hold, in seconds, that a blob here may have."""

    read_size: int = 1 << 20
    """About how many bytes one `read` should ask for."""

    read_parallelism: int = 1
    """How many reads of one blob should run at once."""

    def check(self) -> None:  # noqa: B027
        """Called first. Create what the store needs, and refuse a set-up that could lose blobs."""

    @abstractmethod
    def create(self, key: str, size: int | None) -> Writer:
        """Start a blob of about `size` bytes, if known. A failed write may start over under its key."""

    @abstractmethod
    def read(self, key: str, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, where `start < end`; fewer only if the blob has fewer.

        Raise `BlobMissingError` only if the store says that the key is absent.
        """

    def read_at_once(self, key: str, start: int, end: int) -> bytes:
        """As much of what `read` gives as can be had with no wait, which saves a thread. Never raises."""
        return b""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> Collection[str]:
        """Remove up to 1,000 blobs, whole or partial. Return the keys that are now surely absent."""

    def discard_unfinished(self, keys: Sequence[str]) -> None:  # noqa: B027
        """Remove what an unfinished write keeps where `delete` does not reach, such as S3's parts."""

    @abstractmethod
    def scan(self) -> Iterator[StoredObject]:
        """Everything in the store but the marker, foreign objects too, a page at a time, in any order."""

    @abstractmethod
    def read_marker(self) -> bytes | None:
        """The marker, or None if the store says that it has none."""

    @abstractmethod
    def write_marker(self, marker: bytes) -> None:
        """Replace the marker, atomically and durably."""

    def swap_marker(self, expected: bytes, marker: bytes) -> bool:
        """Replace the marker only if it is still `expected`. Override this if the store has a conditional write."""
        if unchanged := self.read_marker() == expected:
            self.write_marker(marker)
        return unchanged

    def close(self) -> None:  # noqa: B027
        """Free connections."""
