"""Files on one disk, read and written through the page cache or past it, whichever is cheaper.

Filling the page cache costs more CPU than all else that is done to a large payload, and pushes the catalog out
of memory. So whole megabytes go past it, for as long as the disk is quick enough to read them again.
"""

import errno
import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from coatcheck.units import MIB

_DIRECT: int = getattr(os, "O_DIRECT", 0)  # both are Linux's
_NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)
_SLOWEST_MEBIBYTE = 0.002
_SLOW_IN_A_ROW = 16
_PAUSE = 300
_MOST_SPARE_BUFFERS = 4


class Disk:
    def __init__(self) -> None:
        self._can_refuse_to_wait = bool(_NO_WAIT)
        self._direct_from = 0 if _DIRECT else float("inf")
        self._slow = 0
        self._buffers: list[memoryview] = []

    def read(self, descriptor: int, start: int, end: int) -> bytes:
        if self._goes_past_cache(start, end - start):
            pieces = []
            with self._direct(descriptor, end - start) as buffer:
                for offset in range(start, end, MIB):
                    pieces.append(bytes(buffer[: os.preadv(descriptor, [buffer], offset)]))
                    if len(pieces[-1]) < MIB:
                        break
                return b"".join(pieces)
        return os.pread(descriptor, end - start, start)

    def write(self, descriptor: int, start: int, data: bytes) -> None:
        rest = memoryview(data)
        if len(data) == MIB and self._goes_past_cache(start, MIB):
            with self._direct(descriptor, MIB) as buffer:
                buffer[:] = data
                rest = rest[os.pwrite(descriptor, buffer, start) :]
        while rest:
            rest = rest[os.pwrite(descriptor, rest, start + len(data) - len(rest)) :]

    def read_at_once(self, path: str, start: int, end: int) -> bytes:
        """The bytes, if all of them are in the page cache, and otherwise none."""
        if not self._can_refuse_to_wait:
            return b""
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                whole = os.preadv(descriptor, [buffer := bytearray(end - start)], start, _NO_WAIT) == len(buffer)
            finally:
                os.close(descriptor)
        except (OSError, NotImplementedError) as error:
            # As on NFS, where even opening a file may hang.
            self._can_refuse_to_wait = getattr(error, "errno", errno.EOPNOTSUPP) != errno.EOPNOTSUPP
            return b""
        return bytes(buffer) if whole else b""

    def _goes_past_cache(self, start: int, size: int) -> bool:
        return start % MIB == size % MIB == 0 and time.monotonic() >= self._direct_from

    @contextmanager
    def _direct(self, descriptor: int, size: int) -> Iterator[memoryview]:
        """An aligned buffer. If the file system refuses direct I/O, the block just ends."""
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer, spare = _two_buffers()
            self._buffers.append(spare)
        started = time.monotonic()
        try:
            with suppress(OSError):  # it then stays buffered
                fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT)
            yield buffer
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            if len(self._buffers) < _MOST_SPARE_BUFFERS:
                self._buffers.append(buffer)
            self._note_speed((time.monotonic() - started) * MIB / size)

    def _note_speed(self, seconds_a_mebibyte: float) -> None:
        self._slow = self._slow + 1 if seconds_a_mebibyte > _SLOWEST_MEBIBYTE else 0
        if self._slow >= _SLOW_IN_A_ROW:
            self._slow, self._direct_from = 0, time.monotonic() + _PAUSE


def _two_buffers() -> tuple[memoryview, memoryview]:
    """The halves of a huge page. A disk fills one a third sooner than 256 scattered pages."""
    memory = mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:MIB], memoryview(memory)[MIB:]
