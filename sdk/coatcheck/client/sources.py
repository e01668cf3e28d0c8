"""Whatever `put` is given, as a stream of chunks that is hashed on its way out."""

import hashlib
import inspect
import io
import os
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

from coatcheck.client.positions import begin_reading, not_rewound, position_of, unread
from coatcheck.client.transport import Chunk, Transport
from coatcheck.errors import InvalidRequestError
from coatcheck.names import digest_of
from coatcheck.units import MIB

Source = Chunk | str | os.PathLike[str] | IO[bytes] | io.IOBase | Iterable[Chunk] | AsyncIterable[Chunk]
Progress = Callable[[int], None]
_Pull = Callable[[], Awaitable[Chunk]]

SMALL = MIB
"""A source up to this size is read whole, so it can be sent again whatever it is."""


class Body:
    def __init__(self, start: Callable[[], _Pull], size: int | None, repeatable: bool, known_digest: str | None = None):
        self._start, self.size, self._repeatable = start, size, repeatable
        self.known_digest = known_digest
        self._head: list[Chunk] = []
        self.failure: Exception | None = None
        """The source's own error, which a transport would pass off as the network's."""
        self.progress: Progress | None = None
        self._past_head = False
        self._unhashed: Chunk = b""
        self._pull = start()
        self._begin()

    async def whole_if_small(self) -> bytes | None:
        if self.size is not None and self.size > SMALL:
            return None
        while chunk := await self._pull():
            self._head.append(chunk)
            if sum(map(len, self._head)) > SMALL:
                return None
        whole = b"".join(self._head)
        self.size, self.known_digest = len(whole), self.known_digest or digest_of(whole)
        return whole

    @property
    def can_restart(self) -> bool:
        return self._repeatable or not self._past_head

    def restart(self) -> None:
        if self._past_head:
            self._head, self._pull, self._past_head = [], self._start(), False
        self._begin()

    async def read(self) -> Chunk:
        self._hash_last_sent()
        try:
            chunk = next(self._unsent_head, None)
            if chunk is None:
                self._past_head = True
                chunk = await self._pull()
            if self.known_digest is None:
                self._unhashed = chunk
            self.sent += len(chunk)
            self.finished = not chunk or self.sent == self.size
            if self.progress:
                self.progress(self.sent)
        except Exception as error:
            self.failure = error
            raise
        return chunk

    @property
    def digest(self) -> str:
        self._hash_last_sent()
        return self.known_digest or "sha256:" + self._hash.hexdigest()

    def _hash_last_sent(self) -> None:
        """Only now, so that the service works on a chunk while we hash it."""
        self._hash.update(self._unhashed)
        self._unhashed = b""

    def _begin(self) -> None:
        self._unsent_head = iter(self._head)
        self._hash, self.sent, self.finished = hashlib.sha256(), 0, False
        self._unhashed = b""


async def body_of(source: Source, transport: Transport, cleanup: ExitStack) -> Body:
    if isinstance(source, str):
        source = utf8(source)
    if isinstance(source, os.PathLike):
        source = cleanup.enter_context(open(source, "rb"))  # noqa: SIM115, ASYNC230
    if isinstance(source, bytes | bytearray | memoryview):
        return from_memory(memoryview(source))
    if isinstance(source, io.TextIOBase):
        raise InvalidRequestError("open the file in binary mode ('rb'), so that no byte is changed")
    if hasattr(source, "read") and not isinstance(source, AsyncIterable):
        return _from_file(source, transport)
    if isinstance(source, AsyncIterable):
        return await _from_async_iterable(source)
    if isinstance(source, Iterable) and not isinstance(source, Mapping | set | frozenset):
        return _from_iterator(iter(unread(source)), transport)
    raise InvalidRequestError(
        f"put takes bytes, str, a Path, a file or an iterator of bytes, not {type(source).__name__}; "
        "wrap takes other values"
    )


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: {error.reason}, at index {error.start}") from None


