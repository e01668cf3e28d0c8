"""Reading request bodies: bounded, with an idle deadline, and never taking a cut one for whole."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from io import BytesIO
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope

from coatcheck import jsontext
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import (
    IdleTimeoutError,
    IncompleteBodyError,
    InvalidRequestError,
    TooLargeError,
    UnsupportedMediaError,
)
from coatcheck.strict import explain
from coatcheck.units import KIB
from coatcheck_app.api.admission import share_of
from coatcheck_app.api.context import worker_of

Model = TypeVar("Model", bound=BaseModel)
_PROGRESS = "coatcheck.body"
_LINGER = 1.0


def stated_size(request: Request) -> int | None:
    length = request.headers.get("content-length")
    return None if length is None or "transfer-encoding" in request.headers else int(length)


async def chunks(request: Request) -> AsyncIterator[bytes]:
    _require_plain_and_whole(request)
    patience = worker_of(request).service.settings.idle_timeout
    request.scope[_PROGRESS], stated, received, more = "begun", stated_size(request), 0, True
    while more:
        try:
            async with asyncio.timeout(patience):
                message = await request.receive()
        except TimeoutError:
            request.scope[_PROGRESS] = "ended"
            raise IdleTimeoutError(f"no more of the body came for {patience:g} s, after {received} bytes") from None
        received += len(chunk := message.get("body", b""))
        more = message.get("more_body", False) and received != stated  # to hear that it has ended takes another trip
        if not more:
            request.scope[_PROGRESS] = "ended"
            if message["type"] != "http.request" or stated not in (None, received):
                raise IncompleteBodyError(f"the body was cut after {received} bytes")
        if chunk:
            yield chunk


async def whole(request: Request, limit: int) -> bytes:
    body, share, stated = BytesIO(), share_of(request), stated_size(request)  # a list of tiny chunks would outgrow them
    if (stated or 0) <= limit:
        share.buffer(stated or 0)
        async for chunk in chunks(request):
            if body.tell() + len(chunk) > limit:
                break
            if stated is None:
                share.buffer(len(chunk))
            body.write(chunk)
        else:
            return body.getvalue()
    raise TooLargeError(f"this call takes a body of at most {limit} bytes")


async def envelope(request: Request) -> Envelope:
    return await _parse_envelope(request, await whole(request, MAX_ENVELOPE_SIZE))


async def optional_envelope(request: Request) -> Envelope | None:
    return await _parse_envelope(request, body) if (body := await whole(request, MAX_ENVELOPE_SIZE)) else None


async def _parse_envelope(request: Request, body: bytes) -> Envelope:
    return Envelope.parse(body) if len(body) < 16 * KIB else await worker_of(request).run(Envelope.parse, body)


def parse(model: type[Model], body: bytes) -> Model:
    try:
        return model.model_validate(jsontext.load(body))
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None


def is_arriving(scope: Scope) -> bool:
    headers = dict(scope["headers"])
    progress = scope.get(_PROGRESS)
    sending = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
    return sending and progress != "ended" and (progress is not None or b"expect" not in headers)


async def linger(receive: Receive) -> None:
    """After a refusal, discard the body for a moment. Closing on a sender can cost it the reply."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER):
            while (await receive()).get("more_body"):
                pass


def _require_plain_and_whole(request: Request) -> None:
    for header, plain in (("Content-Encoding", "identity"), ("Transfer-Encoding", "chunked")):
        for coding in request.headers.getlist(header):
            if coding.lower() != plain:
                raise UnsupportedMediaError(
                    f"{header} {coding!r:.40} is not decoded: send the bytes to keep as they are"
                )
    if "content-range" in request.headers:  # as from `curl -C`
        raise InvalidRequestError("a body with a Content-Range is only a part: send all of it")


TheEnvelope = Annotated[Envelope, Depends(envelope)]
"""Declare it after the caller, so that the key is checked first."""
OptionalEnvelope = Annotated[Envelope | None, Depends(optional_envelope)]
