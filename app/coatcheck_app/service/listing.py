"""What is stored, who holds it, and what became of it."""

from functools import partial

from coatcheck.replies import Hold, Page, PayloadDetails, PayloadSummary, Tombstone, Usage
from coatcheck_app.catalog import holds, identity, payloads, usage
from coatcheck_app.catalog.holds import HoldKey, Selection
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import Row
from coatcheck_app.service import reading, times, undelete_window
from coatcheck_app.service.core import Service
from coatcheck_app.service.paging import cursor_at, position_of

_HOLDS_IN_DETAILS = 100


def details(service: Service, tenant: str, digest: str) -> PayloadDetails:
    payload = reading.find(service, tenant, digest)
    if payload is None:
        raise reading.unknown(tenant, digest)
    rows = service.database.read(partial(holds.live_on, payload=payload, limit=_HOLDS_IN_DETAILS + 1))
    store_names = {row.id: row.name for row in service.database.read(identity.known_stores)}
    tombstone = None
    if not payload.held:
        until = service.database.read(partial(undelete_window.earliest_end, service.settings, payload=payload))
        tombstone = Tombstone(
            gone_at=times.instant(payload.ends_at),
            reason=payload.end_reason,
            last_hold=payload.last_hold,
            undelete_until=None if until is None else times.instant(until),
        )
    return PayloadDetails(
        **_summary(payload).model_dump(),
        tenant=tenant,
        store=store_names.get(payload.blob.store_id) if payload.blob else None,
        stored_size=payload.blob.stored_size if payload.blob else None,
        ttl_expires_at=times.instant(payload.ttl_ends_at) if payload.ttl_ends_at > payload.seen_at else None,
        holds=sorted((_hold(row, payload.seen_at) for row in rows[:_HOLDS_IN_DETAILS]), key=lambda hold: hold.name),
        more_holds=len(rows) > _HOLDS_IN_DETAILS,
        tombstone=tombstone,
    )


def page_of_payloads(service: Service, tenant: str, cursor: str | None, limit: int) -> Page[PayloadSummary]:
    after = "" if cursor is None else position_of(cursor).digest
    found = service.database.read(
        lambda session: payloads.page_of_tenant(session, tenant, after, limit + 1, ends_after=session.now)
    )
    following = cursor_at(HoldKey("-", found[limit - 1].digest)) if len(found) > limit else None
    return Page[PayloadSummary](items=list(map(_summary, found[:limit])), cursor=following)


def page_of_holds(service: Service, tenant: str, selection: Selection, cursor: str | None, limit: int) -> Page[Hold]:
    after = None if cursor is None else position_of(cursor)
    rows, now = service.database.read(
        lambda session: (holds.page(session, tenant, selection, after, limit + 1), session.now)
    )
    following = cursor_at(HoldKey(rows[limit - 1].name, rows[limit - 1].digest)) if len(rows) > limit else None
    return Page[Hold](items=[_hold(row, now) for row in rows[:limit]], cursor=following)


def payload_keys(service: Service, tenant: str, after: HoldKey, limit: int, **ends: int) -> list[HoldKey]:
    """Stored payloads, for a `Pager`. The tenant stands as each key's name, so that one cursor can span tenants."""
    start = after.digest if after.name == tenant else ""
    found = service.database.read(lambda session: payloads.page_of_tenant(session, tenant, start, limit, **ends))
    return [HoldKey(tenant, payload.digest) for payload in found]


def usage_of(service: Service, tenant: str) -> Usage:
    count, size, *_ = service.database.read(partial(usage.read, tenant=tenant))
    return Usage(tenant=tenant, payloads=count, bytes=size, quota=service.settings.quota_of(tenant))


def _summary(payload: Payload) -> PayloadSummary:
    return PayloadSummary(
        digest=payload.digest,
        size=payload.size,
        created_at=times.instant(payload.created_at),
        expires_at=times.expiry(payload.ends_at),
    )


def _hold(row: Row, now: int) -> Hold:
    return Hold(
        name=row.name,
        digest=row.digest,
        consumer=row.consumer,
        expires_at=times.expiry(row.ends_at),
        released_at=None if row.released_at is None else times.instant(row.released_at),
        locked_until=times.instant(row.locked_until) if row.locked_until > now else None,
    )