def from_memory(view: memoryview, digest: str | None = None) -> Body:
    flat = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())

    def start() -> _Pull:
        offsets = iter(range(0, len(flat), MIB))

        async def pull() -> Chunk:
            offset = next(offsets, len(flat))
            return flat[offset : offset + MIB]

        return pull

    return Body(start, len(flat), repeatable=True, known_digest=digest)


def _from_file(file: Any, transport: Transport) -> Body:
    if hasattr(file, "readable") and not file.readable():
        raise InvalidRequestError("the file is open only for writing: close it, and give its Path")
    is_open = not getattr(file, "closed", False)  # an HTTP response closes itself at its end
    terminal = is_open and hasattr(file, "isatty") and file.isatty()
    position = None if terminal else position_of(file)  # on macOS a terminal has one, which means nothing
    try:
        size = file.seek(0, os.SEEK_END) - position if position is not None and _seeks_freely(file) else 0
    except (AttributeError, OSError):
        size = 0
    if size <= 0:  # a pipe, or one of those files under /proc that claim to be empty
        if position is None and not terminal:
            begin_reading(file)
        return _from_iterator(_chunks_of(file, terminal), transport, position)
    modified = _modified(file)

    def start() -> _Pull:
        file.seek(position)
        left = size

        def read_next() -> Chunk:
            nonlocal left
            if not left:
                return b""
            chunk = _checked(file.read(min(MIB, left)))
            left -= len(chunk)
            # Told before the last byte leaves, so the service never sees a whole body.
            if not chunk or (not left and (file.read(1) or _modified(file) != modified)):
                raise InvalidRequestError("the file changed while it was being read")
            return chunk

        return lambda: transport.offload(read_next)

    return Body(start, size, repeatable=True)


def _chunks_of(file: Any, terminal: bool) -> Iterator[Any]:
    read = getattr(file, "read1", file.read)
    # A non-blocking file's `read1` also gives nothing while it waits for data. Its `read` then gives None.
    while (chunk := read(MIB) or (b"" if terminal else file.read(1))) != b"":
        if chunk is None:
            raise InvalidRequestError("the file is non-blocking, and has no data ready: make it blocking")
        yield chunk


def _seeks_freely(file: Any) -> bool:
    # A decompressing file says that it seeks even over a pipe, where finding its end would consume it.
    inner = getattr(file, "fileobj", None)
    return bool(file.seekable()) and (inner is None or _seeks_freely(inner))


def _modified(file: Any) -> int | None:
    return os.fstat(file.fileno()).st_mtime_ns if isinstance(getattr(file, "raw", file), io.FileIO) else None


def _from_iterator(chunks: Iterator[Any], transport: Transport, position: int | None = None) -> Body:
    def read_next() -> Chunk:
        batch = _Batch()
        for chunk in chunks:
            if batch.add(chunk):
                break
        return batch.data

    begin_reading(chunks)
    return _streamed(lambda: transport.offload(read_next), position)


async def _from_async_iterable(source: AsyncIterable[Any]) -> Body:
    async def pull() -> Chunk:
        batch = _Batch()
        async for chunk in chunks:
            if batch.add(chunk):
                break
        return batch.data

    if inspect.isawaitable(position := position_of(source)):
        try:
            position = await position
        except OSError:
            position = None
    chunks = aiter(source)
    if position is None:
        begin_reading(chunks)
    return _streamed(pull, position)


def _streamed(pull: _Pull, position: int | None) -> Body:
    """A file that is past its start must have something left."""

    async def checked_pull() -> Chunk:
        nonlocal position
        if not (chunk := await pull()) and position:
            raise not_rewound(position)
        position = None
        return chunk

    return Body(lambda: checked_pull, None, repeatable=False)


class _Batch:
    """Joins small chunks, but lets a slow source's go before the service's idle deadline."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._due = time.monotonic() + 1

    def add(self, chunk: Any) -> bool:
        self.data += _checked(chunk)
        return len(self.data) >= MIB or (bool(self.data) and time.monotonic() > self._due)


def _checked(chunk: Any) -> Chunk:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        advice = ": open a file in binary mode ('rb'), and encode other text" if isinstance(chunk, str) else ""
        raise InvalidRequestError(f"the source gave {type(chunk).__name__}, not bytes{advice}")
    return chunk
