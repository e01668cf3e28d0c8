"""The one place where bytes are deleted: only keys that the catalog has queued and this caller has claimed."""

from collections.abc import Sequence
from itertools import accumulate

import structlog

from coatcheck_app.blobs.fencing import Fence
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import loose_keys, payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import BATCH, Session

log = structlog.get_logger()
_BLOCK = 4096


def delete_claimed(database: Database, site: Site, claimed: dict[str, str]) -> dict[str, str]:
    """The keys whose deletion the store confirmed, with their states. The others stay queued."""
    if site.cache:
        site.cache.drop(claimed)
    if unfinished := [key for key, state in claimed.items() if state != loose_keys.DOOMED]:
        site.call(lambda: site.store.discard_unfinished(unfinished))
    absent = set(site.call(lambda: site.store.delete(list(claimed))))
    deleted = {key: state for key, state in claimed.items() if key in absent}
    database.write(lambda session: loose_keys.confirm_deleted(session, site.id, deleted))
    return deleted


def doomed_keys(buried: Sequence[Payload]) -> dict[str, str]:
    return {payload.blob.blob_key: loose_keys.DOOMED for payload in buried if payload.blob}


def make_room(database: Database, site: Site, fence: Fence, wanted: int, only_if_enough: bool) -> bool:
    """Give up about `wanted` bytes that nothing holds, oldest first. False if there are none to give."""

    def oldest(session: Session) -> list[Payload]:
        found = payloads.lock_oldest_soft_deleted(session, site.id, BATCH) or payloads.lock_ended(
            session, site.id, BATCH
        )
        before = accumulate((_space_of(payload) for payload in found), initial=0)
        return [payload for payload, freed in zip(found, before, strict=False) if freed < wanted]

    def is_hopeless(session: Session) -> bool:
        count, size = payloads.count_unheld(session, site.id)
        return size + count * _BLOCK < wanted

    def bury(session: Session) -> list[Payload]:
        payloads.bury(session, chosen := oldest(session), claimed=True)
        return chosen

    first = database.read(oldest)
    if not first or (only_if_enough and sum(map(_space_of, first)) < wanted and database.read(is_hopeless)):
        return False
    if not fence.wait_for_permission():
        return False
    # If other writers took what there was, they have made room.
    if buried := database.write(bury):
        log.warning(
            "the store is full, so it gives up payloads from the undelete window", store=site.name, payloads=len(buried)
        )
        delete_claimed(database, site, doomed_keys(buried))
    return True


def _space_of(payload: Payload) -> int:
    return payload.blob.stored_size if payload.blob else 0
