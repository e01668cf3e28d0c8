"""Named holds, and the payload's end that follows from them. The caller has locked the payloads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, case, func, select, tuple_

from coatcheck.replies import GoneReason
from coatcheck_app.catalog import payloads
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Query, Row, Session, greater, lesser, matching, number, parameters
from coatcheck_app.catalog.schema import Name, holds


class HoldKey(NamedTuple):
    name: str
    digest: str


class Term(NamedTuple):
    """A hold to place. With no name it is the TTL hold."""

    name: str
    until: int
    locked_until: int = 0
    consumer: str | None = None


class NameRange(NamedTuple):
    """The names from `low` up to, but without, `high`."""

    low: str
    high: str

    @classmethod
    def exactly(cls, name: str) -> "NameRange":
        return cls(name, name + "\x01")  # no name has a control character

    @classmethod
    def below(cls, prefix: str) -> "NameRange":
        return cls(prefix + "/", prefix + "0")  # "0" follows "/"


class Selection(NamedTuple):
    """The holds in these ranges, which are in order. With a consumer, only that one's."""

    ranges: Sequence[NameRange]
    consumer: str | None = None


_c = holds.c
_this = matching(holds, "tenant", "name", "digest")
_of_payload = matching(holds, "tenant", "digest")
_live = _c.ends_at > number("now")
_locked = _c.locked_until > number("now")
# A hold that has ended starts afresh. A live one keeps the expiry that it was granted, if that is later.
_expiry = case((_live, greater(_c.expires_at, number("until"))), else_=number("until"))
_placed = {"expires_at": _expiry, "ends_at": _expiry, "released_at": None}

_PLACE = Query(
    lambda insert: (
        insert(holds)
        .values(parameters("tenant", "name", "digest", "consumer", "all_consumers"))
        .values(
            expires_at=number("until"), ends_at=number("until"), locked_until=number("lock"), placed_at=number("now")
        )
        .on_conflict_do_update(
            index_elements=["tenant", "name", "digest"],
            set_={
                **_placed,
                "locked_until": greater(_c.locked_until, number("lock")),
                "placed_at": case((_live, _c.placed_at), else_=number("now")),
                **{name: func.coalesce(bindparam(name), _c[name]) for name in ("consumer", "all_consumers")},
            },
        )
    )
)
_recent = _c.ends_at > number("ends_after")
_recent_if_released = _c.released_at.is_(None) | (_c.ends_at > number("released_ends_after"))
_RENEW = Query(holds.update().where(*_this, _recent, _recent_if_released).values(_placed))
_granted = greater(_c.expires_at, number("until"))
_restoring = (
    holds.update()
    .where(*_of_payload, _recent, ~_live | _c.released_at.is_not(None))
    .values(expires_at=_granted, ends_at=_granted, released_at=None)
)
_RESTORE_ALL, _RESTORE_NAMED = Query(_restoring), Query(_restoring.where(*matching(holds, "name")))
_RELEASE = Query(
    holds.update()
    .where(*_this, _live, ~_locked)
    .values(released_at=func.coalesce(_c.released_at, number("now")), ends_at=lesser(_c.ends_at, number("until")))
)
_FIND = Query(select(holds).where(*_this, _live))
_FIND_EVEN_ENDED = Query(select(_c.name).where(*_this))
_LATEST = Query(select(holds).where(*_of_payload, _live).order_by(_c.ends_at.desc()).limit(number("limit")))
_ANY_LOCKED = Query(select(_c.name).where(*_of_payload, _live, _locked).limit(1))
_of_name = (*matching(holds, "tenant", "name"), _live)
_NAMED = Query(select(_c.name, _c.digest).where(*_of_name))
_COUNT_NAMED = Query(select(func.count()).where(*_of_name))
_page = (
    select(holds)
    .where(
        *matching(holds, "tenant"),
        tuple_(_c.name, _c.digest) > tuple_(bindparam("name", type_=Name), bindparam("digest", type_=Name)),
    )
    .where(_c.name < bindparam("high"), _recent, _recent_if_released)
    .order_by(_c.name, _c.digest)
    .limit(number("limit"))
)
_PAGE, _PAGE_OF_CONSUMER = Query(_page), Query(_page.where(*matching(holds, "consumer")))
_NEXT_CONSUMER = Query(
    select(_c.consumer)
    .where(*matching(holds, "tenant"), _c.consumer > bindparam("after"))
    .order_by(_c.consumer)
    .limit(1)
)
_ended = select(_c.tenant, _c.name, _c.digest).where(~_live).limit(number("limit")).with_for_update(skip_locked=True)
_PURGE = Query(holds.delete().where(tuple_(_c.tenant, _c.name, _c.digest).in_(_ended)))


def insert_payload(
    session: Session, tenant: str, digest: str, size: int, blob: Blob, terms: Sequence[Term]
) -> Payload | None:
    """A new payload with its holds, or None if the tenant has or had these bytes. The caller counts its usage."""
    last, now = max(terms, key=lambda term: (term.until, not term.name, term.name)), session.now
    payload = Payload(
        tenant, digest, size, now, _ttl_end(terms), last.until, "expired", last.name or None, 0, blob, now
    )
    if not payloads.insert(session, payload):
        return None
    _place_named(session, [payload], terms)
    return payload


def place(session: Session, locked: Sequence[Payload], terms: Sequence[Term]) -> list[Payload]:
    """Gives the payloads with their new TTL holds, which `settle` saves."""
    _place_named(session, locked, terms)
    return [payload._replace(ttl_ends_at=max(payload.ttl_ends_at, _ttl_end(terms))) for payload in locked]


