"""`file:///folder`: one plain file a blob, in subfolders named for the key's last two digits."""

import errno
import fcntl
import io
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

from coatcheck.durable import make_folder, replacing, sync_file, sync_folder
from coatcheck.units import MIB, parse_size
from coatcheck_stores.disk import Disk
from coatcheck_stores.errors import (
    BlobMissingError,
    StoreConfigError,
    StoreDeniedError,
    StoreFullError,
    StoreUnavailableError,
    repeatable_when_full,
)
from coatcheck_stores.interface import MARKER_NAME, Store, StoredObject, Writer
from coatcheck_stores.urls import url_options

_WRITE_BACK_EVERY = 2 * MIB
_LOCK_TIMEOUT = 5


class FileStore(Store):
    remote = False

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.netloc not in ("", "localhost") or not parts.path:
            raise StoreConfigError("a file store's URL has an absolute path, as in file:///var/lib/blobs")
        self._root = Path(unquote(parts.path))
        try:
            # Room for a catalog on the same disk, which must commit for anything to be deleted.
            self._min_free = parse_size(url_options(url, "min_free").get("min_free", "64MiB"))
        except ValueError as error:
            raise StoreConfigError(f"min_free: {error}") from None
        self._folders: dict[str, _Folder] = {}
        self._disk = Disk()

    def check(self) -> None:
        with _classified():
            if not self._root.is_dir():
                make_folder(self._root)

    def create(self, key: str, size: int | None) -> Writer:
        path = self._folder_of(key)
        with _classified():
            if folder := self._folders.get(path):
                try:
                    return self._create_in(folder, key, size)
                except FileNotFoundError:  # an empty folder may have been tidied away
                    self._folders.pop(path, None)
            # An unmounted disk leaves an empty folder, and what we wrote there would be hidden later.
            (self._root / MARKER_NAME).stat()
            make_folder(Path(path))
            return self._create_in(self._folders.setdefault(path, _Folder(path)), key, size)

    def read(self, key: str, start: int, end: int) -> bytes:
        with _classified():
            try:
                descriptor = os.open(f"{self._folder_of(key)}/{key}", os.O_RDONLY)
            except FileNotFoundError:
                raise BlobMissingError(key) from None
            try:
                return self._disk.read(descriptor, start, end)
            finally:
                os.close(descriptor)

    def read_at_once(self, key: str, start: int, end: int) -> bytes:
        return self._disk.read_at_once(f"{self._folder_of(key)}/{key}", start, end)

    def delete(self, keys: Sequence[str]) -> Collection[str]:
        absent = []
        for key in keys:
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._folder_of(key)}/{key}")
                absent.append(key)
        with _classified():
            for folder in {self._folder_of(key) for key in absent}:
                with suppress(FileNotFoundError):
                    sync_folder(folder)
        return absent

    def scan(self) -> Iterator[StoredObject]:
        with _classified():
            yield from self._scan(str(self._root))

    def read_marker(self) -> bytes | None:
        with _classified(), suppress(FileNotFoundError):
            return (self._root / MARKER_NAME).read_bytes()
        return None

    def write_marker(self, marker: bytes) -> None:
        with _classified(), replacing(self._root / MARKER_NAME) as file:
            file.write(marker)

    def swap_marker(self, expected: bytes, marker: bytes) -> bool:
        with _classified(), _locked(self._root):
            return super().swap_marker(expected, marker)

    def _create_in(self, folder: "_Folder", key: str, size: int | None) -> Writer:
        _require_room(folder.path, (size or 0) + self._min_free)
        return _FileWriter(self._disk, folder, key, self._min_free)

    def _folder_of(self, key: str) -> str:
        return f"{self._root}/{key[-2:]}"

    def _scan(self, folder: str) -> Iterator[StoredObject]:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == "lost+found" or MARKER_NAME in entry.name:
                    continue
                if entry.is_dir():
                    yield from self._scan(entry.path)
                    continue
                in_place = folder == self._folder_of(entry.name)
                key = entry.name if in_place else f"./{os.path.relpath(entry.path, self._root)}"
                with suppress(FileNotFoundError):
                    yield StoredObject(key, entry.stat().st_size)


class _Folder:
    """A sync that began after a file was made covers its name, so writers who come together share one."""

    def __init__(self, path: str) -> None:
        self.path, self.tick = path, count(1).__next__
        self._synced_at = 0

    def sync_since(self, made_at: int) -> None:
        if self._synced_at < made_at:
            began_at = self.tick()
            sync_folder(self.path)
            self._synced_at = max(self._synced_at, began_at)


class _FileWriter(Writer):
    """Writes under the final name: the catalog, not a rename, decides when a blob exists."""

    def __init__(self, disk: Disk, folder: _Folder, key: str, min_free: int) -> None:
        self._disk, self._folder, self._min_free = disk, folder, min_free
        descriptor = os.open(f"{folder.path}/{key}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._file = io.FileIO(descriptor, "w")
        self._made_at = folder.tick()
        self._written = self._written_back = 0

    def write(self, data: bytes) -> None:
        with repeatable_when_full(), _classified():
            if write_back := self._written + len(data) - self._written_back >= _WRITE_BACK_EVERY:
                _require_room(self._folder.path, len(data) + self._min_free)
            self._disk.write(self._file.fileno(), self._written, data)
            self._written += len(data)
        if write_back:
            with _classified():
                self._start_write_back()

    def commit(self) -> None:
        with _classified(), self._file:
            sync_file(self._file.fileno())
            self._folder.sync_since(self._made_at)

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _start_write_back(self) -> None:
        # On Linux this sends dirty pages to the disk without waiting, so the final sync is short.
        if hasattr(os, "posix_fadvise"):
            length = self._written - self._written_back
            os.posix_fadvise(self._file.fileno(), self._written_back, length, os.POSIX_FADV_DONTNEED)
        self._written_back = self._written


def _require_room(folder: str, needed: int) -> None:
    disk = os.statvfs(folder)
    if disk.f_blocks and (shortfall := needed - disk.f_bavail * disk.f_frsize) > 0:
        error = StoreFullError("the disk is full")
        error.shortfall = shortfall
        raise error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """It polls, so that a frozen process cannot keep the others waiting for ever."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_TIMEOUT
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise StoreUnavailableError("another process keeps the marker locked") from None
                time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise StoreDeniedError(str(error)) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise StoreFullError(error.strerror) from error
        raise StoreUnavailableError(str(error)) from error
