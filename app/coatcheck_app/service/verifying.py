"""Comparing the catalog with the stores, both ways. It may run under traffic."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from coatcheck.errors import ConfigurationError, CorruptError, UnavailableError
from coatcheck_app.blobs import markers, trailers
from coatcheck_app.blobs.deleting import delete_claimed
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.blobs.frames import DamagedFrameError
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import DamagedTrailerError
from coatcheck_app.catalog import loose_keys, payloads
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import adoption, audit, reading
from coatcheck_app.service.core import Service
from coatcheck_app.service.walking import Progress, in_batches, walk
from coatcheck_stores import BLOB_KEY, BlobMissingError

Fault = Literal["missing", "damaged", "unreadable", "evicted", "bad-trailer", "recoverable", "unknown"]


@dataclass(frozen=True)
class Finding:
    fault: Fault
    store: str
    key: str
    size: int
    tenant: str | None = None
    digest: str | None = None


@dataclass
class VerifyReport:
    payloads: int = 0
    bytes: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def lost(self) -> int:
        return sum(finding.fault in ("missing", "damaged", "unreadable") for finding in self.findings)

    @property
    def recoverable(self) -> int:
        return sum(finding.fault == "recoverable" for finding in self.findings)

    @property
    def purgeable(self) -> list[Finding]:
        """An object that is not named like a blob is somebody else's."""
        return [each for each in self.findings if each.fault == "unknown" and BLOB_KEY.fullmatch(each.key)]


def verify(service: Service, read_data: bool, progress: Progress) -> VerifyReport:
    report = VerifyReport()
    extents = {
        site: service.database.read(partial(payloads.count_in_store, store_id=site.id)) for site in service.sites
    }
    total = sum(size for _, size, _ in extents.values())
    for site, (_, _, last_key) in extents.items():
        listed = site.call(partial(_list, site))

        def check(payload: Payload, blob: Blob, site: Site = site, listed: dict[str, int] = listed) -> Fault | None:
            suspect = listed.pop(blob.blob_key, None) != blob.stored_size or not _has_data_key(service, blob)
            return examine(service, site, payload, blob) if payload.held and (suspect or read_data) else None

        for payload, blob, fault in walk(service.database, site, last_key, check):
            if fault:
                report.findings.append(
                    Finding(fault, site.name, blob.blob_key, payload.size, payload.tenant, payload.digest)
                )
            report.payloads += payload.held
            report.bytes += payload.held * payload.size
            progress(report.bytes, total)
        service.keyring.learn(service.fences[site.id].read_marker().trailer_keys)
        report.findings += filter(None, (_examine_unlisted(service, site, key, size) for key, size in listed.items()))
    return report


def purge(service: Service, findings: Sequence[Finding]) -> int:
    """Delete these `purgeable` objects for good. Gives how many the stores confirmed."""

    def claim(session: Session, site: Site, keys: list[str]) -> dict[str, str]:
        unknown = set(keys) - adoption.states_of(session, site.id, keys).keys()
        loose_keys.queue(session, site.id, unknown, loose_keys.DOOMED, claimed=True)
        return dict.fromkeys(unknown, loose_keys.DOOMED)

    with audit.recording("purge", purged=0) as facts:
        for site in service.sites:
            for keys in in_batches(finding.key for finding in findings if finding.store == site.name):
                if not service.fences[site.id].wait_for_permission():
                    raise ConfigurationError(f"deletion is paused: {explain_pause(service.database)}")
                claimed = service.database.write(partial(claim, site=site, keys=keys))
                facts["purged"] += len(delete_claimed(service.database, site, claimed))
    return int(facts["purged"])


def _list(site: Site) -> dict[str, int]:
    return dict(site.store.scan())


def _has_data_key(service: Service, blob: Blob) -> bool:
    try:
        service.keyring.cipher(blob.data_key_id, blob.blob_key)
    except CorruptError:
        return False
    return True


def examine(service: Service, site: Site, payload: Payload, blob: Blob) -> Fault | None:
    """Read a blob through. Raises if the whole store is failing."""
    current = reading.find(service, payload.tenant, payload.digest)
    if current is None or current.blob is None or current.blob.blob_key != blob.blob_key:
        return None
    fault = _read_through(service, site, current.blob, payload.digest)
    if fault == "unreadable":  # the store answers now, so this may have been the end of an outage
        fault = _read_through(service, site, current.blob, payload.digest)
    # It is no loss if the blob was rightly deleted while we looked.
    if fault and not service.database.read(partial(payloads.is_blob, store_id=site.id, key=blob.blob_key)):
        return None
    return fault


def _read_through(service: Service, site: Site, blob: Blob, digest: str) -> Fault | None:
    try:
        reader = service.reader(blob, use_cache=False)
    except CorruptError:  # its data key
        return "damaged"
    try:
        surplus = site.call(lambda: site.store.read(blob.blob_key, blob.stored_size, blob.stored_size + 1))
        hashed = hashlib.sha256()
        for frame in reader.frames():
            hashed.update(frame)
        sealed = trailers.is_intact(site, blob)
    except DamagedFrameError:
        return "damaged"
    except BlobMissingError:
        return "evicted" if site.store.volatile else "missing"
    except UnavailableError:
        if not markers.is_ours(site):
            raise
        return "unreadable"
    if surplus or f"sha256:{hashed.hexdigest()}" != digest:
        return "damaged"
    return None if sealed else "bad-trailer"


def _examine_unlisted(service: Service, site: Site, key: str, size: int) -> Finding | None:
    """An object that was no payload's blob when the catalog was walked."""
    finding = partial(Finding, store=site.name, key=key, size=size)
    if not BLOB_KEY.fullmatch(key):
        return finding("unknown")
    if service.database.read(partial(adoption.states_of, store_id=site.id, keys=[key])):
        return None
    try:
        site.call(lambda: site.store.read(key, 0, 1))
        trailer = adoption.read_trailer(service, site, key, size)
    except BlobMissingError:
        return None
    except DamagedTrailerError:
        return finding("bad-trailer")
    if trailer is None:
        return finding("unknown")
    tenant, digest = trailer.check_in[:2]
    erased = adoption.is_erased(reading.find(service, tenant, digest), trailer.check_in)
    return finding("unknown" if erased else "recoverable", tenant=tenant, digest=digest)
