"""API keys, of which only the hashes are kept."""

import json
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from coatcheck.replies import Scope
from coatcheck_app.catalog.queries import CLOCK, Query, Row, Session, checked_clock, matching, number, parameters
from coatcheck_app.catalog.schema import api_keys, identity


class ApiKey(NamedTuple):
    id: str
    secret_hash: str
    name: str | None
    tenants: list[str]
    scopes: list[Scope]
    default_tenant: str | None
    created_at: int
    revoked_at: int | None


def _lookup(column: str) -> Query:
    return Query(
        select(api_keys, *CLOCK).select_from(identity.outerjoin(api_keys, api_keys.c[column] == bindparam(column)))
    )


_BY_SECRET, _BY_ID = _lookup("secret_hash"), _lookup("id")
_PUT = Query(
    lambda insert: (
        insert(api_keys)
        .values(parameters(*ApiKey._fields))
        .on_conflict_do_update(index_elements=["id"], set_=parameters("secret_hash", "created_at", "revoked_at"))
    )
)
_REVOKE = Query(
    api_keys.update()
    .where(*matching(api_keys, "id"))
    .values(revoked_at=func.coalesce(api_keys.c.revoked_at, number("now")))
)
_PAGE = Query(select(api_keys).where(api_keys.c.id > bindparam("after")).order_by(api_keys.c.id).limit(number("limit")))


def by_secret(session: Session, secret_hash: str) -> tuple[ApiKey | None, int]:
    """The key, and the time."""
    return _found(session.one(_BY_SECRET, secret_hash=secret_hash))


def by_id(session: Session, key_id: str) -> tuple[ApiKey | None, int]:
    return _found(session.one(_BY_ID, id=key_id))


def put(session: Session, key: ApiKey) -> None:
    session.run(_PUT, **{**key._asdict(), "tenants": json.dumps(key.tenants), "scopes": json.dumps(key.scopes)})


def revoke(session: Session, key_id: str) -> None:
    session.run(_REVOKE, id=key_id, now=session.now)


def page(session: Session, after: str, limit: int) -> list[ApiKey]:
    return [_key(row) for row in session.rows(_PAGE, after=after, limit=limit)]


def _found(row: Row) -> tuple[ApiKey | None, int]:
    return None if row.id is None else _key(row[: len(ApiKey._fields)]), checked_clock(row)


@lru_cache(maxsize=256)
def _key(row: Row) -> ApiKey:
    key = ApiKey._make(row)
    return key._replace(tenants=json.loads(row[3]), scopes=json.loads(row[4]))
