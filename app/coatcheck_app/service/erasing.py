"""Deleting on an admin's word, whatever holds a payload, unless a hold is locked."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import structlog

from coatcheck.errors import CoatcheckError, LockedError
from coatcheck.replies import Erased
from coatcheck_app.blobs.deleting import delete_claimed
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.catalog import holds, loose_keys, payloads, records
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import BATCH, Session
from coatcheck_app.service import audit, reading
from coatcheck_app.service.core import Service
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


def erase_tenant(service: Service, tenant: str) -> Erased:
    with audit.recording("erase-tenant", tenant=tenant) as facts:
        facts.update(outcome := _erase_all(service, tenant))
    return outcome


def _erase_all(service: Service, tenant: str) -> Erased:
    while service.database.write(partial(records.erase_some, tenant=tenant, limit=BATCH)):
        pass
    totals, after = Counter(erased=0, locked=0), ""
    while page := service.database.read(partial(payloads.page_of_tenant, tenant=tenant, after=after, limit=BATCH)):
        totals.update(dict(_erase(service, tenant, [payload.digest for payload in page])))
        after = page[-1].digest
    return Erased(**totals)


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
