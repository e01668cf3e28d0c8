"""Each store's sweep clock: the milliseconds for which sweepers have run on it. No date or outage moves it."""

from sqlalchemy import select

from coatcheck_app.catalog.queries import Query, Session, greater, matching, number, parameters
from coatcheck_app.catalog.schema import stores

_this = matching(stores, "id")
_READ = Query(select(stores.c.sweep_clock).where(*_this))
_LOCK = Query(select(stores).where(*_this).with_for_update())
_ADVANCE = Query(stores.update().where(*_this).values(sweep_clock=greater(stores.c.sweep_clock, number("to"))))
_SKIP = Query(stores.update().values(sweep_clock=stores.c.sweep_clock + number("by")))
_SET_HORIZON = Query(stores.update().where(*_this).values(parameters("horizon", "next_horizon", "next_horizon_at")))


def read(session: Session, store_id: str) -> int:
    return int(session.one(_READ, id=store_id)[0])


def advance(session: Session, store_id: str, to: int) -> int:
    """To a reading, and not by an amount, so that several sweepers do not make it run faster."""
    session.run(_ADVANCE, id=store_id, to=to)
    return read(session, store_id)


def skip(session: Session, seconds: float) -> None:
    """For tests: as if sweepers had run for this long."""
    session.run(_SKIP, by=round(seconds * 1000))


def advance_horizon(session: Session, store_id: str, window: int) -> int:
    """A date that every sweep of a whole undelete window has seen as past. What ended before it can be forgotten."""
    row = session.one(_LOCK, id=store_id)
    horizon, following, due = min(row.horizon, session.now), min(row.next_horizon, session.now), row.next_horizon_at
    if row.sweep_clock >= due or not window:
        horizon, following, due = following if window else session.now, session.now, row.sweep_clock + window
    session.run(_SET_HORIZON, id=store_id, horizon=horizon, next_horizon=following, next_horizon_at=due)
    return int(horizon)
