"""Deleting on an admin's word, whatever holds a payload, unless a hold is locked."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import structlog

from coatcheck.errors import CoatcheckError, LockedError
from coatcheck.replies import Erased
from coatcheck_app.blobs.deleting import delete_claimed
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.catalog import holds, loose_keys, payloads, records
from coatcheck_app.catalog.holds import HoldKey
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import audit, listing, reading
from coatcheck_app.service.core import Service
from coatcheck_app.service.paging import Pager
from coatcheck_app.service.walking import in_batches

log = structlog.get_logger()


def erase(service: Service, tenant: str, digests: Sequence[str]) -> Erased:
    """One payload, or all of a message's. Fails if none is known, or if locked holds keep all that there is."""
    named = {"digest": digests[0]} if len(digests) == 1 else {"digests": sorted(digests)}
    with audit.recording("erase", None, tenant=tenant, **named) as facts:
        if not any(reading.find(service, tenant, digest) for digest in digests):
            raise reading.unknown(tenant, digests[0])
        if (outcome := _erase(service, tenant, sorted(digests))).locked == len(digests):
            raise LockedError(f"the payload {digests[0]} is under a locked hold")
        facts.update(erased=outcome.erased)
    return outcome


def erase_tenant(service: Service, tenant: str, pager: Pager | None = None) -> Erased:
    def erase_batch(keys: list[HoldKey]) -> None:
        for name, count in _erase(service, tenant, [key.digest for key in keys]).model_dump().items():
            facts[name] += count

    pager = pager or Pager()
    with audit.recording("erase-tenant", tenant=tenant, erased=0, locked=0, pending=0) as facts:
        pager.repeat(lambda limit: service.database.write(partial(records.erase_some, tenant=tenant, limit=limit)))
        pager.each(partial(listing.payload_keys, service, tenant), erase_batch)
    return Erased(erased=facts["erased"], locked=facts["locked"], pending=facts["pending"])


def _erase(service: Service, tenant: str, digests: Sequence[str]) -> Erased:
    def doom(session: Session) -> tuple[list[Payload], int]:
        found = (payloads.lock(session, tenant, digest) for digest in digests)
        stored = [payload for payload in found if payload is not None and payload.blob is not None]
        doomed = [payload for payload in stored if holds.locked_name(session, payload) is None]
        payloads.end_now(session, doomed, "erased")
        payloads.bury(session, doomed)
        return doomed, len(stored) - len(doomed)

    doomed, locked = service.database.write(doom)
    by_store: dict[str, list[str]] = defaultdict(list)
    for blob in filter(None, (payload.blob for payload in doomed)):
        by_store[blob.store_id].append(blob.blob_key)
    pending = len(doomed)
    for store_id, keys in by_store.items():
        with suppress(CoatcheckError):  # the keys are queued, so the sweeper finishes what fails here
            site = service.sites.get(store_id)
            if service.fences[store_id].wait_for_permission():
                for batch in in_batches(keys):
                    pending -= len(delete_claimed(service.database, site, dict.fromkeys(batch, loose_keys.DOOMED)))
            else:
                log.warning(f"erased bytes stay for now, since deletion is paused: {explain_pause(service.database)}")
    return Erased(erased=len(doomed), locked=locked, pending=pending)
