"""Payloads and their blobs. Whoever changes a payload or its holds first locks its row."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import and_, bindparam, func, literal, select, tuple_

from coatcheck.replies import GoneReason
from coatcheck_app.catalog import loose_keys, usage
from coatcheck_app.catalog.queries import (
    CLOCK,
    Query,
    Row,
    Session,
    checked_clock,
    matching,
    number,
    parameters,
)
from coatcheck_app.catalog.schema import identity, payloads


class Blob(NamedTuple):
    store_id: str
    blob_key: str
    data_key_id: str | None
    stored_size: int
    frames: bytes


class Payload(NamedTuple):
    tenant: str
    digest: str
    size: int
    created_at: int
    ttl_ends_at: int
    ends_at: int
    end_reason: GoneReason
    last_hold: str | None
    blob: Blob | None
    seen_at: int

    @property
    def held(self) -> bool:
        return self.blob is not None and self.ends_at > self.seen_at

    @property
    def remaining(self) -> float:
        """Seconds until its last hold ends."""
        return (self.ends_at - self.seen_at) / 1000


_FIELDS = Payload._fields[:-2]
_NO_BLOB = dict.fromkeys(Blob._fields)
_c = payloads.c
_this = matching(payloads, "tenant", "digest")
_in_store = _c.store_id == bindparam("in_store")
_ended = _c.ends_at <= number("now")
_without_frames = [*(_c[name] for name in (*_FIELDS, *Blob._fields[:-1])), literal(b"").label("frames")]

_FIND = Query(select(payloads, *CLOCK).select_from(identity.outerjoin(payloads, and_(*_this))))
_HAS_BLOB = Query(select(_c.size).where(*_this, _c.blob_key.is_not(None)))
_LOCK = Query(select(*_without_frames).where(*_this).with_for_update())
_INSERT = Query(lambda insert: insert(payloads).values(parameters(*_FIELDS, *Blob._fields)).on_conflict_do_nothing())
_SET_BLOB = Query(payloads.update().where(*_this).values(parameters(*Blob._fields)))
_SET_END = Query(
    payloads.update()
    .where(*_this)
    .values(parameters("created_at", "ttl_ends_at", "ends_at", "end_reason", "last_hold"))
)
_ENDED = Query(
    select(*_without_frames)
    .where(_in_store, _ended)
    .order_by(_c.ends_at)
    .limit(number("limit"))
    .with_for_update(skip_locked=True)
)
_COUNT_ENDED = Query(select(func.count(), func.coalesce(func.sum(_c.size), 0)).where(_in_store, _ended))
_COUNT_IN_STORE = Query(
    select(func.count(), func.coalesce(func.sum(_c.size), 0), func.max(_c.blob_key)).where(_in_store)
)
_ANY_IN_STORE = Query(select(_c.digest).where(_in_store).limit(1))
_IN_STORE = Query(
    select(*_without_frames)
    .where(_in_store, _c.blob_key > bindparam("after"))
    .order_by(_c.blob_key)
    .limit(number("limit"))
)
_BY_KEY = Query(select(_c.digest).where(_in_store, *matching(payloads, "blob_key")))
_OF_TENANT = Query(
    select(*_without_frames)
    .where(
        *matching(payloads, "tenant"),
        _c.digest > bindparam("after"),
        _c.blob_key.is_not(None),
        _c.ends_at > number("held_at"),
    )
    .order_by(_c.digest)
    .limit(number("limit"))
)
_old_tombstones = (
    select(_c.tenant, _c.digest)
    .where(_c.store_id.is_(None), _ended)
    .limit(number("limit"))
    .with_for_update(skip_locked=True)
)
_PURGE = Query(payloads.delete().where(tuple_(_c.tenant, _c.digest).in_(_old_tombstones)))
_GROW_TTL_HOLDS = Query(
    payloads.update().where(_in_store, _c.ttl_ends_at < number("until")).values(ttl_ends_at=number("until"))
)
_EXTEND_ALL = Query(
    payloads.update()
    .where(_in_store, _c.ends_at < number("until"))
    .values(ends_at=number("until"), end_reason="expired", last_hold=None)
)


def find(session: Session, tenant: str, digest: str) -> Payload | None:
    """The only read that includes the blob's frame table."""
    row = session.one(_FIND, tenant=tenant, digest=digest)
    now = checked_clock(row)
    return None if row.digest is None else _payload(row, now)


