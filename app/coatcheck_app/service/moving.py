"""Taking a payload to another store, under live traffic."""

import hashlib
from collections.abc import Iterable

from coatcheck.errors import (
    CorruptError,
    NoStoreFitsError,
    UnavailableError,
)
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.writing import BlobWriter
from coatcheck_app.catalog import payloads
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import reading
from coatcheck_app.service.core import Service


def move(service: Service, tenant: str, digest: str, target: Site) -> bool:
    """Copy, verify, and only then switch. False if the payload was there already."""
    payload = reading.find_held(service, tenant, digest)
    if payload.blob and payload.blob.store_id == target.id:
        return False
    _require_lasting(payload, target)
    new, committed = service.new_blob(target, tenant, payload.size, payload.seen_at), False
    try:
        blob = copy_into(service, new, reading.read(service, payload, 0, payload.size, use_cache=False), digest)

        def switch(session: Session) -> None:
            current = reading.require_held(payloads.lock(session, tenant, digest), tenant, digest)
            _require_lasting(current, target)
            new.end_lease(session)
            payloads.replace_blob(session, current, blob)

        service.database.write(switch)
        committed = True
    finally:
        new.close(committed)
    return True


def copy_into(service: Service, new: BlobWriter, chunks: Iterable[bytes], digest: str) -> Blob:
    """Write the bytes, check their SHA-256, and read the copy back."""
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
        new.write(chunk)
    if f"sha256:{hashed.hexdigest()}" != digest:
        raise CorruptError(f"the stored bytes of {digest} do not have that hash")
    if not reading.is_intact(service, blob := new.finish(b"")):
        raise UnavailableError(f"the store {new.site.name!r} did not give back what was written to it")
    return blob


def _require_lasting(payload: Payload, target: Site) -> None:
    if not target.keeps_for(payload.remaining):
        raise NoStoreFitsError(f"{payload.digest} is held for longer than the store {target.name!r} keeps anything")
