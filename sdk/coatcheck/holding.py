"""The holds that a call asks for, checked the same way by the SDK and the service."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from coatcheck.control import Control
from coatcheck.errors import InvalidRequestError
from coatcheck.names import MAX_HOLDS_A_CALL, check_consumer, check_hold_name
from coatcheck.units import Duration, parse_ttl


@dataclass(frozen=True, slots=True)
class Holding:
    ttl: float | None = None
    """Seconds, infinity for never, or None for the service's default."""
    names: tuple[str, ...] = ()
    """With none, the payload's TTL hold is meant."""
    locked: bool = False
    message_hold: str | None = None
    """The envelope's `payload.hold`, under which the consumers' names lie."""

    @classmethod
    def of(
        cls,
        control: Control,
        ttl: Duration | None,
        hold: str | Iterable[str] | None,
        consumers: str | Iterable[str] | None = None,
        locked: bool = False,
    ) -> "Holding":
        if ttl is None and hold is None and consumers is None and not locked:
            return DEFAULT_HOLDING
        seconds = None if ttl is None else parse_ttl(ttl)
        names, message_hold = _listed(hold), None
        if consumers := _listed(consumers):
            message_hold = control.message_hold()
            names += [consumer_hold(message_hold, consumer) for consumer in consumers]
        if len(names) > MAX_HOLDS_A_CALL:
            raise InvalidRequestError(f"one call places at most {MAX_HOLDS_A_CALL} holds")
        if seconds == math.inf and not names:
            raise InvalidRequestError("ttl=never needs a named hold, as nothing could end it otherwise")
        if locked and (not names or seconds in (None, math.inf)):
            raise InvalidRequestError("a locked hold needs a name and a finite ttl")
        return cls(seconds, tuple(sorted(set(map(check_hold_name, names)))), locked, message_hold)

    def is_of_consumer(self, name: str) -> bool:
        return name.rpartition("/")[0] == self.message_hold

    def consumer_of(self, name: str) -> str | None:
        return check_consumer(name.rpartition("/")[2]) if self.is_of_consumer(name) else None

    def to_query(self) -> dict[str, Any]:
        return {"ttl": ttl_text(self.ttl), "hold": self.names, "locked": self.locked, "message_hold": self.message_hold}


DEFAULT_HOLDING = Holding()


def consumer_hold(message_hold: str, consumer: str) -> str:
    return f"{message_hold}/{check_consumer(consumer)}"


def ttl_text(seconds: float | None) -> str | None:
    return None if seconds is None else "never" if seconds == math.inf else f"{seconds:.3f}"


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
