"""Bringing payloads back from the undelete window, with the holds that they had."""

from collections.abc import Sequence
from functools import partial

from coatcheck.replies import Undeleted
from coatcheck_app.catalog import holds, usage
from coatcheck_app.catalog.holds import HoldKey
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import audit, holding, listing, reading, times
from coatcheck_app.service.access import Caller
from coatcheck_app.service.core import Service
from coatcheck_app.service.holding import References
from coatcheck_app.service.paging import Pager


def undelete(service: Service, tenant: str, references: References, ttl: float | None) -> Undeleted:
    """All of the payloads, or none. Each gets back the holds that ended last."""

    def restore(session: Session) -> int:
        kept = [reading.lock_kept(service, session, tenant, each, references[each]) for each in sorted(references)]
        return _restore(service, session, kept, None, ttl)

    with audit.recording("undelete", tenant=tenant, digests=sorted(references)) as facts:
        facts.update(undeleted=holding.write_moving_outgrown(service, restore))
    return Undeleted(undeleted=facts["undeleted"])


def undelete_prefix(
    service: Service, tenant: str, prefix: str, since: int | None, ttl: float | None, pager: Pager | None = None
) -> Undeleted:
    """Undo the release or expiry of the holds under a prefix, also on payloads that something else still holds."""
    ends_after = (since or 0) - 1

    def restore(session: Session, keys: list[HoldKey]) -> set[str]:
        kept = holding.lock_those_kept(service, session, tenant, (key.digest for key in keys))
        restored = {
            digest: payload
            for name, digest in keys
            if (payload := kept.get(digest))
            and holds.restore(session, payload, name, _until(service, payload, ttl), ends_after)
        }
        holding.settle_within_stores(service, session, restored.values())
        return set(restored)

    def restore_batch(keys: list[HoldKey]) -> None:
        digests.update(holding.write_moving_outgrown(service, partial(restore, keys=keys), pager))
        facts["undeleted"] = len(digests)

    selection, digests = holding.matching(None, prefix), set[str]()
    fetch = partial(holding.selected_keys, service, tenant, selection, ends_after=ends_after)
    with audit.recording("undelete", tenant=tenant, prefix=prefix, undeleted=0) as facts:
        (pager or Pager()).each(fetch, restore_batch)
    return Undeleted(undeleted=len(digests))


def undelete_since(
    service: Service, caller: Caller, tenant: str | None, since: int, ttl: float | None, pager: Pager | None = None
) -> Undeleted:
    """Every payload that has ended since then, or is about to after a release: in one tenant, or all of the key's."""
    if tenant is None:
        tenants = [each for each in service.database.read(usage.tenants) if caller.covers(each)]
    else:
        tenants = [caller.tenant(tenant)]
    pager, ends_by = pager or Pager(), times.after(caller.now, service.settings.release_grace)
    left = (each for each in tenants if each >= pager.after.name and not pager.cursor)
    return Undeleted(undeleted=sum(_undelete_between(service, each, since, ends_by, ttl, pager) for each in left))


def _undelete_between(service: Service, tenant: str, since: int, ends_by: int, ttl: float | None, pager: Pager) -> int:
    def restore(session: Session, keys: list[HoldKey]) -> int:
        kept = holding.lock_those_kept(service, session, tenant, (key.digest for key in keys)).values()
        return _restore(service, session, [each for each in kept if since <= each.ends_at <= ends_by], since, ttl)

    def restore_batch(keys: list[HoldKey]) -> None:
        facts["undeleted"] += holding.write_moving_outgrown(service, partial(restore, keys=keys), pager)

    fetch = partial(listing.payload_keys, service, tenant, ends_after=since - 1, ends_by=ends_by)
    with audit.recording("undelete", tenant=tenant, since=times.written(since), undeleted=0) as facts:
        pager.each(fetch, restore_batch)
    return int(facts["undeleted"])


def _restore(service: Service, session: Session, kept: Sequence[Payload], since: int | None, ttl: float | None) -> int:
    """Restore the holds that have ended since then, or else those that ended last. Gives how many payloads had any."""
    changed = []
    for payload in kept:
        start, until = payload.ends_at if since is None else since, _until(service, payload, ttl)
        restored = holds.restore(session, payload, None, until, start - 1)
        if not payload.held and (payload.ttl_ends_at >= start or not restored):
            changed.append(payload._replace(ttl_ends_at=until))
        elif restored:
            changed.append(payload)
    return len(holding.settle_within_stores(service, session, changed))


def _until(service: Service, payload: Payload, ttl: float | None) -> int:
    assert payload.blob is not None
    default = service.sites.get(payload.blob.store_id).cap(service.settings.default_ttl)
    return times.after(payload.seen_at, ttl or default)