def _place_named(session: Session, locked: Sequence[Payload], terms: Sequence[Term]) -> None:
    for name, until, lock, consumer in terms:
        if name:
            rows = ({"tenant": each.tenant, "digest": each.digest} for each in locked)
            everyone = consumer and "/".join(sorted({term.consumer for term in terms if term.consumer}))
            values = {"name": name, "until": until, "lock": lock, "consumer": consumer, "all_consumers": everyone}
            session.run_each(_PLACE, rows, now=session.now, **values)


def renew(
    session: Session, tenant: str, keys: Iterable[HoldKey], until: int, ends_after: int, released_ends_after: int
) -> int:
    """Holds that end after `ends_after`. A released one must also end after `released_ends_after`."""
    limits = {"ends_after": ends_after, "released_ends_after": released_ends_after}
    return session.run_each(_RENEW, _each(keys), tenant=tenant, now=session.now, until=until, **limits)


def restore(session: Session, payload: Payload, name: str | None, until: int, ends_after: int) -> int:
    """Undo the release or expiry of one hold, or of all that end after `ends_after`."""
    values = {"tenant": payload.tenant, "digest": payload.digest, "name": name, "until": until}
    return session.run(_RESTORE_NAMED if name else _RESTORE_ALL, now=session.now, ends_after=ends_after, **values)


def release(session: Session, tenant: str, keys: Sequence[HoldKey], grace: int) -> tuple[int, int]:
    """How many are now released, and how many stay because they are locked."""
    released = session.run_each(_RELEASE, _each(keys), tenant=tenant, now=session.now, until=session.now + grace)
    if released == len(keys):
        return released, 0
    rows = (session.one(_FIND, tenant=tenant, now=session.now, **key._asdict()) for key in keys)
    return released, sum(row is not None and row.locked_until > session.now for row in rows)


def settle(session: Session, changed: Iterable[Payload]) -> list[Payload]:
    """Write each payload's end anew, from its TTL hold and its named holds."""
    settled = []
    for payload in changed:
        # A hold that was released with no grace has just ended, and still explains the tombstone.
        last = session.one(_LATEST, tenant=payload.tenant, digest=payload.digest, now=session.now - 1, limit=1)
        if last is None and max(payload.ends_at, payload.ttl_ends_at) <= session.now:
            settled.append(payload)  # it had ended, and keeps its reason
        elif last is None or last.ends_at <= payload.ttl_ends_at:
            ends_at = max(payload.ttl_ends_at, min(payload.ends_at, session.now))
            settled.append(payload._replace(ends_at=ends_at, end_reason="expired", last_hold=None))
        else:
            reason: GoneReason = "released" if last.ends_at < last.expires_at else "expired"
            settled.append(payload._replace(ends_at=last.ends_at, end_reason=reason, last_hold=last.name))
    payloads.save_ends(session, settled)
    payloads.set_delete_at(session, [(payload, 0) for payload in settled if payload.delete_at and payload.held])
    return [payload._replace(delete_at=0) if payload.held else payload for payload in settled]


def live_on(session: Session, payload: Payload, limit: int) -> list[Row]:
    """The longest-lasting first."""
    return session.rows(_LATEST, tenant=payload.tenant, digest=payload.digest, now=payload.seen_at, limit=limit)


def named(session: Session, tenant: str, name: str) -> list[HoldKey]:
    return list(map(HoldKey._make, session.rows(_NAMED, tenant=tenant, name=name, now=session.now)))


def count_named(session: Session, tenant: str, name: str) -> int:
    return int(session.one(_COUNT_NAMED, tenant=tenant, name=name, now=session.now)[0])


def locked_name(session: Session, payload: Payload) -> str | None:
    row = session.one(_ANY_LOCKED, tenant=payload.tenant, digest=payload.digest, now=session.now)
    return None if row is None else str(row.name)


def is_known(session: Session, tenant: str, key: HoldKey) -> bool:
    """Whether it is live, or has ended and is not yet purged."""
    return session.one(_FIND_EVEN_ENDED, tenant=tenant, **key._asdict()) is not None


def page(
    session: Session,
    tenant: str,
    selection: Selection,
    after: HoldKey | None,
    limit: int,
    ends_after: int | None = None,
    released_ends_after: int = -1,
) -> list[Row]:
    """Holds in order of name and digest, by default the live ones."""
    query = _PAGE if selection.consumer is None else _PAGE_OF_CONSUMER
    values = {
        "tenant": tenant,
        "consumer": selection.consumer,
        "ends_after": session.now if ends_after is None else ends_after,
        "released_ends_after": released_ends_after,
    }
    rows: list[Row] = []
    for names in selection.ranges:
        start = max(HoldKey(names.low, ""), after or HoldKey("", ""))
        if len(rows) < limit:
            rows += session.rows(query, high=names.high, limit=limit - len(rows), **values, **start._asdict())
    return rows


def consumers(session: Session, tenant: str, limit: int) -> list[str]:
    """The first few, with one step through the index for each."""
    found = [""]
    while len(found) <= limit and (row := session.one(_NEXT_CONSUMER, tenant=tenant, after=found[-1])):
        found.append(row.consumer)
    return found[1:]


def purge_ended(session: Session, before: int, limit: int) -> int:
    return session.run(_PURGE, now=before, limit=limit)


def _ttl_end(terms: Sequence[Term]) -> int:
    return max((term.until for term in terms if not term.name), default=0)


def _each(keys: Iterable[HoldKey]) -> Iterable[dict[str, str]]:
    return (key._asdict() for key in keys)
