"""The catalog's one row about itself, and the stores that it knows."""

from sqlalchemy import bindparam, select

from coatcheck_app.catalog.queries import Query, Row, Session, number, parameters
from coatcheck_app.catalog.schema import identity, stores

_IDENTITY = Query(select(identity))
_PAUSE = Query(identity.update().values(deletion_paused=bindparam("paused")))
_ADVANCE = Query(identity.update().values(clock_offset=identity.c.clock_offset + number("by")))
_STORES = Query(select(stores))
_REGISTER = Query(
    lambda insert: (
        insert(stores)
        .values(parameters("id", "name", "volatile") | {"sweep_counter": 0})
        .on_conflict_do_update(index_elements=["id"], set_=parameters("name", "volatile"))
    )
)
_SET_ID = Query(identity.update().values(parameters("id")))


def read(session: Session) -> Row:
    return session.one(_IDENTITY)


def pause_deletion(session: Session, paused: bool) -> None:
    session.run(_PAUSE, paused=paused)


def advance_clock(session: Session, seconds: float) -> None:
    """For tests: every worker and replica sees the time jump."""
    session.run(_ADVANCE, by=round(seconds * 1000))


def known_stores(session: Session) -> list[Row]:
    return session.rows(_STORES)


def register_store(session: Session, store_id: str, name: str, volatile: bool) -> None:
    session.run(_REGISTER, id=store_id, name=name, volatile=volatile)


def set_id(session: Session, catalog_id: str) -> None:
    session.run(_SET_ID, id=catalog_id)
