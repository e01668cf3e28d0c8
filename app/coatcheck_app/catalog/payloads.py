"""Payloads and their blobs. Whoever changes a payload or its holds first locks its row."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, bindparam, func, literal, select, tuple_

from coatcheck.replies import GoneReason
from coatcheck_app.catalog import loose_keys, usage
from coatcheck_app.catalog.queries import (
    CLOCK,
    Query,
    Row,
    Session,
    among,
    candidates,
    checked_clock,
    matching,
    number,
    parameters,
)
from coatcheck_app.catalog.schema import NEVER, NOT_SOFT_DELETED, SOFT_DELETED, holds, identity, payloads
from coatcheck_app.catalog.usage import Counts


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
    delete_at: int
    """By its store's sweep clock. 0 unless it is soft-deleted."""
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
_columns = [_c[name] for name in (*_FIELDS, *Blob._fields)]
_without_frames = [*_columns[:-1], literal(b"").label("frames")]

_FIND = Query(select(*_columns, *CLOCK).select_from(identity.outerjoin(payloads, and_(*_this))))
_HAS_BLOB = Query(select(_c.size).where(*_this, _c.blob_key.is_not(None)))
_LOCK = Query(select(*_without_frames).where(*_this).with_for_update())
_INSERT = Query(lambda insert: insert(payloads).values(parameters(*_FIELDS, *Blob._fields)).on_conflict_do_nothing())
_SET_BLOB = Query(payloads.update().where(*_this).values(parameters(*Blob._fields)))
_CLEAR_BLOB = Query(payloads.update().where(*_this).values(**_NO_BLOB, delete_at=0))
_DROP_HOLDS = Query(holds.delete().where(*matching(holds, "tenant", "digest")))
_SET_END = Query(
    payloads.update()
    .where(*_this)
    .values(parameters("created_at", "ttl_ends_at", "ends_at", "end_reason", "last_hold", "delete_at"))
)


def _locking(order: ColumnElement[int], *conditions: Any) -> Query:
    """A store's first payloads in this order, less those that another transaction is working on."""
    chosen = select(*_without_frames).where(_in_store, *conditions).order_by(order)
    return Query(chosen.limit(number("limit")).with_for_update(skip_locked=True))


