"""Making a catalog row for an orphan: a sealed blob that the catalog does not have as a payload's."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from coatcheck.errors import CorruptError
from coatcheck_app.blobs import trailers
from coatcheck_app.blobs.keyring import WITNESS
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn, DamagedTrailerError, Trailer
from coatcheck_app.catalog import holds, loose_keys, payloads, usage
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import reading
from coatcheck_app.service.core import Service

Outcome = Literal["adopted", "duplicate", "erased", "damaged", "taken"]
"""`taken` if another process has committed, adopted or doomed the blob meanwhile."""
Terms = Callable[[CheckIn, int], list[Term]]
"""The holds to place, given the check-in and the time."""

_LARGEST_BLOB = 2**46


class Orphan(NamedTuple):
    trailer: Trailer
    leased: bool
    """Whether its key was still reserved when it was found."""


def states_of(session: Session, store_id: str, keys: Sequence[str]) -> dict[str, str]:
    """The keys that the catalog knows, each with its state as a loose key, or else `blob`."""
    # In the order of a key's life, so that one on the move is not missed.
    loose = loose_keys.states_among(session, keys)
    blobs = dict.fromkeys(payloads.blob_keys_among(session, store_id, keys), "blob")
    return loose | blobs | loose_keys.states_among(session, keys)


def read_trailer(service: Service, site: Site, key: str, size: int | None = None) -> Trailer | None:
    """None unless it is a payload's sealed blob. Raises `BlobMissingError` or `DamagedTrailerError`."""
    if size is None:  # stores give sizes only in listings
        size = bisect_left(
            range(_LARGEST_BLOB), True, key=lambda at: not site.call(partial(site.store.read, key, at, at + 1))
        )
    try:
        trailer = trailers.read(site, key, size, service.keyring)
    except CorruptError:
        raise DamagedTrailerError("no master key that was given opens its trailer") from None
    return trailer if trailer and trailer.check_in.tenant != WITNESS else None


def is_erased(known: Payload | None, check_in: CheckIn) -> bool:
    """Bytes that were checked in after the erasure are not."""
    return known is not None and known.end_reason == "erased" and known.blob is None and check_in.at <= known.ends_at


def adopt(service: Service, orphans: Sequence[Orphan], terms: Terms) -> list[Outcome]:
    """One transaction takes all whose payloads are new to the catalog. The others go one at a time."""

    def insert_new(session: Session) -> set[str]:
        free = [each for each in orphans if _is_still_orphan(session, each)]
        new = [
            (blob.blob_key, check_in, keys)
            for check_in, blob, keys in sorted((each.trailer for each in free), key=lambda each: each.check_in[:2])
            if holds.insert_payload(session, *check_in[:3], blob, terms(check_in, session.now))
        ]
        loose_keys.end_leases(session, inserted := {key for key, _, _ in new})
        service.keyring.restore(session, {key_id: key for _, _, keys in new for key_id, key in keys.items()})
        usage.add_each(session, ((check_in.tenant, usage.Counts(1, check_in.size)) for _, check_in, _ in new))
        return inserted

    inserted = service.database.write(insert_new) if orphans else set()
    return ["adopted" if each.trailer.blob.blob_key in inserted else _merge(service, each, terms) for each in orphans]


def _merge(service: Service, orphan: Orphan, terms: Terms) -> Outcome:
    """Into a payload or tombstone that the catalog has. Of two copies, the better intact one stays."""
    check_in, blob, keys = orphan.trailer
    known = reading.find(service, check_in.tenant, check_in.digest)
    if is_erased(known, check_in):
        return "erased"
    service.keyring.remember(keys)
    best = blob if known is None or known.blob is None else _better_copy(service, known.blob, blob)
    if best is None:
        return "damaged"

    def merge(session: Session) -> Outcome:
        if not _is_still_orphan(session, orphan):
            return "taken"
        current = payloads.lock(session, check_in.tenant, check_in.digest)
        if (
            current is None
            or _key_of(current) != _key_of(known)
            or _key_of(current) == blob.blob_key
            or is_erased(current, check_in)
        ):
            return "taken"
        if best is blob:
            loose_keys.end_leases(session, [blob.blob_key])
            service.keyring.restore(session, keys)
            merged = payloads.replace_blob(session, current, blob)
        else:
            loose_keys.queue(session, blob.store_id, [blob.blob_key], loose_keys.DOOMED)
            merged = current
        holds.settle(session, holds.place(session, [merged], terms(check_in, session.now)))
        if current.blob is None:
            usage.add(session, current.tenant, usage.Counts(1, current.size))
        return "adopted" if best is blob else "duplicate"

    return service.database.write(merge)


def _better_copy(service: Service, *copies: Blob) -> Blob | None:
    """In the more lasting store, and then the newer, which a move or a repair made."""
    ranked = sorted(
        ((not site.store.volatile, site.cap(math.inf), blob.blob_key), blob)
        for blob in copies
        if (site := service.sites.find(blob.store_id))
    )
    return next((blob for _, blob in reversed(ranked) if reading.is_intact(service, blob)), None)


def _is_still_orphan(session: Session, orphan: Orphan) -> bool:
    loose = loose_keys.lock(session, orphan.trailer.blob.blob_key)
    return bool((loose and loose.state) == (loose_keys.RESERVED if orphan.leased else None))


def _key_of(payload: Payload | None) -> str | None:
    return payload.blob.blob_key if payload and payload.blob else None
