"""Taking a payload to another store, under live traffic."""

import hashlib
from collections.abc import Iterable

from coatcheck.errors import (
    CorruptError,
    NoStoreFitsError,
    UnavailableError,
)
from coatcheck.names import MAX_HOLDS_A_CALL
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn
from coatcheck_app.blobs.writing import BlobWriter
from coatcheck_app.catalog import holds, payloads
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import reading
from coatcheck_app.service.core import Service


def move(service: Service, tenant: str, digest: str, target: Site) -> bool:
    """Copy, verify, and only then switch. False if the payload was there already."""
    payload = reading.find_kept(service, tenant, digest)
    if payload.blob and payload.blob.store_id == target.id:
        return False
    _require_lasting(payload, target)
    new, committed = service.new_blob(target, tenant, payload.size, payload.seen_at), False
    try:
        described = CheckIn(tenant, digest, payload.size, payload.seen_at, _terms_of(service, payload))
        blob = copy_into(service, new, reading.read(service, payload, 0, payload.size, use_cache=False), described)

        def switch(session: Session) -> None:
            new.end_lease(session, digest)
            current = reading.lock_kept(service, session, tenant, digest)
            _require_lasting(current, target)
            payloads.replace_blob(session, current, blob)

        service.database.write(switch)
        committed = True
    finally:
        new.close(committed)
    return True


def copy_into(service: Service, new: BlobWriter, chunks: Iterable[bytes], described: CheckIn) -> Blob:
    """Write the bytes, check their SHA-256, and read the copy back."""
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
        new.write(chunk)
    if f"sha256:{hashed.hexdigest()}" != described.digest:
        raise CorruptError(f"the stored bytes of {described.digest} do not have that hash")
    if not reading.is_intact(service, blob := new.finish(b"", described)):
        raise UnavailableError(f"the store {new.site.name!r} did not give back what was written to it")
    return blob


def _terms_of(service: Service, payload: Payload) -> list[Term]:
    """Its TTL hold, and the named holds that last longest."""
    rows = service.database.read(lambda session: holds.live_on(session, payload, MAX_HOLDS_A_CALL))
    named = (Term(row.name, row.ends_at, row.locked_until, row.consumer) for row in rows)
    return [Term("", payload.ttl_ends_at), *named]


def _require_lasting(payload: Payload, target: Site) -> None:
    if not target.keeps_for(payload.remaining):
        raise NoStoreFitsError(f"{payload.digest} is held for longer than the store {target.name!r} keeps anything")
