"""Cursors, for listings and for changes that are too large for one call."""

import base64
import math
import time
from collections.abc import Callable
from contextlib import suppress

from coatcheck.errors import InvalidRequestError
from coatcheck.names import check_digest, check_hold_name
from coatcheck_app.catalog.holds import HoldKey
from coatcheck_app.catalog.queries import BATCH

_START = HoldKey(" ", "sha256:" + "0" * 64)  # no name sorts before a space
_SECONDS_A_PAGE = 1


def cursor_at(last: HoldKey) -> str:
    return base64.urlsafe_b64encode(f"{last.digest} {last.name}".encode()).rstrip(b"=").decode()


def position_of(cursor: str) -> HoldKey:
    try:
        digest, name = base64.urlsafe_b64decode(cursor + "==").decode().split(" ", 1)
        return HoldKey(check_hold_name(name), check_digest(digest))
    except ValueError:
        raise _bad_cursor() from None


class _OutOfTimeError(Exception):
    pass


class Pager:
    """Runs a large change in batches: all of it, or with a `limit` one page of it.

    A page is short, so its call does not time out, and a retry repeats that page alone.
    """

    def __init__(self, limit: int | None = None, cursor: str | None = None, now: int = 0) -> None:
        began, _, position = (cursor or f"{now}-{cursor_at(_START)}").partition("-")
        if not (began.isdecimal() and len(began) < 16):
            raise _bad_cursor()
        self.began_at = int(began)
        """When the first page was asked for."""
        self.after = position_of(position)
        self._left = limit or math.inf
        self._deadline = time.monotonic() + _SECONDS_A_PAGE if limit else math.inf

    @property
    def cursor(self) -> str | None:
        """Where the next page starts, if this one is full."""
        return None if self._left > 0 else f"{self.began_at}-{cursor_at(self.after)}"

    def repeat(self, batch: Callable[[int], int]) -> None:
        """`batch` does at most the given number of items, and says how many it did. Stops at none."""
        with suppress(_OutOfTimeError):
            while self._left > 0 and (done := batch(int(min(BATCH, self._left)))):
                self._left -= done
                self.check_time()

    def each(self, fetch: Callable[[HoldKey, int], list[HoldKey]], change: Callable[[list[HoldKey]], object]) -> None:
        """`fetch` gives, in order, at most so many of the keys after one."""

        def batch(limit: int) -> int:
            if keys := fetch(self.after, limit):
                change(keys)
                self.after = keys[-1]
            return len(keys)

        self.repeat(batch)

    def check_time(self) -> None:
        """Ends a page that has taken long. If that is within a batch, the next page begins with that batch."""
        if time.monotonic() > self._deadline:
            self._left = 0
            raise _OutOfTimeError


def _bad_cursor() -> InvalidRequestError:
    return InvalidRequestError("the cursor is not one that this call gave")