def has_blob(session: Session, tenant: str, digest: str) -> bool:
    """For bytes that are likely to be new, as it is much quicker than `find`."""
    return session.one(_HAS_BLOB, tenant=tenant, digest=digest) is not None


def lock(session: Session, tenant: str, digest: str) -> Payload | None:
    row = session.one(_LOCK, tenant=tenant, digest=digest)
    return None if row is None else _payload(row, session.now)


def insert(session: Session, payload: Payload) -> bool:
    """False if the tenant has, or had, these bytes."""
    blob = payload.blob._asdict() if payload.blob else _NO_BLOB
    return session.run(_INSERT, **dict(zip(_FIELDS, payload, strict=False)), **blob) == 1


def replace_blob(session: Session, payload: Payload, blob: Blob) -> Payload:
    if payload.blob is not None:
        loose_keys.queue(session, payload.blob.store_id, [payload.blob.blob_key], loose_keys.DOOMED)
    session.run(_SET_BLOB, tenant=payload.tenant, digest=payload.digest, **blob._asdict())
    return payload._replace(blob=blob)


def save_ends(session: Session, changed: Sequence[Payload]) -> None:
    session.run_each(_SET_END, (dict(zip(_FIELDS, payload, strict=False)) for payload in changed))


def bury(session: Session, locked: Sequence[Payload], claimed: bool = False) -> None:
    """Doom the payloads' blobs, which leaves their rows as tombstones."""
    keys: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, list[int]] = defaultdict(list)
    for payload in locked:
        if payload.blob is not None:
            keys[payload.blob.store_id].append(payload.blob.blob_key)
            sizes[payload.tenant].append(payload.size)
    session.run_each(_SET_BLOB, ({"tenant": each.tenant, "digest": each.digest} for each in locked), **_NO_BLOB)
    for store_id, doomed in keys.items():
        loose_keys.queue(session, store_id, doomed, loose_keys.DOOMED, claimed)
    for tenant, freed in sorted(sizes.items()):
        usage.add(session, tenant, -len(freed), -sum(freed))


def lock_ended(session: Session, store_id: str, limit: int) -> list[Payload]:
    """Payloads that nothing holds, less those that another transaction is working on."""
    return _payloads(session, _ENDED, in_store=store_id, now=session.now, limit=limit)


def count_ended(session: Session, store_id: str) -> tuple[int, int]:
    count, size = session.one(_COUNT_ENDED, in_store=store_id, now=session.now)
    return count, int(size)


def count_in_store(session: Session, store_id: str) -> tuple[int, int, str]:
    """Payloads, their bytes, and the last blob key."""
    count, size, last_key = session.one(_COUNT_IN_STORE, in_store=store_id)
    return count, int(size), last_key or ""


def any_in_store(session: Session, store_id: str) -> bool:
    return session.one(_ANY_IN_STORE, in_store=store_id) is not None


def page_in_store(session: Session, store_id: str, after_key: str, limit: int) -> list[Payload]:
    return _payloads(session, _IN_STORE, in_store=store_id, after=after_key, limit=limit)


def is_blob(session: Session, store_id: str, key: str) -> bool:
    return session.one(_BY_KEY, in_store=store_id, blob_key=key) is not None


def page_of_tenant(session: Session, tenant: str, after: str, limit: int, only_held: bool) -> list[Payload]:
    held_at = session.now if only_held else -1
    return _payloads(session, _OF_TENANT, tenant=tenant, after=after, limit=limit, held_at=held_at)


def purge_tombstones(session: Session, age: int, limit: int) -> int:
    return session.run(_PURGE, now=session.now - age, limit=limit)


def extend_all(session: Session, store_id: str, until: int) -> int:
    """Also those that a named hold keeps for longer get the TTL hold, as the name may be released."""
    session.run(_GROW_TTL_HOLDS, in_store=store_id, until=until)
    return session.run(_EXTEND_ALL, in_store=store_id, until=until)


def _payloads(session: Session, query: Query, **values: object) -> list[Payload]:
    now = session.now
    return [_payload(row, now) for row in session.rows(query, **values)]


def _payload(row: Row, now: int) -> Payload:
    blob = None if row.blob_key is None else Blob._make(row[len(_FIELDS) : len(_FIELDS) + len(Blob._fields)])
    return Payload._make((*row[: len(_FIELDS)], blob, now))
