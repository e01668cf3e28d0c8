"""Emptying one store into another."""

from dataclasses import dataclass, field, replace
from functools import partial

from coatcheck.errors import (
    ConfigurationError,
    CorruptError,
    GoneError,
    NoStoreFitsError,
    UnavailableError,
    UnknownPayloadError,
)
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import payloads
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.service import moving, sweeping, verifying
from coatcheck_app.service.core import Service
from coatcheck_app.service.walking import Progress, walk


@dataclass
class DrainReport:
    moved: int = 0
    bytes: int = 0
    remaining: int = 0
    failures: list[str] = field(default_factory=list)


def drain(service: Service, source: Site, target: Site, progress: Progress) -> DrainReport:
    """Move what `source` has now. Each payload commits on its own, so a second run resumes."""
    if source is target:
        raise ConfigurationError("a move needs two different stores")
    if target.store.volatile:
        raise ConfigurationError(f"the store {target.name!r} may lose what it is given, so nothing is moved to it")
    target = replace(target, cache=None)  # cold payloads would push out those in use
    extent = partial(payloads.count_in_store, store_id=source.id)
    _, total, last_key = service.database.read(extent)
    report, done = DrainReport(), 0

    def move(payload: Payload, blob: Blob) -> bool:
        try:
            return moving.move(service, payload.tenant, payload.digest, target)
        except (GoneError, UnknownPayloadError):
            pass
        except (CorruptError, NoStoreFitsError) as error:
            report.failures.append(f"tenant {payload.tenant!r}: {error}")
        except UnavailableError:
            # One bad sector must not keep the rest on a failing disk.
            if verifying.examine(service, source, payload, blob) != "unreadable":
                raise
            report.failures.append(f"tenant {payload.tenant!r}: the payload {payload.digest} is unreadable")
        return False

    for payload, _, moved in walk(service.database, source, last_key, move):
        report.moved += moved
        report.bytes += moved * payload.size
        progress(min(done := done + payload.size, total), total)
    swept = sweeping.sweep(service)  # deletes the old copies
    report.failures += swept.failures
    if swept.paused:
        report.failures.append(f"the old copies stay, since deletion is paused: {explain_pause(service.database)}")
    report.remaining = service.database.read(extent)[0]
    return report
