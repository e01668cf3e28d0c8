"""Deleting what nothing holds, in small transactions. Any number of sweepers can run at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from coatcheck.errors import CoatcheckError
from coatcheck_app.blobs.deleting import delete_claimed, doomed_keys
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import fences, holds, identity, loose_keys, payloads, records, sweep_clocks
from coatcheck_app.catalog.database import Database, Work
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import BATCH, Session
from coatcheck_app.catalog.schema import NEVER
from coatcheck_app.service import adoption, audit, lapsed_leases, times, undelete_window
from coatcheck_app.service.core import Service
from coatcheck_app.service.walking import in_batches

T = TypeVar("T")


@dataclass
class SweepReport:
    expired: int = 0
    """Payloads whose undelete window began."""
    deleted: int = 0
    """Blobs whose deletion a store confirmed."""
    freed_bytes: int = 0
    """Of the payloads whose window ended in this sweep, and whose blobs are deleted."""
    abandoned: int = 0
    """Keys of uploads that never finished."""
    adopted: int = 0
    """Sealed blobs under lapsed leases."""
    paused: bool = False
    failures: list[str] = field(default_factory=list)


def sweep(service: Service, stopping: Callable[[], bool] = lambda: False) -> SweepReport:
    return _Sweep(service, stopping).run()


def preview(service: Service) -> SweepReport:
    """What a sweep would do now. It does not look under lapsed leases, and counts them all as abandoned."""
    report = SweepReport(paused=service.database.read(fences.pause_reason) is not None)
    for site in service.sites:
        service.database.read(partial(_foresee, service, site, report))
    return report


def set_paused(database: Database, paused: bool) -> None:
    """The operator's switch. It does not lift a pause that a fence has caused."""
    with audit.recording("pause-deletion" if paused else "resume-deletion"):
        database.write(partial(identity.pause_deletion, paused=paused))


def prune_read_cache(service: Service) -> None:
    """Drop the blobs that any replica has erased or swept, and those that have not been read for a while."""
    if not (cached := [site for site in service.sites if site.cache]):
        return
    service.sites.cache.trim()
    for batch in in_batches(service.sites.cache.keys()):
        for site in cached:
            states = service.database.read(partial(adoption.states_of, store_id=site.id, keys=batch))
            batch = [key for key in batch if states.get(key) not in ("blob", loose_keys.RESERVED)]
        service.sites.cache.drop(batch)


class _Sweep:
    def __init__(self, service: Service, stopping: Callable[[], bool]) -> None:
        self._service, self._database, self._stopping = service, service.database, stopping
        self._report = SweepReport()

    def run(self) -> SweepReport:
        service, report = self._service, self._report
        # Every marker is checked before anything is deleted.
        reachable = [site for site in service.sites if self._try(service.fences[site.id].check, True)]
        for row in self._database.read(identity.known_stores):
            self._start_windows(row.id)
            if row.volatile and service.sites.find(row.id) is None:  # a cache that is no longer configured
                for _ in self._batches(partial(_bury_due, store_id=row.id, clock=NEVER)):
                    pass
        for site in reachable:
            self._try(self._sweep_site, site)
        report.paused = self._database.read(fences.pause_reason) is not None
        if not report.paused and len(reachable) == len(list(service.sites)):
            self._purge()
        return report

    def _start_windows(self, store_id: str) -> None:
        """It destroys nothing, so it goes on in a pause, and quotas do not fill up."""
        sum(self._batches(partial(undelete_window.reinstate_held, store_id=store_id)))
        start = partial(undelete_window.soft_delete_ended, settings=self._service.settings, store_id=store_id)
        self._report.expired += sum(self._batches(start))

    def _sweep_site(self, site: Site) -> None:
        service, fence = self._service, self._service.fences[site.id]
        if fence.trusted:
            if self._database.read(fences.pause_reason):
                return
        elif not self._database.read(partial(_has_work, service, site)) or not fence.wait_for_permission(
            self._stopping
        ):
            return
        clock = self._database.read(partial(_due_by, service, site))
        for buried in self._batches(partial(_bury_due, store_id=site.id, clock=clock)):
            deleted = self._delete(site, doomed_keys(buried))
            self._report.freed_bytes += sum(each.size for each in buried if each.blob and each.blob.blob_key in deleted)
        self._report.adopted += lapsed_leases.settle(service, site, self._report.failures, self._stopping)
        for claimed in self._batches(partial(_claim_due, store_id=site.id)):
            self._delete(site, claimed)

    def _delete(self, site: Site, claimed: dict[str, str]) -> dict[str, str]:
        deleted = delete_claimed(self._database, site, claimed)
        states = Counter(deleted.values())
        self._report.deleted += states[loose_keys.DOOMED]
        self._report.abandoned += states[loose_keys.ABANDONED]
        if refused := len(claimed) - len(deleted):
            self._report.failures.append(f"the store {site.name!r} kept {refused} blobs, which stay queued")
        return deleted

    def _purge(self) -> None:
        """Forget holds, records and tombstones, but none that a wrong date only makes look old."""
        settings = self._service.settings
        window = times.milliseconds(settings.undelete_window) + undelete_window.margin(settings)
        horizon = min(
            self._database.write(partial(sweep_clocks.advance_horizon, store_id=site.id, window=window))
            for site in self._service.sites
        )
        for purge, before in (
            (holds.purge_ended, horizon),
            (records.purge_expired, horizon),
            (payloads.purge_tombstones, horizon - times.milliseconds(settings.tombstone_ttl)),
        ):
            sum(self._batches(partial(purge, before=before, limit=BATCH)))

    def _batches(self, work: Work[T]) -> Iterator[T]:
        while not self._stopping() and (done := self._database.write(work)):
            yield done

    def _try(self, step: Callable[[T], object], argument: T) -> bool:
        """One store's failure must not keep the others from being swept."""
        try:
            step(argument)
        except CoatcheckError as error:
            self._report.failures.append(str(error))
            return False
        return True


def _due_by(service: Service, site: Site, session: Session) -> int:
    """Switching the window off also ends the windows that have begun."""
    return sweep_clocks.read(session, site.id) if service.settings.undelete_window else NEVER


def _bury_due(session: Session, store_id: str, clock: int) -> list[Payload]:
    due = [] if fences.pause_reason(session) else payloads.lock_due(session, store_id, clock, BATCH)
    payloads.bury(session, due, claimed=True)
    return due


def _claim_due(session: Session, store_id: str) -> dict[str, str]:
    return {} if fences.pause_reason(session) else loose_keys.claim_due(session, store_id, BATCH)


def _has_work(service: Service, site: Site, session: Session) -> bool:
    """A new process waits for its fence only if it has something to delete."""
    due = payloads.lock_due(session, site.id, _due_by(service, site, session), 1)
    return bool(due or loose_keys.count_due(session, site.id))


def _foresee(service: Service, site: Site, report: SweepReport, session: Session) -> None:
    ended, due = (
        payloads.count_ended(session, site.id),
        payloads.count_due(session, site.id, _due_by(service, site, session)),
    )
    loose = Counter(loose_keys.count_due(session, site.id))
    for count, size in [due] if service.settings.undelete_window else [due, ended]:
        report.deleted += count
        report.freed_bytes += size
    report.expired += ended[0]
    report.deleted += loose[loose_keys.DOOMED]
    report.abandoned += loose[loose_keys.RESERVED] + loose[loose_keys.ABANDONED]
