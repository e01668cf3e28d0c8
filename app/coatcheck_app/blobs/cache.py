"""A bounded copy of remote blobs on local disk, shared by the workers of one machine.

Each blob is a sparse file of its stored bytes, so an encrypted store's cache holds ciphertext. Frames are
checked like any others, so nothing here is synced or locked: a hole or a torn write is only a miss.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from coatcheck.units import MIB
from coatcheck_stores import BLOB_KEY
from coatcheck_stores.disk import Disk

_BLOCK = 4096
_ROOM_FOR_OTHERS = 256 * MIB
_FRAMES_KEPT_BACK = 4


class ReadCache:
    def __init__(self, folder: Path, size: int, max_age: float, workers: int) -> None:
        self._folder, self._max_age = folder, max_age
        self.largest_blob = size // 8
        # A trim leaves a quarter free, and each worker trims again before it has filled its share of that.
        self._trimmed_size, self._allowance = size * 3 // 4, size // 4 // workers
        self._added = 0
        self._disk = Disk()
        self._accounting, self._trimming = threading.Lock(), threading.Lock()
        self._fetches: WeakValueDictionary[tuple[str, int], threading.Lock] = WeakValueDictionary()

    def read(self, key: str, start: int, end: int) -> bytes:
        with suppress(OSError), self._opened(key, os.O_RDONLY) as descriptor:
            os.utime(descriptor)
            return self._disk.read(descriptor, start, end)
        return b""

    def read_at_once(self, key: str, start: int, end: int) -> bytes:
        if found := self._disk.read_at_once(path := f"{self._folder}/{key}", start, end):
            with suppress(OSError):
                os.utime(path)
        return found

    def write(self, key: str, start: int, data: bytes) -> None:
        if not self._make_room(len(data) + _BLOCK):
            return
        with suppress(OSError):
            disk = os.statvfs(self._folder)
            if disk.f_bavail * disk.f_frsize > _ROOM_FOR_OTHERS:
                with self._opened(key, os.O_WRONLY | os.O_CREAT) as descriptor:
                    self._disk.write(descriptor, start, data)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            with suppress(OSError):
                os.unlink(f"{self._folder}/{key}")

    def fetching(self, key: str, start: int) -> threading.Lock:
        """Held while a range is fetched, so that readers who come together cost one fetch."""
        with self._accounting:
            return self._fetches.setdefault((key, start), threading.Lock())

    def trim(self) -> None:
        """Drop what has not been read for a while."""
        with self._trimming:
            self._trim()

    def keys(self) -> list[str]:
        with suppress(OSError):
            return list(filter(BLOB_KEY.fullmatch, os.listdir(self._folder)))
        return []

    def _make_room(self, size: int) -> bool:
        # A trim walks the whole folder. Other writers skip the cache rather than wait for that.
        if self._added + size > self._allowance >= size and self._trimming.acquire(blocking=False):
            try:
                self._trim()
            finally:
                self._trimming.release()
        with self._accounting:
            if fits := self._added + size <= self._allowance:
                self._added += size
            return fits

    def _trim(self) -> None:
        counted = self._added
        files = []
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.scandir(self._folder) as entries:
                for entry in filter(lambda entry: BLOB_KEY.fullmatch(entry.name), entries):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append((status.st_mtime, status.st_blocks * 512, entry.name))
        kept, oldest = 0, time.time() - self._max_age
        for used_at, size, key in sorted(files, reverse=True):
            kept += size
            if kept > self._trimmed_size or used_at < oldest:
                self.drop([key])
        with self._accounting:
            self._added -= counted

    @contextmanager
    def _opened(self, key: str, flags: int) -> Iterator[int]:
        descriptor = os.open(f"{self._folder}/{key}", flags, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


class CacheFiller:
    """Caches a new blob. Its last frames are written while the store commits, when the caller would only wait."""

    def __init__(self, cache: ReadCache, key: str, threads: Executor) -> None:
        self._cache, self._key, self._threads = cache, key, threads
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._size = 0

    def add(self, stored: bytes) -> None:
        if self._size > self._cache.largest_blob:
            return
        self._waiting.append((self._size, stored))
        self._size += len(stored)
        if self._size > self._cache.largest_blob:
            self._waiting.clear()
            self._cache.drop([self._key])
        self._write(leaving=_FRAMES_KEPT_BACK)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        writing = self._threads.submit(self._write, leaving=0)
        try:
            yield
        finally:  # nothing may be written after an abandoned blob has been dropped
            if writing.cancel():  # the threads are busy
                self._write(leaving=0)
            else:
                writing.result()

    def _write(self, leaving: int) -> None:
        while len(self._waiting) > leaving:
            self._cache.write(self._key, *self._waiting.popleft())
