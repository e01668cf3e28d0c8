"""Blobs as numbered chunks of one size, for stores whose values must stay small.

Chunks do not depend on how the writes were cut, so a restarted or late write changes nothing.
"""

from collections.abc import Callable, Mapping

from coatcheck.units import KIB
from coatcheck_stores.errors import StoreUnavailableError, repeatable_when_full
from coatcheck_stores.interface import Writer

# Part of the stored format. Just under a size class of Redis's allocator, which would add a quarter.
CHUNK_SIZE = 256 * KIB - 64
_CHUNKS_PER_SAVE = 16

Chunks = Mapping[int, bytes | memoryview]


class ChunkWriter(Writer):
    """`save` stores chunks durably. `count` says how many chunks the blob has in the store."""

    def __init__(self, save: Callable[[Chunks], None], count: Callable[[], int]) -> None:
        self._save, self._count = save, count
        self._pending: list[bytes] = []
        self._pending_size = self._saved = 0

    def write(self, data: bytes) -> None:
        if (size := self._pending_size + len(data)) > _CHUNKS_PER_SAVE * CHUNK_SIZE:
            self._save_pending((size - 1) // CHUNK_SIZE, data)
        else:
            self._pending.append(data)
            self._pending_size = size

    def commit(self) -> None:
        saved_earlier = self._saved
        # An empty blob is one empty chunk.
        self._save_pending(max(1, -(-self._pending_size // CHUNK_SIZE)))
        if saved_earlier and self._count() != self._saved:
            raise StoreUnavailableError("the store lost part of the blob while it was being written")

    def abort(self) -> None:
        self._pending = []

    def _save_pending(self, count: int, more: bytes = b"") -> None:
        data = memoryview(b"".join([*self._pending, more]))
        with repeatable_when_full():
            self._save({self._saved + n: data[n * CHUNK_SIZE : (n + 1) * CHUNK_SIZE] for n in range(count)})
        rest = bytes(data[count * CHUNK_SIZE :])
        self._pending, self._pending_size = [rest], len(rest)
        self._saved += count


def chunk_numbers(start: int, end: int) -> range:
    return range(start // CHUNK_SIZE, (end - 1) // CHUNK_SIZE + 1)


def join_chunks(chunks: Chunks, start: int, end: int) -> bytes:
    """The bytes from `start` to `end`, or to the first gap: what follows a gap would be shifted."""
    pieces = []
    for number in chunk_numbers(start, end):
        chunk = memoryview(chunks.get(number, b""))
        offset = number * CHUNK_SIZE
        pieces.append(chunk[max(start - offset, 0) : min(end - offset, CHUNK_SIZE)])
        if len(chunk) != CHUNK_SIZE:
            break
    return b"".join(pieces)
