"""Sums over payloads, in statements short enough to run beside traffic."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import bindparam, case, func, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from coatcheck_app.catalog.queries import Query, Row, Session, greater, matching, number
from coatcheck_app.catalog.schema import AWAITING_RELEASE, NEVER, NOT_SOFT_DELETED, holds, payloads

_SLICE = 20_000
_DAY = 86_400_000
HORIZONS = {"ended": 0, "hour": _DAY // 24, "day": _DAY, "week": 7 * _DAY, "month": 31 * _DAY}
_AGES = {"day": _DAY, "week": 7 * _DAY, "month": 31 * _DAY, "year": 366 * _DAY}
_EXPIRY_NOTICE = 5 * _DAY


class Tally(NamedTuple):
    store_id: str
    ends: str
    """The first of `HORIZONS` that it ends within, or else `later`, `never` or `soft-deleted`."""
    payloads: int
    size: int
    stored_size: int
    compressed_away: int


_c = payloads.c
_ends = case(
    ((_c.delete_at > 0) & (_c.ends_at <= number("ended")), "soft-deleted"),
    *((_c.ends_at <= number(name), name) for name in HORIZONS),
    (_c.ends_at < number("never"), "later"),
    else_="never",
)
_slice = (
    select(_c.store_id, _ends.label("ends"), _c.size, _c.stored_size)
    .where(*matching(payloads, "tenant"), _c.digest >= bindparam("low"), _c.digest < bindparam("high"))
    .where(_c.blob_key.is_not(None))
    .subquery()
)
_s = _slice.c
_TALLY = Query(
    select(
        _s.store_id,
        _s.ends,
        func.count(),
        func.sum(_s.size),
        func.sum(_s.stored_size),
        func.sum(greater(_s.size, _s.stored_size) - _s.stored_size),  # encryption alone makes a blob larger
    ).group_by(_s.store_id, _s.ends)
)
_overdue = (
    select(_c.ends_at)
    .where(*matching(payloads, "store_id"), NOT_SOFT_DELETED, _c.ends_at <= number("now"))
    .order_by(_c.ends_at)
    .limit(number("limit"))
    .subquery()
)
_OVERDUE = Query(select(func.count(), func.min(_overdue.c.ends_at)))
_expiring = select(holds.c.tenant, holds.c.consumer).where(
    AWAITING_RELEASE, holds.c.expires_at > number("now"), holds.c.expires_at <= number("soon")
)
_COUNT_EXPIRING = Query(
    select(func.count()).select_from(_expiring.order_by(holds.c.expires_at).limit(number("limit")).subquery())
)
# The limit keeps SQLite from grouping by way of the index of all consumers' holds.
_by_expiry = _expiring.add_columns(holds.c.expires_at).order_by(holds.c.expires_at).limit(number("limit")).subquery().c
_EXPIRING_CONSUMERS = Query(
    select(_by_expiry.tenant, _by_expiry.consumer, func.count(), func.min(_by_expiry.expires_at))
    .group_by(_by_expiry.tenant, _by_expiry.consumer)
    .order_by(func.min(_by_expiry.expires_at), _by_expiry.tenant, _by_expiry.consumer)
)


class _FirstSegment(FunctionElement[str]):
    inherit_cache = True


@compiles(_FirstSegment, "sqlite")
def _sqlite_first_segment(*_: Any, **__: Any) -> str:
    return "substr(name, 1, instr(name || '/', '/') - 1)"


@compiles(_FirstSegment, "postgresql")
def _postgresql_first_segment(*_: Any, **__: Any) -> str:
    return "split_part(name, '/', 1)"


_age = case(*((holds.c.placed_at > number(name), name) for name in _AGES), else_="older")
_endless = (
    select(_FirstSegment().label("prefix"), _age.label("age"))
    .where(*matching(holds, "tenant"), holds.c.digest >= bindparam("low"), holds.c.digest < bindparam("high"))
    .where(holds.c.ends_at == number("never"))
    .subquery()
)
_ENDLESS = Query(select(*_endless.c, func.count()).group_by(*_endless.c))


def slices(payload_count: int) -> Sequence[tuple[str, str]]:
    """Ranges that cover every digest. Digests are uniform, so each has about as many payloads."""
    count = payload_count // _SLICE + 1
    return list(pairwise([*(f"sha256:{index * 2**32 // count:08x}" for index in range(count)), "sha256:g"]))


def tally(session: Session, tenant: str, digests: tuple[str, str], now: int) -> list[Tally]:
    limits = {name: now + span for name, span in HORIZONS.items()}
    rows = session.rows(_TALLY, tenant=tenant, low=digests[0], high=digests[1], never=NEVER, **limits)
    return [Tally(store_id, ends, *map(int, sums)) for store_id, ends, *sums in rows]


def endless_holds(session: Session, tenant: str, digests: tuple[str, str], now: int) -> list[Row]:
    """First segment, age and count."""
    limits = {name: now - span for name, span in _AGES.items()}
    return session.rows(_ENDLESS, tenant=tenant, low=digests[0], high=digests[1], never=NEVER, **limits)


def overdue(session: Session, store_id: str, limit: int) -> tuple[int, int]:
    """How many payloads wait for the sweeper, up to `limit`, and the longest wait in milliseconds."""
    count, first = session.one(_OVERDUE, store_id=store_id, now=session.now, limit=limit)
    return count, 0 if first is None else session.now - first


def count_expiring_holds(session: Session, limit: int) -> int:
    """Consumers' holds that will soon end unreleased, up to `limit`."""
    return int(session.one(_COUNT_EXPIRING, now=session.now, soon=session.now + _EXPIRY_NOTICE, limit=limit)[0])


def expiring_consumers(session: Session) -> list[Row]:
    """Whose those holds are: tenant, consumer, count and first end. The most urgent come first."""
    return session.rows(_EXPIRING_CONSUMERS, now=session.now, soon=session.now + _EXPIRY_NOTICE, limit=NEVER)