_due = (SOFT_DELETED, _c.delete_at <= number("clock"), _c.ends_at + 0 <= number("now"))  # `+ 0` picks the index
_ENDED = _locking(_c.ends_at, NOT_SOFT_DELETED, _ended)
_HELD_AGAIN = _locking(_c.ends_at, SOFT_DELETED, _c.ends_at > number("now"))
_OLDEST_SOFT_DELETED = _locking(_c.ends_at, SOFT_DELETED, _ended)
_DUE = _locking(_c.delete_at, *_due)
_sums = select(func.count(), func.coalesce(func.sum(_c.size), 0)).where(_in_store)
_COUNT_ENDED = Query(_sums.where(NOT_SOFT_DELETED, _ended))
_COUNT_DUE = Query(_sums.where(*_due))
_blobs = select(func.count(), func.coalesce(func.sum(_c.stored_size), 0)).where(_in_store, _ended)
_COUNT_UNHELD = [Query(_blobs.where(condition)) for condition in (SOFT_DELETED, NOT_SOFT_DELETED)]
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
_AMONG = Query(select(_c.blob_key).where(_in_store, among(_c.blob_key)))
_OF_TENANT = Query(
    select(*_without_frames)
    .where(
        *matching(payloads, "tenant"),
        _c.digest > bindparam("after"),
        _c.blob_key.is_not(None),
        _c.ends_at > number("ends_after"),
        _c.ends_at <= number("ends_by"),
    )
    .order_by(_c.digest)
    .limit(number("limit"))
)
_old_tombstones = (
    select(_c.tenant, _c.digest)
    .where(_c.store_id.is_(None), NOT_SOFT_DELETED, _ended)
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
    if payload.blob is not None and payload.blob.blob_key != blob.blob_key:
        loose_keys.queue(session, payload.blob.store_id, [payload.blob.blob_key], loose_keys.DOOMED)
    session.run(_SET_BLOB, tenant=payload.tenant, digest=payload.digest, **blob._asdict())
    if payload.blob is None:  # a tombstone starts a new life
        return payload._replace(blob=blob, created_at=session.now)
    if payload.delete_at and payload.blob.store_id != blob.store_id:  # each store has its own sweep clock
        (payload,) = set_delete_at(session, [(payload, 0)])
    return payload._replace(blob=blob)


def save_ends(session: Session, changed: Sequence[Payload]) -> None:
    session.run_each(_SET_END, (dict(zip(_FIELDS, payload, strict=False)) for payload in changed))


def set_delete_at(session: Session, changes: Sequence[tuple[Payload, int]]) -> list[Payload]:
    """Soft-delete each payload until this reading of the sweep clock, or with 0 count it as stored again."""
    save_ends(session, changed := [payload._replace(delete_at=at) for payload, at in changes])
    before = ((payload.tenant, _counts(payload, -1)) for payload, _ in changes)
    usage.add_each(session, [*before, *((payload.tenant, _counts(payload, 1)) for payload in changed)])
    return changed


def bury(session: Session, locked: Sequence[Payload], claimed: bool = False) -> None:
    """Doom the payloads' blobs, which leaves their rows as tombstones."""
    keys: dict[str, list[str]] = defaultdict(list)
    for blob in filter(None, (payload.blob for payload in locked)):
        keys[blob.store_id].append(blob.blob_key)
    for store_id, doomed in keys.items():
        loose_keys.queue(session, store_id, doomed, loose_keys.DOOMED, claimed)
    forget_blobs(session, locked)


def forget_blobs(session: Session, locked: Sequence[Payload]) -> None:
    """Make tombstones, and queue nothing for deletion."""
    keys = [{"tenant": payload.tenant, "digest": payload.digest} for payload in locked]
    session.run_each(_CLEAR_BLOB, keys)
    session.run_each(_DROP_HOLDS, keys)
    usage.add_each(session, ((payload.tenant, _counts(payload, -1)) for payload in locked if payload.blob))


def end_now(session: Session, locked: Sequence[Payload], reason: GoneReason) -> None:
    """Record why the payloads go. The caller then buries them."""
    ending = {"ttl_ends_at": 0, "ends_at": session.now, "end_reason": reason, "last_hold": None}
    save_ends(session, [payload._replace(**ending) for payload in locked])  # type: ignore[arg-type]


def lock_ended(session: Session, store_id: str, limit: int) -> list[Payload]:
    """Payloads that nothing holds, and that are not yet soft-deleted."""
    return _payloads(session, _ENDED, in_store=store_id, now=session.now, limit=limit)


def lock_held_again(session: Session, store_id: str, limit: int) -> list[Payload]:
    """Soft-deleted payloads whose end now lies ahead, as when a wrong date has been put right."""
    return _payloads(session, _HELD_AGAIN, in_store=store_id, now=session.now, limit=limit)


def lock_oldest_soft_deleted(session: Session, store_id: str, limit: int) -> list[Payload]:
    return _payloads(session, _OLDEST_SOFT_DELETED, in_store=store_id, now=session.now, limit=limit)


def lock_due(session: Session, store_id: str, clock: int, limit: int) -> list[Payload]:
    """Payloads whose undelete window is over at this reading of the sweep clock."""
    return _payloads(session, _DUE, in_store=store_id, now=session.now, clock=clock, limit=limit)


def count_ended(session: Session, store_id: str) -> tuple[int, int]:
    """Payloads and bytes that `lock_ended` would give."""
    count, size = session.one(_COUNT_ENDED, in_store=store_id, now=session.now)
    return count, int(size)


def count_unheld(session: Session, store_id: str) -> tuple[int, int]:
    """The blobs that nothing holds, soft-deleted or not, and their stored bytes."""
    counts, sizes = zip(
        *(session.one(query, in_store=store_id, now=session.now) for query in _COUNT_UNHELD), strict=True
    )
    return sum(counts), int(sum(sizes))


def count_due(session: Session, store_id: str, clock: int) -> tuple[int, int]:
    count, size = session.one(_COUNT_DUE, in_store=store_id, now=session.now, clock=clock)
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


def blob_keys_among(session: Session, store_id: str, keys: Sequence[str]) -> set[str]:
    return {row.blob_key for row in session.rows(_AMONG, in_store=store_id, **candidates(keys))}


def page_of_tenant(
    session: Session, tenant: str, after: str, limit: int, ends_after: int = -1, ends_by: int = NEVER
) -> list[Payload]:
    """Payloads that have a blob, by digest."""
    return _payloads(
        session, _OF_TENANT, tenant=tenant, after=after, limit=limit, ends_after=ends_after, ends_by=ends_by
    )


def purge_tombstones(session: Session, before: int, limit: int) -> int:
    return session.run(_PURGE, now=before, limit=limit)


def extend_all(session: Session, store_id: str, until: int) -> int:
    """Also those that a named hold keeps for longer get the TTL hold, as the name may be released."""
    session.run(_GROW_TTL_HOLDS, in_store=store_id, until=until)
    return session.run(_EXTEND_ALL, in_store=store_id, until=until)


def _counts(payload: Payload, sign: int) -> Counts:
    return Counts(0, 0, sign, sign * payload.size) if payload.delete_at else Counts(sign, sign * payload.size)


def _payloads(session: Session, query: Query, **values: object) -> list[Payload]:
    now = session.now
    return [_payload(row, now) for row in session.rows(query, **values)]


def _payload(row: Row, now: int) -> Payload:
    blob = None if row.blob_key is None else Blob._make(row[len(_FIELDS) : len(_FIELDS) + len(Blob._fields)])
    return Payload._make((*row[: len(_FIELDS)], blob, now))
