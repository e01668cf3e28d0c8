"""Serving a payload's bytes: only while it is held, and only those that pass their checksum."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial

import structlog

from coatcheck.errors import CorruptError, DigestMismatchError, GoneError, UnavailableError, UnknownPayloadError
from coatcheck_app import metrics
from coatcheck_app.blobs import markers, trailers
from coatcheck_app.blobs.frames import FRAME_SIZE, DamagedFrameError
from coatcheck_app.catalog import payloads
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import times, undelete_window
from coatcheck_app.service.core import Service
from coatcheck_stores import BlobMissingError

log = structlog.get_logger()
BAD_BLOB = (BlobMissingError, DamagedFrameError)
_LARGEST_AT_ONCE = FRAME_SIZE // 2


def find(service: Service, tenant: str, digest: str) -> Payload | None:
    return service.database.read(lambda session: payloads.find(session, tenant, digest))


def find_held(service: Service, tenant: str, digest: str, size: int | None = None) -> Payload:
    return _find_if(service, tenant, digest, size, lambda payload: payload.held)


def find_kept(service: Service, tenant: str, digest: str, size: int | None = None) -> Payload:
    """Also one in the undelete window. Its bytes are for the service's own use, and not for callers."""
    return _find_if(service, tenant, digest, size, partial(undelete_window.is_kept, service.settings))


def lock_kept(service: Service, session: Session, tenant: str, digest: str, size: int | None = None) -> Payload:
    if (payload := payloads.lock(session, tenant, digest)) is None:
        raise unknown(tenant, digest)
    if not undelete_window.is_kept(service.settings, payload):
        raise gone(service, session, payload)
    return _of_size(payload, size)


def unknown(tenant: str, digest: str) -> UnknownPayloadError:
    return UnknownPayloadError(f"tenant {tenant!r} has no payload {digest}", digest=digest)


def gone(service: Service, session: Session, payload: Payload) -> GoneError:
    facts = {"digest": payload.digest, "reason": payload.end_reason, "gone_at": times.written(payload.ends_at)}
    detail = f"the payload {payload.digest} is gone: {payload.end_reason} at {facts['gone_at']}"
    if (until := undelete_window.earliest_end(service.settings, session, payload)) is not None:
        facts["undelete_until"] = times.written(until)
        detail += f"; `coatcheck undelete` can bring it back until {facts['undelete_until']}"
    elif payload.end_reason in ("expired", "released"):
        detail += "; its undelete window is over"
    return GoneError(detail, **facts)


def _find_if(
    service: Service, tenant: str, digest: str, size: int | None, wanted: Callable[[Payload], bool]
) -> Payload:
    if (payload := find(service, tenant, digest)) is None:
        raise unknown(tenant, digest)
    if not wanted(payload):
        raise service.database.read(partial(gone, service, payload=payload))
    return _of_size(payload, size)


def _of_size(payload: Payload, size: int | None) -> Payload:
    if size not in (None, payload.size):
        raise DigestMismatchError(f"the envelope says {size} bytes, and {payload.digest} has {payload.size}")
    return payload


def read(
    service: Service, payload: Payload, start: int, end: int, use_cache: bool = True
) -> Generator[bytes, None, None]:
    """The bytes, a frame at a time. If the blob is replaced meanwhile, they go on from the new one."""
    position = start
    while position < end and payload.blob is not None:
        try:
            reader = service.reader(payload.blob, use_cache)
            with closing(reader.frames(position // FRAME_SIZE, -(-end // FRAME_SIZE))) as frames:
                for frame in frames:
                    offset = position % FRAME_SIZE
                    yield (piece := frame[offset : offset + end - position])
                    position += len(piece)
            if position < end:
                raise DamagedFrameError("the frames are shorter than the payload")
        except BAD_BLOB as fault:
            payload = _replacement(service, payload, payload.blob, fault)


def read_at_once(service: Service, payload: Payload) -> bytes | None:
    """All of a small payload, if that takes no wait. Whatever is wrong with it is left for `read` to find."""
    if (
        payload.blob is not None
        and 0 < payload.size <= _LARGEST_AT_ONCE
        and service.keyring.has(payload.blob.data_key_id)
    ):
        with suppress(DamagedFrameError):
            if len(content := service.reader(payload.blob, use_cache=True).frame_at_once(0)) == payload.size:
                return content
    return None


def is_intact(service: Service, blob: Blob) -> bool:
    """Read the store's own copy through."""
    site = service.sites.get(blob.store_id)
    try:
        if not blob.stored_size:
            site.call(lambda: site.store.read(blob.blob_key, 0, 1))
        for _ in service.reader(blob, use_cache=False).frames():
            pass
        return trailers.is_intact(site, blob)
    except (*BAD_BLOB, CorruptError):  # the last if its data key is lost
        return False


def _replacement(service: Service, payload: Payload, bad: Blob, fault: Exception) -> Payload:
    """The payload with its newer blob. If there is none, raises what has become of it."""
    tenant, digest = payload.tenant, payload.digest
    current = find_held(service, tenant, digest)
    if current.blob and current.blob.blob_key != bad.blob_key:
        return current
    site = service.sites.get(bad.store_id)
    if site.store.volatile and isinstance(fault, BlobMissingError):
        service.database.write(lambda session: _evict(session, tenant, digest, bad))
        return find_held(service, tenant, digest)
    if not site.store.volatile and not markers.is_ours(site):
        raise UnavailableError(f"the store {site.name!r} has lost its marker, so it may not be mounted")
    reason = "its blob is missing" if isinstance(fault, BlobMissingError) else str(fault)
    metrics.DAMAGED.labels(site.name).inc()
    log.error("payload damaged", tenant=tenant, digest=digest, store=site.name, key=bad.blob_key, reason=reason)
    raise CorruptError(f"the payload {digest} is damaged: {reason}; checking it in again repairs it", digest=digest)


def _evict(session: Session, tenant: str, digest: str, lost: Blob) -> None:
    payload = payloads.lock(session, tenant, digest)
    if payload is not None and payload.blob is not None and payload.blob.blob_key == lost.blob_key:
        payloads.end_now(session, [payload], "evicted")
        payloads.bury(session, [payload])
