"""The blocking transport."""

import contextvars
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import urllib3

from coatcheck.client.transport import Chunk, Job, Request, network_error, run_blocking, tls_context
from coatcheck.units import MIB

T = TypeVar("T")
_FAILURES = (urllib3.exceptions.HTTPError, OSError)
_NO_RETRIES = urllib3.Retry(False, redirect=False)


class Urllib3Transport:
    blocking = True

    def __init__(self, ca_bundle: str | None) -> None:
        self._ca_bundle = ca_bundle
        self._pools: dict[tuple[int, str], urllib3.HTTPConnectionPool] = {}

    async def send(self, request: Request) -> "_Response":
        try:
            raw = self._pool(request.origin).urlopen(
                request.method,
                request.target,
                body=_chunks(request.body) if callable(request.body) else request.body,  # type: ignore[arg-type]
                headers=request.headers,
                timeout=request.timeout,
                retries=_NO_RETRIES,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
            )
        except _FAILURES as error:
            raise network_error(request.origin, error) from error
        return _Response(raw, request.origin)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def gather(self, jobs: Sequence[Job[T]], limit: int) -> list[T]:
        if len(jobs) <= 1:
            return [await job() for job in jobs]
        from concurrent.futures import ThreadPoolExecutor

        context = contextvars.copy_context()
        # A pool for each batch, as threads that are kept do not survive a fork.
        with ThreadPoolExecutor(limit, "coatcheck") as pool:
            return list(pool.map(lambda job: context.copy().run(run_blocking, job()), jobs))

    async def close(self) -> None:
        pools, self._pools = self._pools, {}
        for (owner, _), pool in pools.items():
            if owner == os.getpid():
                pool.close()

    def _pool(self, origin: str) -> urllib3.HTTPConnectionPool:
        # After a fork the parent's sockets and locks are left alone.
        key = (os.getpid(), origin)
        if (pool := self._pools.get(key)) is None:
            tls = {"ssl_context": tls_context(self._ca_bundle)} if origin.startswith("https:") else {}
            pool = self._pools.setdefault(key, urllib3.connection_from_url(origin, maxsize=64, **tls))
        return pool


class _Response:
    def __init__(self, raw: urllib3.BaseHTTPResponse, origin: str) -> None:
        self._raw, self._origin = raw, origin
        self.status = raw.status
        self.headers: Mapping[str, str] = raw.headers

    async def read(self) -> bytes:
        try:
            return b"" if self._raw.length_remaining == 0 and self._raw.closed else self._raw.read(MIB)
        except _FAILURES as error:
            raise network_error(self._origin, error) from error

    def close(self) -> None:
        self._raw.close()
        self._raw.release_conn()


def _chunks(pull: Callable[[], Awaitable[Chunk]]) -> Iterator[Chunk]:
    async def next_chunk() -> Chunk:
        return await pull()

    while chunk := run_blocking(next_chunk()):
        yield chunk
