"""Requests to one service: its address and key, retries, and replies turned into errors."""

import os
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from pydantic import BaseModel

from coatcheck import jsontext
from coatcheck._version import __version__
from coatcheck.client.tracing import active_tracer, traced
from coatcheck.client.transport import Chunk, Request, Response, Transport
from coatcheck.errors import (
    BY_CODE,
    CoatcheckError,
    ConfigurationError,
    DeniedError,
    IncompleteBodyError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
    UnexpectedReplyError,
)
from coatcheck.local import DEFAULT_PORT, is_local, local_key, local_url
from coatcheck.payloads import JSON_TYPE

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Query = Mapping[str, Any]

_LONGEST_WAIT = 10.0
_PROXY_ERRORS: dict[int, type[CoatcheckError]] = {
    401: DeniedError,
    403: DeniedError,
    413: TooLargeError,
    **dict.fromkeys((408, 429, 500, 502, 503, 504), UnavailableError),
}


class _Endpoint(NamedTuple):
    url: str
    origin: str
    prefix: str
    headers: dict[str, str]

    def __repr__(self) -> str:
        return self.url  # without the key


class Connection:
    def __init__(self, transport: Transport, url: str | None, key: str | None, timeout: float, retries: int):
        self.transport = transport
        self._url = url or os.environ.get("COATCHECK_URL")
        self._key = key or os.environ.get("COATCHECK_KEY")
        self._timeout, self._retries = timeout, retries
        self._found: _Endpoint | None = None
        self.own_tenant: str | None = None

    @property
    def url(self) -> str:
        return (self._url or local_url() or f"http://127.0.0.1:{DEFAULT_PORT}").strip().rstrip("/")

    def _endpoint(self) -> _Endpoint:
        """Found at the first request, so a client that only wraps inline needs no service."""
        if self._found is None:
            self._found = self._find(self.url)
        elif not self._key and not is_local(self._found.url):  # its admin key must not go to the port's next owner
            if not is_local(url := self.url):
                raise UnavailableError("the local service has stopped")
            self._found = self._find(url)
        return self._found

    def _find(self, url: str) -> _Endpoint:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in parts.netloc or parts.query or parts.fragment:
            raise ConfigurationError("the service's URL must look like http://host:port or https://host/path")
        key = (self._key or local_key(url) or "").strip()
        if not key:
            raise UnauthenticatedError(f"no API key for {url}: set COATCHECK_KEY, or start a local service")
        if not re.fullmatch(r"[!-~]+", key):
            raise UnauthenticatedError("the API key has a space or a character that no key has")
        headers = {
            "Authorization": f"Bearer {key}",
            "Accept-Encoding": "identity",
            "User-Agent": f"coatcheck/{__version__}",
        }
        return _Endpoint(url, f"{parts.scheme}://{parts.netloc}", quote(parts.path, safe="/%"), headers)

    async def open(
        self,
        method: str,
        path: str,
        query: Query,
        headers: Mapping[str, str],
        body: bytes | Callable[[], Awaitable[Chunk]] | None = None,
        patience: float = 0,
    ) -> Response:
        """One attempt. Gives a 2xx response, which the caller closes."""
        _, origin, prefix, fixed_headers = self._endpoint()
        target = prefix + path + _query_string(query)
        request = Request(method, origin, target, {**fixed_headers, **headers}, body, self._timeout + patience)
        send, tracer = self.transport.send, active_tracer()
        response = await (send(request) if tracer is None else traced(tracer, send, request))
        if 200 <= response.status < 300:
            return response
        error = _error_in(response, await read_all(response), origin + prefix + path)
        if isinstance(error, DeniedError) and error.facts.get("tenant", "") == self.own_tenant:
            raise DeniedError(f"{error}, which the client works for")  # the set-up's fault, and no message's
        raise error

    async def call(self, model: type[Model], method: str, path: str, query: Query, body: bytes | None = None) -> Model:
        """A JSON call, with retries."""
        headers = {} if body is None else {"Content-Type": JSON_TYPE}

        async def attempt() -> bytes:
            return await read_all(await self.open(method, path, query, headers, body))

        return parse_reply(model, await self.retrying(attempt))

    async def retrying(
        self,
        attempt: Callable[[], Awaitable[T]],
        progress: Callable[[], int] = int,
        repeatable: Callable[[], bool] = lambda: True,
    ) -> T:
        """Repeat `attempt` after passing failures. The count starts over whenever `progress` moves."""
        failures, reached = 0, progress()
        while True:
            try:
                return await attempt()
            except (UnavailableError, IncompleteBodyError) as error:
                if progress() > reached:
                    failures, reached = 0, progress()
                if failures >= self._retries or not repeatable():
                    raise
                backoff = 0.05 * 3 ** min(failures, 8) * random.uniform(0.75, 1.25)
                wait = min(max(backoff, error.facts.get("retry_after", 0)), _LONGEST_WAIT)
            failures += 1
            await self.transport.sleep(wait)


async def read_all(response: Response) -> bytes:
    chunks = []
    with closing(response):
        while chunk := await response.read():
            chunks.append(chunk)
    return b"".join(chunks)


def parse_reply(model: type[Model], body: bytes) -> Model:
    try:
        return model.model_validate(jsontext.load(body))  # as an envelope in it would be read on its own
    except ValueError:
        raise UnexpectedReplyError("the reply is not coatcheck's; check the URL") from None


def _query_string(query: Query) -> str:
    pairs = [
        f"{name}={quote(str(value), safe='')}"
        for name, given in query.items()
        for value in (given if isinstance(given, list | tuple) else (given,))
        if value is not None and value is not False
    ]
    return "?" + "&".join(pairs) if pairs else ""


def _error_in(response: Response, body: bytes, url: str) -> CoatcheckError:
    problem: Any = None
    with suppress(ValueError):
        problem = jsontext.load(body)
    ours = isinstance(problem, dict) and problem.get("type") == f"urn:coatcheck:error:{problem.get('code')}"
    if ours and problem["code"] in BY_CODE:
        error = CoatcheckError.from_problem(problem)
    elif ours:  # from a newer service
        error = _PROXY_ERRORS.get(response.status, CoatcheckError)(f"{problem['code']}: {problem.get('detail')}")
    else:
        kind = _PROXY_ERRORS.get(response.status, UnexpectedReplyError)
        error = kind(f"{url} answered {response.status}, from a proxy or a server that is not coatcheck")
    if (wait := response.headers.get("Retry-After", "")).isdecimal():
        error.facts["retry_after"] = int(wait)
    return error
