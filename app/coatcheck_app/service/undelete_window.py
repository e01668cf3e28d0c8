"""How long a payload's bytes stay after its last hold has ended."""

import time
from functools import partial

from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import fences, payloads, sweep_clocks
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import BATCH, Session
from coatcheck_app.service import times
from coatcheck_app.service.core import Service
from coatcheck_app.settings import Settings

_TICKS_THAT_MAY_BE_LATE = 3


def length(settings: Settings, payload: Payload) -> int:
    """As long again as it was held. If it ended before it began, one of those dates was wrong."""
    longest, held_for = times.milliseconds(settings.undelete_window), payload.ends_at - payload.created_at
    return longest if held_for < 0 else min(held_for, longest)


def is_kept(settings: Settings, payload: Payload) -> bool:
    """Whether it is held, or can be undeleted."""
    return payload.held or (payload.blob is not None and settings.undelete_window > 0)


def earliest_end(settings: Settings, session: Session, payload: Payload) -> int | None:
    """Until when an ended payload can be undeleted, at least. An outage or a pause makes it later."""
    if payload.blob is None or not is_kept(settings, payload):
        return None
    if not payload.delete_at:
        return session.now + length(settings, payload)
    clock = sweep_clocks.read(session, payload.blob.store_id) + margin(settings)
    return session.now + max(payload.delete_at - clock, 0)


def margin(settings: Settings) -> int:
    """A reading of the sweep clock may be a tick old."""
    return times.milliseconds(settings.sweep_clock_tick) if settings.undelete_window else 0


def soft_delete_ended(session: Session, settings: Settings, store_id: str) -> int:
    """Start the window of a batch of payloads, which takes them off their quotas."""
    ended, start = (
        payloads.lock_ended(session, store_id, BATCH),
        sweep_clocks.read(session, store_id) + margin(settings),
    )
    return len(payloads.set_delete_at(session, [(payload, start + length(settings, payload)) for payload in ended]))


def reinstate_held(session: Session, store_id: str) -> int:
    """Take a batch of payloads that are held after all out of the window."""
    held = payloads.lock_held_again(session, store_id, BATCH)
    return len(payloads.set_delete_at(session, [(payload, 0) for payload in held]))


class Timekeeper:
    """Moves a store's sweep clock by the time for which this process has run, and could have deleted."""

    def __init__(self, service: Service, site: Site) -> None:
        self._service, self._site = service, site
        self._last: tuple[int, float] | None = None

    def tick(self) -> None:
        service, last, self._last = self._service, self._last, None
        if not service.fences[self._site.id].check() or service.database.read(fences.pause_reason):
            return
        reading, then = last or (0, time.monotonic())
        elapsed = min(time.monotonic() - then, _TICKS_THAT_MAY_BE_LATE * service.settings.sweep_clock_tick)
        advance = partial(sweep_clocks.advance, store_id=self._site.id, to=reading + int(elapsed * 1000))
        self._last = service.database.write(advance), time.monotonic()
