"""Records. A row names the payload that has its envelopes, and the hold that keeps all they refer to."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, bindparam, or_, select, tuple_

from coatcheck.replies import RecordKind
from coatcheck_app.catalog.queries import Query, Session, matching, number, parameters
from coatcheck_app.catalog.schema import Name, records


class RecordKey(NamedTuple):
    tenant: str
    kind: RecordKind
    key: str


class Entry(NamedTuple):
    digest: str
    hold_name: str
    hold_count: int
    pipeline_id: str | None
    pipeline_version: str | None
    created_at: int
    expires_at: int


_c = records.c
_this = matching(records, *RecordKey._fields)
_entry = [_c[name] for name in Entry._fields]
_pipeline = bindparam("pipeline", type_=Name)

_FIND = Query(select(*_entry).where(*_this, _c.expires_at > number("now")))
_LOCK = Query(select(*_entry).where(*_this).with_for_update())
_INSERT = Query(
    lambda insert: insert(records).values(parameters(*RecordKey._fields, *Entry._fields)).on_conflict_do_nothing()
)
_REPLACE = Query(records.update().where(*_this).values(parameters(*Entry._fields)))
_DELETE = Query(records.delete().where(*_this))
_OF_VERSION = Query(
    select(_c.key)
    .where(*matching(records, "tenant", "kind", "pipeline_version"), or_(_pipeline == "", _c.pipeline_id == _pipeline))
    .limit(number("limit"))
)


def _deleting_some(*conditions: ColumnElement[bool]) -> Query:
    key = (_c.tenant, _c.kind, _c.key)
    some = select(*key).where(*conditions).limit(number("limit")).with_for_update(skip_locked=True)
    return Query(records.delete().where(tuple_(*key).in_(some)))


_PURGE = _deleting_some(_c.expires_at <= number("now"))
_ERASE = _deleting_some(*matching(records, "tenant"))


def find(session: Session, key: RecordKey) -> Entry | None:
    row = session.one(_FIND, now=session.now, **key._asdict())
    return None if row is None else Entry._make(row)


def lock(session: Session, key: RecordKey) -> Entry | None:
    """Also one that has expired."""
    row = session.one(_LOCK, **key._asdict())
    return None if row is None else Entry._make(row)


def insert_or_lock(session: Session, key: RecordKey, entry: Entry) -> Entry | None:
    """The entry that was there first, if any."""
    while not session.run(_INSERT, **key._asdict(), **entry._asdict()):
        if earlier := lock(session, key):  # or else it has just been deleted
            return earlier
    return None


def replace(session: Session, key: RecordKey, entry: Entry) -> None:
    session.run(_REPLACE, **key._asdict(), **entry._asdict())


def delete(session: Session, key: RecordKey) -> None:
    session.run(_DELETE, **key._asdict())


def cached_for(session: Session, tenant: str, version: str, pipeline_id: str | None, limit: int) -> list[str]:
    rows = session.rows(
        _OF_VERSION, tenant=tenant, kind="cache", pipeline_version=version, pipeline=pipeline_id or "", limit=limit
    )
    return [row.key for row in rows]


def purge_expired(session: Session, before: int, limit: int) -> int:
    return session.run(_PURGE, now=before, limit=limit)


def erase_some(session: Session, tenant: str, limit: int) -> int:
    return session.run(_ERASE, tenant=tenant, limit=limit)
