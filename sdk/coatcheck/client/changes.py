"""Calls that may change many things, made a page at a time, so that none times out and a retry repeats little."""

import logging
from collections import Counter
from typing import TypeVar

from coatcheck.client.connection import Query
from coatcheck.client.session import Session
from coatcheck.errors import CorruptError
from coatcheck.replies import Change

log = logging.getLogger("coatcheck.client")

Outcome = TypeVar("Outcome", bound=Change)
_PAGE_SIZE = 256


async def in_pages(session: Session, model: type[Outcome], method: str, path: str, query: Query) -> Outcome:
    """The sum of all pages. A damaged payload fails the call, but only after the other pages are done."""
    counts, cursor, warning, damage = Counter[str](), None, None, None
    while True:
        try:
            page = await session.connection.call(model, method, path, {**query, "limit": _PAGE_SIZE, "cursor": cursor})
        except CorruptError as error:
            cursor, damage = error.facts.pop("cursor", None), error
        else:
            counts.update(page.model_dump(exclude=set(Change.model_fields)))
            cursor, warning = page.cursor, warning or page.warning
        if cursor is None:
            break
    if damage is not None:
        raise damage
    return model.model_validate({**counts, "warning": warning})


def reported(outcome: Outcome, missing_ok: bool = False) -> Outcome:
    """Log what the call left undone. It is not raised: a consumer's work is finished by then, and must not repeat."""
    if outcome.warning and not missing_ok:
        log.warning("%s", outcome.warning)
    if locked := getattr(outcome, "locked", 0):
        log.warning("locked holds kept %d from being released or erased", locked)
    return outcome
