"""A blob's frames, each checked before it is given out. Reads keep nothing open, so they can be dropped."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future
from functools import partial

from coatcheck_app.blobs.frames import FRAME_SIZE, DamagedFrameError, FrameTable
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog.payloads import Blob


class BlobReader:
    """Raises `BlobMissingError` or `DamagedFrameError` where the bytes are not what was written."""

    def __init__(self, site: Site, blob: Blob, keyring: Keyring, prefetcher: Executor, use_cache: bool) -> None:
        self._site, self._key, self._prefetcher = site, blob.blob_key, prefetcher
        self._table = FrameTable(blob.frames)
        self._cipher = keyring.cipher(blob.data_key_id, blob.blob_key)
        cache = site.cache
        self._cache = cache if use_cache and cache and blob.stored_size <= cache.largest_blob else None

    def frames(self, first: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        stop = len(self._table) if stop is None else stop
        while first < stop and (cached := self._cached(range(first, first + 1))):
            yield self._table.decode(first, cached[0], self._cipher)
            first += 1
        step = max(self._site.store.read_size // FRAME_SIZE, 1)
        windows = (range(start, min(start + step, stop)) for start in range(first, stop, step))
        ahead = stop - first > step and self._site.store.remote
        for window, frames in self._prefetched(windows) if ahead else map(self._read, windows):
            yield from frames
            if len(frames) < len(window):
                raise DamagedFrameError(f"frame {window.start + len(frames)} fails its checksum")

    def frame_at_once(self, index: int) -> bytes:
        """The frame if it is sound and in memory, and otherwise nothing."""
        source = self._cache or self._site.store
        stored = source.read_at_once(self._key, self._table.offset(index), self._table.offset(index + 1))
        pieces = self._table.split(range(index, index + 1), stored)
        return self._table.decode(index, pieces[0], self._cipher) if pieces else b""

    def _prefetched(self, windows: Iterator[range]) -> Iterator[tuple[range, list[bytes]]]:
        pending: deque[Future[tuple[range, list[bytes]]]] = deque()
        slots = self._site.read_ahead

        def top_up() -> None:
            while len(pending) < self._site.store.read_parallelism and slots.acquire(blocking=False):
                if (window := next(windows, None)) is None:
                    slots.release()
                    break
                pending.append(self._prefetcher.submit(self._read, window))

        try:
            top_up()
            while True:
                if pending:
                    ready = pending[0].result()
                    pending.popleft()
                    slots.release()
                elif window := next(windows, None):
                    ready = self._read(window)
                else:
                    return
                top_up()
                yield ready
        finally:
            for read in pending:
                read.cancel()
                slots.release()

    def _read(self, window: range) -> tuple[range, list[bytes]]:
        """The window's frames, up to the first that is damaged."""
        pieces = self._stored(window)
        return window, [
            self._table.decode(index, piece, self._cipher) for index, piece in enumerate(pieces, window.start)
        ]

    def _stored(self, window: range) -> list[bytes]:
        start, end = self._table.offset(window.start), self._table.offset(window.stop)
        fetch = partial(self._site.call, partial(self._site.store.read, self._key, start, end))
        if self._cache is None:
            return self._table.split(window, fetch())
        with self._cache.fetching(self._key, start):
            if len(pieces := self._cached(window)) == len(window):
                return pieces
            self._cache.write(self._key, start, stored := fetch())
            return self._table.split(window, stored)

    def _cached(self, window: range) -> list[bytes]:
        start, end = self._table.offset(window.start), self._table.offset(window.stop)
        return self._table.split(window, self._cache.read(self._key, start, end)) if self._cache else []
