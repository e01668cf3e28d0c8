"""A store has one catalog that may delete from it. A copy of that catalog, or an older state of it, must not.

Each sweep puts a fresh token in the catalog and then in the marker, so the marker's token is always one that the
real catalog made. Whoever finds another pauses, and marks the marker as contested, which pauses the other side.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from coatcheck.errors import StorageFullError, UnavailableError
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.markers import Marker
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import fences
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.fences import PauseReason
from coatcheck_app.catalog.queries import Row

log = structlog.get_logger()
_INTERVALS_OF_PROBATION = 3
_ACCEPT = "run `coatcheck db accept-restore`"
_CHOOSE = f"Stop any copy, and {_ACCEPT} on the real one"
_EXPLANATIONS: dict[PauseReason, str] = {
    "foreign": f"this catalog is a copy or was rolled back, or a copy of it has used its store. {_CHOOSE}",
    "contested": f"a copy of this catalog is using its store. {_CHOOSE}",
    "locked-out": f"another copy of this catalog was accepted for its store. {_CHOOSE}",
    "lost-commits": f"the catalog has lost commits, as in a failover to a lagging standby. To repair it, {_ACCEPT}",
    "backup": f"this catalog is a backup, and lacks the holds placed since. To put it into service, {_ACCEPT}",
    "accepting": f"a restore is being accepted. If that was interrupted, {_ACCEPT} again",
    "operator": "an operator paused it. To resume it, run `coatcheck sweep --resume`",
}


def explain_pause(database: Database) -> str | None:
    """Why deletion is paused and what to do, or None if it is not."""
    reason = database.read(fences.pause_reason)
    return reason and _EXPLANATIONS[reason]


class Fence:
    """One process's watch on one store's marker."""

    def __init__(self, database: Database, site: Site, keyring: Keyring, interval: float) -> None:
        self._database, self._site, self._keyring, self._interval = database, site, keyring, interval
        self._probation_ends: float | None = None
        self._has_trailer_key = False
        self.trusted = False
        """Whether the marker has stayed ours for long enough that a rival would have contested it."""

    def check(self, leave_token: bool = False) -> bool:
        """Whether the marker is this catalog's. If not, deletion is paused."""
        began, is_ours = time.monotonic(), None
        try:
            is_ours = self._check(leave_token or not self.trusted)
        finally:
            if is_ours is False or not (is_ours or self.trusted):  # a rival cannot answer while the store is down
                self._probation_ends, self.trusted = None, False
        if is_ours and (ends := self._probation_ends) is not None and began >= ends:
            self.trusted = True
        return is_ours

    def wait_for_permission(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        """Whether this process may delete now. A new one first waits for a few intervals."""
        while self.check(leave_token=True) and not self._database.read(fences.pause_reason) and not stopping():
            if self.trusted:
                return True
            time.sleep(max(min(self._interval, (self._probation_ends or 0) - time.monotonic()), 0))
        return False

    def take_over(self, epoch: str) -> None:
        """Make the marker ours whatever it says. Catalogs of any other epoch can no longer contest it."""
        while True:
            marker = self.read_marker()
            self._database.write(
                partial(fences.set_epoch, store_id=self._site.id, epoch=epoch, sweep_counter=marker.sweep_counter)
            )
            if self._write(self._with_new_token(replace(marker, epoch=epoch, contested=False))):
                return

    def publish_trailer_keys(self, again: bool = False) -> None:
        """Before the first encrypted blob is written, and `again` after a rotation."""
        while again or not self._has_trailer_key:
            self._keyring.trailer_key_id()  # makes it, if there is none
            keys = self._keyring.for_marker((marker := self.read_marker()).trailer_keys)
            if keys == marker.trailer_keys or self._write(replace(marker, trailer_keys=keys)):
                self._has_trailer_key, again = True, False

    def read_marker(self) -> Marker:
        site = self._site
        marker = site.call(lambda: Marker.read(site.name, site.store))
        if marker is None and site.store.volatile:
            marker = Marker.of(self._database, self._state())
        if marker is None or marker.store_id != site.id:
            raise UnavailableError(f"the store {site.name!r} has lost its marker")
        return marker

    def _check(self, leave_token: bool) -> bool:
        while True:  # a round is repeated only because another process has changed the marker
            state, marker = self._state(), self.read_marker()
            if (conflict := self._conflict(state, marker)) and self.read_marker() != marker:
                continue
            lost: PauseReason | None = "lost-commits" if self._database.lost_commits else None
            if reason := conflict or state.pause_reason or lost:
                if self._pause(state, reason) and conflict == "foreign" and not marker.contested:
                    self._write(replace(marker, contested=True))
                if lost:
                    self._database.lost_commits = False
                return False
            if not leave_token:
                return True
            if self._leave_token(marker):
                return True
            leave_token = not self.trusted

    def _conflict(self, state: Row, marker: Marker) -> PauseReason | None:
        if marker.epoch != state.epoch:
            return "locked-out"
        if marker.token:
            ours = self._database.read(partial(fences.made_token, store_id=state.id, token=marker.token))
        else:
            ours = marker.sweep_counter <= state.sweep_counter
        return "foreign" if not ours else "contested" if marker.contested else None

    def _pause(self, state: Row, reason: PauseReason) -> bool:
        """False if a restore has been accepted meanwhile, or is being accepted."""
        if state.pause_reason in (reason, "accepting"):
            return bool(state.pause_reason == reason)
        if paused := self._database.write(partial(fences.pause, seen=state, reason=reason)):
            log.error(f"deletion is paused: {_EXPLANATIONS[reason]}", store=self._site.name)
        return paused

    def _leave_token(self, marker: Marker) -> bool:
        with suppress(StorageFullError):  # only deleting can make room
            if not self._write(self._with_new_token(marker)):
                return False
        if self._probation_ends is None:
            interval = marker.fence_interval or self._interval
            self._probation_ends = time.monotonic() + _INTERVALS_OF_PROBATION * interval
        return True

    def _with_new_token(self, marker: Marker) -> Marker:
        return replace(
            marker,
            token=self._database.write(partial(fences.new_token, store_id=self._site.id, marked=marker.token)),
            # A copy with a shorter interval must not shorten the wait of its other processes.
            fence_interval=self._interval if self.trusted else max(self._interval, marker.fence_interval),
            trailer_keys=self._keyring.for_marker(marker.trailer_keys),
        )

    def _write(self, marker: Marker) -> bool:
        return self._site.call(partial(marker.write, self._site.store))

    def _state(self) -> Row:
        return self._database.read(partial(fences.state, store_id=self._site.id))
