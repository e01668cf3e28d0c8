"""Fetching one reference: ranges, resuming after a cut, and verification."""

import hashlib
import io
from collections.abc import Awaitable, Callable
from contextlib import closing

from coatcheck.client.buffers import buffer_of
from coatcheck.client.session import Session
from coatcheck.client.transport import Response
from coatcheck.errors import CorruptError, DigestMismatchError, UnavailableError, UnexpectedReplyError
from coatcheck.names import repr_digest
from coatcheck.payloads import RefPayload

Sink = Callable[[bytes], Awaitable[None]]


class Transfer:
    """Checks SHA-256 when the last byte arrives, provided that every earlier one has been seen."""

    def __init__(self, session: Session, tenant: str | None, reference: RefPayload) -> None:
        self._session, self._tenant, self.reference = session, tenant, reference
        self._hash, self._hashed = hashlib.sha256(), 0

    async def read(self, start: int, end: int) -> bytes:
        buffer = io.BytesIO()

        async def collect(chunk: bytes) -> None:
            nonlocal buffer
            if len(chunk) == end - start:
                buffer = io.BytesIO(chunk)  # not copied
                return
            if not buffer.tell():
                buffer = buffer_of(end - start)  # only now that the service has confirmed the size
            buffer.write(chunk)

        await self.stream(start, end, collect)
        return buffer.getvalue()

    async def stream(self, start: int, end: int, sink: Sink) -> None:
        position = start
        connection, size = self._session.connection, self.reference.size

        async def attempt() -> None:
            nonlocal position
            headers = {} if (position, end) == (0, size) else {"Range": f"bytes={position}-{end - 1}"}
            path = f"/v1/payloads/{self.reference.digest}"
            with closing(await connection.open("GET", path, {"tenant": self._tenant}, headers)) as response:
                self._check_headers(response, position, end)
                while chunk := await response.read():
                    self._verify(position, chunk)
                    await sink(chunk)
                    position += len(chunk)
            if position != end:
                raise UnavailableError(f"the transfer broke off after {position} of {size} bytes")

        await connection.retrying(attempt, progress=lambda: position)
        self._verify(position, b"")

    def _check_headers(self, response: Response, start: int, end: int) -> None:
        digest, size = self.reference.digest, self.reference.size
        if response.headers.get("Repr-Digest") != repr_digest(digest):
            raise UnexpectedReplyError(f"the reply for {digest} lacks its Repr-Digest: check the URL and proxy")
        if response.status == 206:
            served, _, stored = response.headers.get("Content-Range", "").partition("/")
        else:
            served, stored = f"bytes 0-{size - 1}", response.headers.get("Content-Length", str(size))
        if stored != str(size):
            raise DigestMismatchError(f"the envelope says {size} bytes, and {digest} has {stored}")
        if served != f"bytes {start}-{end - 1}":
            raise UnexpectedReplyError("a proxy on the way does not pass ranges on")

    def _verify(self, position: int, chunk: bytes) -> None:
        size = self.reference.size
        if position <= self._hashed < position + len(chunk):
            self._hash.update(memoryview(chunk)[self._hashed - position :])
            self._hashed = position + len(chunk)
        if self._hashed >= size and f"sha256:{self._hash.hexdigest()}" != self.reference.digest:
            raise CorruptError(f"the bytes that arrived do not hash to {self.reference.digest}")
