"""The asyncio transport."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from coatcheck.client.transport import Chunk, Job, Request, network_error, tls_context
from coatcheck.units import MIB

T = TypeVar("T")
_FAILURES = (aiohttp.ClientError, OSError)
_NO_TIMEOUT = aiohttp.ClientTimeout()


class AiohttpTransport:
    blocking = False

    def __init__(self, ca_bundle: str | None) -> None:
        self._ca_bundle = ca_bundle
        self._sessions: dict[tuple[int, asyncio.AbstractEventLoop], aiohttp.ClientSession] = {}

    async def send(self, request: Request) -> "_Response":
        try:
            # aiohttp has no timeout for a write that stalls, and sets the one for reads anew at every packet.
            async with _Deadline(request.timeout) as deadline:
                raw = await self._session(request.origin).request(
                    request.method,
                    URL(request.origin + request.target, encoded=True),
                    data=_chunks(request.body, deadline) if callable(request.body) else request.body,
                    headers=request.headers,
                    timeout=_NO_TIMEOUT,
                    allow_redirects=False,
                )
        except _FAILURES as error:
            raise network_error(request.origin, error) from error
        return _Response(raw, request)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def gather(self, jobs: Sequence[Job[T]], limit: int) -> list[T]:
        if len(jobs) <= 1:
            return [await job() for job in jobs]
        results: dict[int, T] = {}
        waiting = enumerate(jobs)

        async def work() -> None:
            for index, job in waiting:
                results[index] = await job()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(limit, len(jobs))):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(len(jobs))]

    async def close(self) -> None:
        if session := self._sessions.pop((os.getpid(), asyncio.get_running_loop()), None):
            await session.close()

    def _session(self, origin: str) -> aiohttp.ClientSession:
        # A session belongs to one loop in one process.
        key = (os.getpid(), asyncio.get_running_loop())
        if (session := self._sessions.get(key)) is None:
            for ended in [other for other in list(self._sessions) if other[1].is_closed()]:
                self._sessions.pop(ended, None)
            tls = tls_context(self._ca_bundle) if origin.startswith("https:") else True
            session = self._sessions[key] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls, limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                read_bufsize=MIB,
            )
        return session


class _Response:
    def __init__(self, raw: aiohttp.ClientResponse, request: Request) -> None:
        self._raw, self._origin, self._timeout = raw, request.origin, request.timeout
        self.status = raw.status
        self.headers: Mapping[str, str] = raw.headers

    async def read(self) -> bytes:
        try:
            if (chunk := self._raw.content.read_nowait()) or self._raw.content.at_eof():
                return chunk
            async with asyncio.timeout(self._timeout):
                return await self._raw.content.readany()
        except _FAILURES as error:
            raise network_error(self._origin, error) from error

    def close(self) -> None:
        self._raw.release()


class _Deadline:
    """A timeout that an upload pushes back while it makes progress."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(seconds)
        self._running = True

    async def __aenter__(self) -> "_Deadline":
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._running = False
        await self._timeout.__aexit__(*error)

    def restart(self, paused: bool = False) -> None:
        if self._running and not self._timeout.expired():
            self._timeout.reschedule(None if paused else asyncio.get_running_loop().time() + self._seconds)


async def _chunks(pull: Callable[[], Awaitable[Chunk]], deadline: _Deadline) -> AsyncIterator[Chunk]:
    while True:
        deadline.restart(paused=True)  # a slow source is not the network's fault
        chunk = await pull()
        deadline.restart()
        if not chunk:
            return
        yield chunk
