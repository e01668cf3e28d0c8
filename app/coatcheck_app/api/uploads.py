"""Bytes in."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response

from coatcheck import jsontext
from coatcheck.control import Control
from coatcheck.envelope import Envelope, check_routing
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import Holding
from coatcheck.names import check_digest
from coatcheck.payloads import JSON_TYPE, OCTET_STREAM, RefPayload, describe
from coatcheck_app.api import bodies
from coatcheck_app.api.admission import share_of
from coatcheck_app.api.context import Worker, worker_of
from coatcheck_app.api.direct import DirectRoute
from coatcheck_app.api.documenting import AN_ENVELOPE, direct, taking
from coatcheck_app.api.forms import SingleFileForm
from coatcheck_app.api.parameters import CheckIn, holding_for
from coatcheck_app.blobs.frames import FRAME_SIZE
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.service import checking_in, times
from coatcheck_app.service.checking_in import Upload

router = APIRouter(route_class=DirectRoute, responses=AN_ENVELOPE, default_response_class=Response)

_MESSAGE_HEADERS = {
    "Coatcheck_Control": "The envelope's control, as JSON.",
    "Coatcheck_Routing": "Its routing, as JSON.",
}
_CHECK_IN = direct(
    "write", CheckIn, Repr_Digest="RFC 9530. A body that differs is refused.", **_MESSAGE_HEADERS
) | taking(None)
_MOST_BYTES_WAITING = 4 * FRAME_SIZE
_MOST_CHUNKS_WAITING = 1024
_SHA_256 = re.compile(r"(?:^|,)\s*sha-256=:([A-Za-z0-9+/]{43})=?:", re.IGNORECASE)


@dataclass(slots=True)
class _Order:
    """All that a check-in asks for, checked before its body is read."""

    query: CheckIn
    tenant: str
    control: Control
    routing: dict[str, str]
    holding: Holding
    now: int

    @classmethod
    async def of(cls, request: Request) -> "_Order":
        caller = await worker_of(request).authenticate(request, "write")
        query = CheckIn.of(request)
        control = Control.of(_json_header(request, "coatcheck-control"))
        tenant = caller.tenant(query.tenant, control.pipeline.tenant)
        routing = check_routing(_json_header(request, "coatcheck-routing"))
        return cls(
            query, tenant, control, routing, holding_for(caller, query, query.hold, query.consumer, control), caller.now
        )

    def describe(self, content_type: str | None) -> RefPayload:
        # curl says that anything is a URL-encoded form.
        if not content_type or content_type.lower().startswith("application/x-www-form-urlencoded"):
            content_type = OCTET_STREAM
        return describe(content_type, self.query.encoding, self.query.schema_hint)

    def receipt(self, description: RefPayload, payload: Payload) -> Response:
        identified = {"digest": payload.digest, "size": payload.size, "hold": self.holding.message_hold}
        envelope = Envelope.assemble(
            self.control.for_tenant(self.tenant), self.routing, description.model_copy(update=identified)
        )
        return Response(envelope.to_json(), 201, {"Coatcheck-Expires": times.written(payload.ends_at)}, JSON_TYPE)


@router.post("/v1/payloads", status_code=201, operation_id="check_in", openapi_extra=_CHECK_IN)
@router.put("/v1/payloads", status_code=201, operation_id="check_in_by_put", openapi_extra=_CHECK_IN)
async def check_in(request: Request) -> Response:
    """Store the body, or the one file of a form."""
    worker, order = worker_of(request), await _Order.of(request)
    digest, size = _stated_digest(request), bodies.stated_size(request)
    body, content_type = bodies.chunks(request), request.headers.get("content-type")
    if content_type and content_type.lower().startswith("multipart/form-data"):
        form = SingleFileForm(content_type, body)
        body, content_type, size = form.file(), await form.content_type(), None
    description = order.describe(content_type)
    upload = Upload(worker.service, order.tenant, order.holding, order.now, size, digest)
    if size and size > FRAME_SIZE:  # before the body is asked for
        share_of(request).transfer()
    return order.receipt(description, await _receive(worker, request, upload, body))


@router.post(
    "/v1/payloads/{digest}/check-in",
    status_code=201,
    openapi_extra=direct("write", CheckIn, "digest", **_MESSAGE_HEADERS),
)
async def check_in_known(request: Request) -> Response:
    """Check in bytes that the tenant already has, without sending them. The stored copy is verified first."""
    worker, order = worker_of(request), await _Order.of(request)
    digest, description = (
        check_digest(request.path_params["digest"]),
        order.describe(request.headers.get("content-type")),
    )
    payload = await worker.run(checking_in.check_in_known, worker.service, order.tenant, digest, order.holding)
    return order.receipt(description, payload)


async def _receive(worker: Worker, request: Request, upload: Upload, body: AsyncIterator[bytes]) -> Payload:
    """Chunks are hashed and written, in two threads, while the next arrive. A small body takes one hop."""
    chunks: list[bytes] = []
    received = handed_over = 0
    working: list[asyncio.Future[None]] = []

    async def hand_over() -> None:
        nonlocal chunks, working, handed_over
        for task in working:
            await task
        working = [worker.run_in_bulk(work, chunks) for work in (upload.hash, upload.write)] if chunks else []
        chunks, handed_over = [], received

    try:
        async for chunk in body:
            upload.check_size(received := received + len(chunk))
            chunks.append(chunk)
            if len(chunks) > _MOST_CHUNKS_WAITING:  # join tiny chunks: each has about 200 bytes of overhead
                chunks = [b"".join(chunks)]
            if received > FRAME_SIZE and received // FRAME_SIZE > handed_over // FRAME_SIZE:
                share_of(request).transfer()
                if received - handed_over >= _MOST_BYTES_WAITING or all(task.done() for task in working):
                    await hand_over()
        while working:
            await hand_over()
    except BaseException:
        for task in working:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio logs that nobody looked at it
        await worker.run(upload.abort)  # its thread goes on even if this task is cancelled again
        raise
    return await worker.run(upload.finish, b"".join(chunks))


def _json_header(request: Request, name: str) -> Any:
    if (value := request.headers.get(name)) is None:
        return None
    try:
        return jsontext.load(value.encode("latin-1"))
    except ValueError as error:
        raise InvalidRequestError(f"the header {name.title()} is not JSON: {error}") from None


def _stated_digest(request: Request) -> str | None:
    if (header := request.headers.get("repr-digest") or request.headers.get("content-digest")) is None:
        return None
    if (match := _SHA_256.search(header)) is None:
        raise InvalidRequestError("the header Repr-Digest must have a SHA-256, as in sha-256=:BASE64:")
    return "sha256:" + base64.b64decode(match[1] + "=").hex()
