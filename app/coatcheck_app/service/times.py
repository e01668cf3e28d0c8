"""The catalog's milliseconds, to and from what callers see."""

import math
import re
from datetime import UTC, datetime, timedelta

from coatcheck.errors import InvalidRequestError
from coatcheck.units import parse_duration
from coatcheck_app.catalog.schema import NEVER

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def after(now: int, seconds: float) -> int:
    return NEVER if seconds == math.inf else now + milliseconds(seconds)


def parse_past(text: str, now: int) -> int:
    """How long ago, or a time with its zone."""
    if re.fullmatch(r"[\d.\s]+", text):  # it may be a Unix time or a date, which as seconds would cover everything
        raise InvalidRequestError(f"{text!r:.80} has no unit: write 2h or 90s, or a time such as 2027-01-05T10:00Z")
    if not re.match(r"\s*\d{4}-", text):
        return max(now - milliseconds(parse_duration(text)), 0)
    try:
        past = (datetime.fromisoformat(text.strip().upper().replace(" UTC", "Z")) - _EPOCH) // timedelta(milliseconds=1)
    except (ValueError, TypeError):  # the second if it has no zone
        raise InvalidRequestError(f"{text!r:.80} is not a time with a zone: write 2027-01-05T10:00Z, or 2h") from None
    if past > now:
        raise InvalidRequestError(f"{text!r:.80} is in the future: it is now {written(now)}")
    return max(past, 0)


def instant(time: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=time)


def expiry(time: int) -> datetime | None:
    return None if time == NEVER else instant(time)


def written(time: int) -> str:
    return "never" if time == NEVER else instant(time).isoformat(timespec="milliseconds").replace("+00:00", "Z")
