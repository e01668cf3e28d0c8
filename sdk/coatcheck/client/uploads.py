"""Checking bytes in."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

from coatcheck import jsontext
from coatcheck.client.batches import BatchResult, each
from coatcheck.client.connection import read_all
from coatcheck.client.session import MessageOptions, Session
from coatcheck.client.sources import Body, Progress, Source, body_of
from coatcheck.control import Control
from coatcheck.envelope import Envelope
from coatcheck.errors import (
    CorruptError,
    DigestMismatchError,
    GoneError,
    InvalidRequestError,
    UnexpectedReplyError,
    UnknownPayloadError,
)
from coatcheck.holding import Holding
from coatcheck.names import check_tenant, repr_digest
from coatcheck.payloads import OCTET_STREAM, TEXT_TYPE, Encoding, RefPayload, describe
from coatcheck.units import GIB, MIB

# The service may read a stored copy through before it answers: for an upload, one of up to 1 GiB.
_SLOWEST_VERIFICATION = 20 * MIB
_PATH = "/v1/payloads"


async def put(
    session: Session,
    source: Source,
    *,
    content_type: str | None = None,
    encoding: Encoding | None = None,
    schema_hint: str | None = None,
    skip_existing: bool = False,
    progress: Progress | None = None,
    **options: Unpack[MessageOptions],
) -> Envelope:
    """Store bytes, text, a `Path`, a binary file or an iterator of bytes, whatever the size.

    A file is read from where it stands. When this returns, the bytes are durable. With `skip_existing`
    the source is hashed first, and not sent if the service has an intact copy.
    """
    control, routing, holding = session.message(options)
    content_type = content_type or (TEXT_TYPE if isinstance(source, str) else OCTET_STREAM)
    description = describe(content_type, encoding, schema_hint)
    with ExitStack() as cleanup:
        body = await body_of(source, session.transport, cleanup)
        body.progress = progress
        return await put_body(session, body, description, control, routing, holding, skip_existing)


async def put_body(
    session: Session,
    body: Body,
    description: RefPayload,
    control: Control,
    routing: dict[str, str],
    holding: Holding,
    skip_existing: bool = False,
) -> Envelope:
    tenant, digest, size = await check_in(session, body, control.pipeline.tenant, holding, skip_existing)
    payload = description.model_copy(update={"digest": digest, "size": size, "hold": holding.message_hold})
    return Envelope.assemble(control.for_tenant(tenant), routing, payload)


async def put_many(
    session: Session, sources: Iterable[Source], *, concurrency: int = 8, **options: Unpack[MessageOptions]
) -> list[BatchResult[Envelope]]:
    """`put` each source. The results are in order, and one failure does not stop the others."""
    with session.context(None, options):
        return await each(session, partial(put, session), sources, concurrency)


async def check_in(
    session: Session, body: Body, tenant: str | None, holding: Holding, skip_existing: bool = False
) -> tuple[str, str, int]:
    """The tenant, digest and size under which the service acknowledged the body."""
    query = {"tenant": tenant, **holding.to_query()}
    whole = await body.whole_if_small()
    if skip_existing and (known := await _hold_existing(session, body, query)):
        return known
    headers = {"Content-Type": OCTET_STREAM}
    if body.known_digest is not None:
        headers["Repr-Digest"] = repr_digest(body.known_digest)
    if body.size is not None:
        headers["Content-Length"] = str(body.size)

    async def attempt() -> bytes:
        body.restart()
        try:
            content = body.read if whole is None else whole
            patience = min(body.size or GIB, GIB) / _SLOWEST_VERIFICATION
            return await read_all(await session.connection.open("POST", _PATH, query, headers, content, patience))
        except Exception:
            if body.failure:
                raise body.failure from None
            raise

    reply = await session.connection.retrying(attempt, repeatable=lambda: body.can_restart)
    if whole is None and not body.finished:
        raise UnexpectedReplyError("the upload was acknowledged before it had all been sent")
    return _acknowledged(reply, body.digest, body.sent if body.size is None else body.size)


async def _hold_existing(session: Session, body: Body, query: dict[str, Any]) -> tuple[str, str, int] | None:
    if body.size is None:
        raise InvalidRequestError("skip_existing needs a source that can be read twice, such as a Path")
    while body.known_digest is None and await body.read():
        pass
    digest, size = body.digest, body.size
    body.known_digest = digest

    async def attempt() -> bytes:
        path = f"{_PATH}/{digest}/check-in"
        return await read_all(
            await session.connection.open("POST", path, query, {}, None, size / _SLOWEST_VERIFICATION)
        )

    try:
        return _acknowledged(await session.connection.retrying(attempt), digest, size)
    except (UnknownPayloadError, GoneError, CorruptError):
        return None


def _acknowledged(reply: bytes, digest: str, size: int) -> tuple[str, str, int]:
    try:
        document = jsontext.load(reply)  # the caller builds its own envelope, so this one is not validated
        tenant, stored = check_tenant(document["control"]["pipeline"]["tenant"]), document["payload"]
        stored_digest, stored_size = stored["digest"], stored["size"]
    except (ValueError, LookupError, TypeError):
        raise UnexpectedReplyError("the reply is not an envelope; check the URL") from None
    if (stored_digest, stored_size) != (digest, size):
        raise DigestMismatchError(f"we sent {digest}, and the service stored {stored_digest}")
    return tenant, digest, size
