"""Keys that may have bytes under them and are no payload's blob.

reserved --commit, or the lease lapses on a sealed blob--> a payload's blob --> doomed --deleted--> forgotten
    `--the upload fails, or the lease lapses--> abandoned --deleted--> recheck --a day, deleted--> forgotten
"""

import secrets
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import bindparam, func, select

from coatcheck_app.catalog.queries import Query, Row, Session, among, candidates, matching, number, parameters
from coatcheck_app.catalog.schema import loose_keys

RESERVED, ABANDONED, RECHECK, DOOMED = "reserved", "abandoned", "recheck", "doomed"
_RECHECK_AFTER = 86_400_000
_RETRY_AFTER = 300_000

_key = loose_keys.c.key == bindparam("key")
_reserved = loose_keys.c.state == RESERVED
_due = (*matching(loose_keys, "store_id"), loose_keys.c.due_at <= number("now"))

_PUT = Query(
    lambda insert: (
        insert(loose_keys)
        .values(parameters("key", "store_id", "state", "due_at"))
        .on_conflict_do_update(index_elements=["key"], set_=parameters("state", "due_at"))
    )
)
_RENEW = Query(loose_keys.update().where(_key, _reserved).values(parameters("due_at")))
_END_LEASE = Query(loose_keys.delete().where(_key, _reserved))
_FORGET = Query(loose_keys.delete().where(_key, *matching(loose_keys, "state")))
_FIND = Query(select(loose_keys.c.key, loose_keys.c.state).where(_key).with_for_update())
_AMONG = Query(select(loose_keys.c.key, loose_keys.c.state).where(among(loose_keys.c.key)))
_some_due = (
    select(loose_keys.c.key, loose_keys.c.state).where(*_due).limit(number("limit")).with_for_update(skip_locked=True)
)
_DUE = Query(_some_due.where(~_reserved).order_by(loose_keys.c.due_at))
_LAPSED = Query(_some_due.where(_reserved, loose_keys.c.key > bindparam("after")).order_by(loose_keys.c.key))
_ABANDON = Query(
    loose_keys.update().where(_key, _reserved, loose_keys.c.due_at <= number("now")).values(state=ABANDONED, due_at=0)
)
_COUNT_DUE = Query(select(loose_keys.c.state, func.count().label("keys")).where(*_due).group_by(loose_keys.c.state))


def reserve(session: Session, store_id: str, count: int, lease: int) -> list[str]:
    # The time in front keeps the indexes' writes together, and the one ending a disk's.
    ending = secrets.token_hex(1)
    keys = [f"{session.now:012x}{secrets.token_hex(9)}{ending}" for _ in range(count)]
    session.run_each(_PUT, _each(keys), store_id=store_id, state=RESERVED, due_at=session.now + lease)
    return keys


def renew(session: Session, keys: Collection[str], lease: int) -> bool:
    """Whether all were still reserved."""
    return session.run_each(_RENEW, _each(sorted(keys)), due_at=session.now + lease) == len(keys)


def end_leases(session: Session, keys: Collection[str]) -> bool:
    """The keys become blobs, or were never written to. False if the sweeper has claimed one."""
    return session.run_each(_END_LEASE, _each(keys)) == len(keys)


def lock(session: Session, key: str) -> Row:
    return session.one(_FIND, key=key)


def queue(session: Session, store_id: str, keys: Iterable[str], state: str, claimed: bool = False) -> None:
    """Queue keys for deletion. A claimed key is left to the caller for a while."""
    due_at = session.now + _RETRY_AFTER if claimed else 0
    session.run_each(_PUT, _each(keys), store_id=store_id, state=state, due_at=due_at)


def states_among(session: Session, keys: Sequence[str]) -> dict[str, str]:
    return dict(session.rows(_AMONG, **candidates(keys)))


def lapsed(session: Session, store_id: str, after: str, limit: int) -> list[str]:
    """Reserved keys that nobody renews, less those that are being committed."""
    return [row.key for row in session.rows(_LAPSED, store_id=store_id, now=session.now, after=after, limit=limit)]


def abandon_lapsed(session: Session, keys: Iterable[str]) -> None:
    """No upload can commit under them afterwards."""
    session.run_each(_ABANDON, _each(keys), now=session.now)


def claim_due(session: Session, store_id: str, limit: int) -> dict[str, str]:
    """Keys to delete now, with their states."""
    due = session.rows(_DUE, store_id=store_id, now=session.now, limit=limit)
    session.run_each(_PUT, (row._asdict() for row in due), store_id=store_id, due_at=session.now + _RETRY_AFTER)
    return dict(due)


def confirm_deleted(session: Session, store_id: str, states: dict[str, str]) -> None:
    # An abandoned key's writer may still be alive, and its bytes may land late.
    abandoned = [key for key, state in states.items() if state == ABANDONED]
    session.run_each(_PUT, _each(abandoned), store_id=store_id, state=RECHECK, due_at=session.now + _RECHECK_AFTER)
    session.run_each(_FORGET, ({"key": key, "state": state} for key, state in states.items() if state != ABANDONED))


def count_due(session: Session, store_id: str) -> dict[str, int]:
    return dict(session.rows(_COUNT_DUE, store_id=store_id, now=session.now))


def _each(keys: Iterable[str]) -> Iterable[dict[str, str]]:
    return ({"key": key} for key in keys)
