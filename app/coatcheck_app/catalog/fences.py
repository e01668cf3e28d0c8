"""The catalog's side of each store's fence: the tokens that it made, its epoch, and why deletion is paused."""

import secrets
from typing import Literal

from sqlalchemy import bindparam, func, select, true

from coatcheck_app.catalog.queries import CLOCK, Query, Row, Session, checked_clock, matching, parameters
from coatcheck_app.catalog.schema import identity, stores, sweep_tokens

PauseReason = Literal["foreign", "contested", "locked-out", "lost-commits", "backup", "accepting", "operator"]

_TOKENS_KEPT = 1000
_NUMBER_DIGITS = 12

_this = matching(stores, "id")
_of_store = matching(sweep_tokens, "store_id")
_STATE = Query(select(stores, *CLOCK).select_from(stores.join(identity, true())).where(*_this))
_REASON = Query(select(select(func.max(stores.c.pause_reason)).scalar_subquery(), identity.c.deletion_paused))
_PAUSE = Query(
    stores.update()
    .where(*_this, stores.c.epoch == bindparam("was_epoch"), stores.c.pause_reason == bindparam("was_reason"))
    .values(parameters("pause_reason"))
)
_PAUSE_ALL = Query(stores.update().values(parameters("pause_reason")))
_SET_EPOCH = Query(stores.update().where(*_this).values(parameters("epoch", "sweep_counter")))
_NEWEST = Query(select(func.max(sweep_tokens.c.token)).where(*_of_store))
_FIND = Query(select(sweep_tokens).where(*_of_store, *matching(sweep_tokens, "token")))
_ADD = Query(sweep_tokens.insert().values(parameters("store_id", "token")))
_older = select(sweep_tokens.c.token).where(*_of_store, sweep_tokens.c.token < bindparam("oldest"))
_TRIM = Query(
    sweep_tokens.delete().where(*_of_store, sweep_tokens.c.token.in_(_older.with_for_update(skip_locked=True)))
)


def state(session: Session, store_id: str) -> Row:
    """The store's row. Raises in a catalog that `db copy` has retired, which must leave the marker alone."""
    checked_clock(row := session.one(_STATE, id=store_id))
    return row


def pause_reason(session: Session) -> PauseReason | None:
    """A pause for one store stops deletion in all of them."""
    reason, by_operator = session.one(_REASON)
    return reason or ("operator" if by_operator else None)


def pause(session: Session, seen: Row, reason: PauseReason) -> bool:
    """False if the store's row is no longer as it was `seen`, as when a restore has been accepted since."""
    return session.run(_PAUSE, id=seen.id, was_epoch=seen.epoch, was_reason=seen.pause_reason, pause_reason=reason) > 0


def set_pause_of_all(session: Session, reason: PauseReason | None) -> None:
    session.run(_PAUSE_ALL, pause_reason=reason or "")


def set_epoch(session: Session, store_id: str, epoch: str, sweep_counter: int) -> None:
    session.run(_SET_EPOCH, id=store_id, epoch=epoch, sweep_counter=sweep_counter)


def new_token(session: Session, store_id: str, marked: str) -> str:
    """A number above that of the marker's token and of all of ours, and then random digits."""
    number = max(_number(marked), _newest(session, store_id)) + 1
    add_token(session, store_id, token := f"{number:0{_NUMBER_DIGITS}x}{secrets.token_hex(10)}")
    session.run(_TRIM, store_id=store_id, oldest=f"{max(number - _TOKENS_KEPT, 0):0{_NUMBER_DIGITS}x}")
    return token


def add_token(session: Session, store_id: str, token: str) -> None:
    session.run(_ADD, store_id=store_id, token=token)


def made_token(session: Session, store_id: str, token: str) -> bool:
    """One that is too old to be remembered counts: the store went back, and a rival's would be recent."""
    found = session.one(_FIND, store_id=store_id, token=token)
    return found is not None or _number(token) < _newest(session, store_id) - _TOKENS_KEPT


def _newest(session: Session, store_id: str) -> int:
    return _number(session.one(_NEWEST, store_id=store_id)[0])


def _number(token: str | None) -> int:
    return int(token[:_NUMBER_DIGITS], 16) if token else 0
