"""Repairing a catalog from its stores, after it was lost, restored or rolled back."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from coatcheck.errors import UnavailableError
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn, DamagedTrailerError, Trailer
from coatcheck_app.catalog import fences, loose_keys, payloads
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import adoption, audit, reading, times, undelete_window
from coatcheck_app.service.adoption import Orphan
from coatcheck_app.service.core import Service
from coatcheck_app.service.walking import Progress, in_batches, listing, stored_in
from coatcheck_stores import BLOB_KEY, BlobMissingError, StoredObject

_UNKNOWN = "unknown"
_READS_AT_ONCE = 16
_TIME_TO_COMMIT = 1
_MOST_FAILURES_LISTED = 100


@dataclass
class RecoveryReport:
    adopted: int = 0
    bytes: int = 0
    duplicates: int = 0
    """Second copies of payloads that the catalog has intact."""
    erased: int = 0
    """Blobs that stay out, as the catalog knows that their payloads were erased."""
    unsealed: int = 0
    """Unknown blobs that have no trailer."""
    failed: int = 0
    failures: list[str] = field(default_factory=list)
    """The first of them."""


@dataclass
class RestoreReport(RecoveryReport):
    extended: int = 0
    deleted_since: int = 0
    """Payloads whose blobs were deleted after the state that the catalog went back to."""


def recover(service: Service, keep_for: float, progress: Progress, dry_run: bool = False) -> RecoveryReport:
    """Adopt every sealed blob that the catalog lacks. Later holds are lost, so each is kept for `keep_for`."""
    _Recovery(service, keep_for, report := RecoveryReport(), dry_run).run(progress)
    return report


def accept_restore(service: Service, keep_for: float, progress: Progress) -> RestoreReport:
    """Make this catalog the real one, bring it in line with the stores, and resume deletion."""
    database, report, epoch = service.database, RestoreReport(), secrets.token_hex(8)
    for fence in service.fences.values():  # change nothing unless every store is there
        fence.read_marker()
    with audit.recording("accept-restore"):
        database.write(partial(fences.set_pause_of_all, reason="accepting"))
        for fence in service.fences.values():
            fence.take_over(epoch)
        _Recovery(service, keep_for, report, dry_run=False).run(progress)
        for site in service.sites:
            report.deleted_since += _forget_missing(service, site)
            report.extended += database.write(partial(_extend_all, site=site, keep_for=keep_for))
            while database.write(partial(undelete_window.reinstate_held, store_id=site.id)):
                pass
        database.write(partial(fences.set_pause_of_all, reason=None))
    return report


def count_doomed(service: Service) -> int:
    """The blobs that go for good, with no undelete window, once deletion resumes."""
    counts = (service.database.read(partial(loose_keys.count_due, store_id=site.id)) for site in service.sites)
    return sum(each.get(loose_keys.DOOMED, 0) for each in counts)


class _Recovery:
    def __init__(self, service: Service, keep_for: float, report: RecoveryReport, dry_run: bool) -> None:
        self._service, self._keep_for, self._report, self._dry_run = service, keep_for, report, dry_run

    def run(self, progress: Progress) -> None:
        service, done = self._service, 0
        for fence in service.fences.values():
            service.keyring.learn(fence.read_marker().trailer_keys)
        total = sum(size for site in service.sites for page in listing(site) for _, size in page)
        for site in service.sites:
            leased: list[StoredObject] = []
            for page in listing(site):
                states = self._states(site, page)
                leased += [each for each in page if states.get(each.key) == loose_keys.RESERVED]
                self._adopt(site, [each for each in page if states.get(each.key) == _UNKNOWN], leased=False)
                progress(min(done := done + sum(size for _, size in page), total), total)
            if leased:  # let live uploads commit by themselves, with only the holds that they asked for
                time.sleep(_TIME_TO_COMMIT)
            for page in in_batches(leased):
                states = self._states(site, page)
                self._adopt(site, [each for each in page if states.get(each.key) == loose_keys.RESERVED], leased=True)

    def _states(self, site: Site, page: Sequence[StoredObject]) -> dict[str, str]:
        """Of the objects that are named like blobs."""
        keys = [key for key, _ in page if BLOB_KEY.fullmatch(key)]
        known = self._service.database.read(partial(adoption.states_of, store_id=site.id, keys=keys))
        return dict.fromkeys(keys, _UNKNOWN) | known

    def _adopt(self, site: Site, objects: Sequence[StoredObject], leased: bool) -> None:
        def terms(check_in: CheckIn, now: int) -> list[Term]:
            return [*check_in.holds, Term("", times.after(now, site.cap(self._keep_for)))]

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            found = list((pool.map if site.store.remote else map)(partial(self._read, site), objects))
        report, orphans = self._report, [Orphan(each, leased) for each in found if isinstance(each, Trailer)]
        outcomes = list(map(self._foresee, orphans)) if self._dry_run else adoption.adopt(self._service, orphans, terms)
        faults = [(key, each) for (key, _), each in zip(objects, found, strict=True) if isinstance(each, Exception)]
        for (trailer, _), outcome in zip(orphans, outcomes, strict=True):
            report.bytes += trailer.check_in.size * (outcome == "adopted")
            if outcome == "damaged":
                faults.append(
                    (trailer.blob.blob_key, DamagedTrailerError("it and the catalog's copy are both damaged"))
                )
        counts = Counter(outcomes)
        report.adopted += counts["adopted"]
        report.duplicates += counts["duplicate"]
        report.erased += counts["erased"]
        report.unsealed += 0 if leased else found.count(None)
        faults = [(key, fault) for key, fault in faults if not isinstance(fault, BlobMissingError)]  # deleted meanwhile
        report.failed += len(faults)
        report.failures += [f"the object {key} in the store {site.name!r}: {fault}" for key, fault in faults]
        del report.failures[_MOST_FAILURES_LISTED:]

    def _read(self, site: Site, stored: StoredObject) -> Trailer | Exception | None:
        try:
            return adoption.read_trailer(self._service, site, *stored)
        except (BlobMissingError, DamagedTrailerError) as fault:
            return fault
        except UnavailableError as fault:  # one bad sector must not keep the rest from being recovered
            self._service.fences[site.id].read_marker()  # raises if the whole store is failing
            return fault

    def _foresee(self, orphan: Orphan) -> adoption.Outcome:
        check_in = orphan.trailer.check_in
        known = reading.find(self._service, check_in.tenant, check_in.digest)
        return "erased" if adoption.is_erased(known, check_in) else "duplicate" if known and known.blob else "adopted"


def _forget_missing(service: Service, site: Site) -> int:
    """Give a tombstone to each payload whose blob is no longer in the store."""

    def is_missing(key: str) -> bool:
        try:
            site.call(lambda: site.store.read(key, 0, 1))
        except BlobMissingError:
            return True
        return False

    def forget(session: Session, seen: Sequence[Payload]) -> int:
        found = (
            (each, payloads.lock(session, each.tenant, each.digest)) for each in sorted(seen, key=lambda each: each[:2])
        )
        missing = [now for then, now in found if now and now.blob == then.blob]
        payloads.end_now(
            session, [each for each in missing if each.held], "evicted" if site.store.volatile else "deleted"
        )
        payloads.forget_blobs(session, missing)
        return len(missing)

    _, _, last_key = service.database.read(partial(payloads.count_in_store, store_id=site.id))
    listed, forgotten = {key for page in listing(site) for key, _ in page}, 0
    stored = stored_in(service.database, site.id, last_key)
    absent = (payload for payload, blob in stored if blob.blob_key not in listed and is_missing(blob.blob_key))
    for page in in_batches(absent):
        service.fences[site.id].read_marker()  # raises if the blobs are absent because the disk is
        forgotten += service.database.write(partial(forget, seen=page))
    return forgotten


def _extend_all(session: Session, site: Site, keep_for: float) -> int:
    return payloads.extend_all(session, site.id, times.after(session.now, site.cap(keep_for)))
