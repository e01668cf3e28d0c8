"""A check-in: the bytes are synced, then the catalog commits, then the caller hears."""

import hashlib
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from coatcheck.errors import (
    CorruptError,
    DigestMismatchError,
    QuotaExceededError,
    TooLargeError,
    UnavailableError,
)
from coatcheck.holding import Holding
from coatcheck.units import GIB
from coatcheck_app.blobs.trailers import CheckIn
from coatcheck_app.blobs.writing import BlobWriter
from coatcheck_app.catalog import holds, payloads, usage
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import holding as holdings
from coatcheck_app.service import moving, reading, times
from coatcheck_app.service.core import Service
from coatcheck_app.service.holding import OutgrownError

# Past this, keeping the copy that has just been written is quicker than reading the old one through.
_LARGEST_VERIFIED = GIB


class Upload:
    """Give the same chunks to `hash` and to `write`, which may run at once. End with `finish` or `abort`."""

    def __init__(
        self,
        service: Service,
        tenant: str,
        holding: Holding,
        now: int,
        size: int | None = None,
        digest: str | None = None,
    ) -> None:
        """`size` and `digest` are what the sender says is coming."""
        self._service, self._tenant, self._holding, self._now = service, tenant, holding, now
        self._stated_size, self._stated_digest = size, digest
        self._began = time.monotonic()
        self._hash, self._size = hashlib.sha256(), 0
        self._new: BlobWriter | None = None
        self._committed = False
        self._max_size: int | None = None
        self._writing, self._ended = threading.Lock(), False
        self.check_size(size or 0)

    def hash(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self._hash.update(chunk)

    def write(self, chunks: Iterable[bytes]) -> None:
        with self._writing:
            for chunk in () if self._ended else chunks:
                self._size += len(chunk)
                self.check_size(self._size)
                self._blob(self._stated_size).write(chunk)

    def finish(self, last_chunk: bytes) -> Payload:
        try:
            self._hash.update(last_chunk)
            self._size += len(last_chunk)
            self.check_size(self._size)
            digest = f"sha256:{self._hash.hexdigest()}"
            if self._stated_digest not in (None, digest):
                raise DigestMismatchError(f"the body hashes to {digest}, not the stated {self._stated_digest}")
            return self._hold_if_intact(digest) or self._commit(self._blob(self._size), last_chunk, digest)
        finally:
            self.abort()

    def abort(self) -> None:
        """Waits for a `write` that is running. One that starts later does nothing."""
        with self._writing:
            new, self._new, self._ended = self._new, None, True
        if new is not None:
            new.close(self._committed)

    def _hold_if_intact(self, digest: str) -> Payload | None:
        """Keep the blob that is there, as backups of the catalog name it."""
        if not self._service.database.read(lambda session: payloads.has_blob(session, self._tenant, digest)):
            return None
        known = reading.find(self._service, self._tenant, digest)
        if known is None or known.blob is None or known.size > _LARGEST_VERIFIED:
            return None
        with suppress(OutgrownError, UnavailableError):
            if reading.is_intact(self._service, known.blob):
                return self._service.database.write(partial(_hold_verified, self._service, known, self._holding))
        return None

    def _commit(self, new: BlobWriter, last_chunk: bytes, digest: str) -> Payload:
        service, now = self._service, times.after(self._now, time.monotonic() - self._began)
        described = CheckIn(self._tenant, digest, self._size, now, holdings.terms(service, self._holding, now))
        blob = new.finish(last_chunk, described)
        try:
            payload = service.database.write(partial(self._record, new, blob, digest))
        except OutgrownError as outgrown:  # an earlier check-in of these bytes holds them for longer
            site = service.sites.place(self._tenant, self._size, outgrown.payloads[0].remaining).site
            self._new = lasting = service.new_blob(site, self._tenant, self._size, self._now)
            try:
                blob = moving.copy_into(service, lasting, service.reader(blob, use_cache=False).frames(), described)
                payload = service.database.write(partial(self._record, lasting, blob, digest))
            except (OutgrownError, *reading.BAD_BLOB):
                raise UnavailableError("the payload keeps changing stores: send it again") from None
            finally:
                new.close(committed=False)
        self._committed = True
        return payload

    def _record(self, new: BlobWriter, blob: Blob, digest: str, session: Session) -> Payload:
        service, tenant, holding = self._service, self._tenant, self._holding
        new.end_lease(session, digest)
        terms, earlier = holdings.terms(service, holding, session.now), None
        while not (payload := holds.insert_payload(session, tenant, digest, self._size, blob, terms)):
            if earlier := payloads.lock(session, tenant, digest):  # or else its tombstone has just lapsed
                (payload,) = holdings.place(service, session, [payloads.replace_blob(session, earlier, blob)], holding)
                break
        _count(service, session, payload, earlier)
        return payload

    def _blob(self, size: int | None) -> BlobWriter:
        if self._new is None:
            lifetime = holdings.lifetime(self._service, self._holding)
            site, self._max_size = self._service.sites.place(self._tenant, size, lifetime)
            self.check_size(self._size)
            self._new = self._service.new_blob(site, self._tenant, size, self._now)
        return self._new

    def check_size(self, size: int) -> None:
        settings = self._service.settings
        if size > (limit := min(settings.max_payload_size, self._max_size or settings.max_payload_size)):
            raise TooLargeError(f"the payload is over the limit of {limit} bytes")
        if (quota := settings.quota_of(self._tenant)) is not None and size > quota:
            raise QuotaExceededError(f"the payload is over the whole quota of tenant {self._tenant!r}, {quota} bytes")


def check_in(service: Service, tenant: str, content: bytes, holding: Holding, now: int) -> Payload:
    """Bytes that are all in memory."""
    return Upload(service, tenant, holding, now, len(content)).finish(content)


def check_in_known(service: Service, tenant: str, digest: str, holding: Holding) -> Payload:
    """Hold bytes that are here, as a check-in of them would: only after reading them through."""
    for _ in range(3):
        known = reading.find_held(service, tenant, digest)
        if known.blob is None or not reading.is_intact(service, known.blob):
            raise CorruptError(f"the stored copy of {digest} is damaged: send the bytes", digest=digest)
        if held := holdings.write_moving_outgrown(service, partial(_hold_verified, service, known, holding)):
            return held
    raise UnavailableError("the payload keeps changing stores")


def _hold_verified(service: Service, verified: Payload, holding: Holding, session: Session) -> Payload | None:
    """None if the blob that was verified is no longer the payload's."""
    current = payloads.lock(session, verified.tenant, verified.digest)
    if not (current and current.blob and verified.blob) or current.blob.blob_key != verified.blob.blob_key:
        return None
    (held,) = holdings.place(service, session, [current], holding)
    _count(service, session, held, current)
    return held


def _count(service: Service, session: Session, payload: Payload, earlier: Payload | None) -> None:
    """Count a check-in as a duplicate, or towards the quota."""
    tenant, size = payload.tenant, payload.size
    if earlier is None or earlier.blob is None:
        usage.add(session, tenant, usage.Counts(1, size))
    elif earlier.held:
        usage.add_duplicate(session, tenant, size)
        return
    elif not earlier.delete_at:
        return
    usage.check_quota(session, tenant, size, service.settings.quota_of(tenant))
