"""What a lapsed lease has left: usually nothing, or part of an upload. But a sealed blob may have been acknowledged."""

from collections.abc import Callable
from functools import partial

import structlog

from coatcheck.errors import CoatcheckError
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn, DamagedTrailerError
from coatcheck_app.catalog import loose_keys
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.queries import BATCH
from coatcheck_app.catalog.schema import NEVER
from coatcheck_app.service import adoption, reading, times
from coatcheck_app.service.core import Service
from coatcheck_stores import BlobMissingError

log = structlog.get_logger()


def settle(service: Service, site: Site, failures: list[str], stopping: Callable[[], bool]) -> int:
    """Adopt the sealed blobs, and queue the other keys for deletion. Gives how many were adopted."""
    database, after, adopted = service.database, "", 0
    service.keyring.learn(service.fences[site.id].read_marker().trailer_keys)
    while keys := database.write(partial(loose_keys.lapsed, store_id=site.id, after=after, limit=BATCH)):
        abandoned, after = [], keys[-1]
        for key in keys:
            if stopping():
                return adopted
            try:
                outcome = _adopt(service, site, key)
                adopted += outcome == "adopted"
                if outcome in (None, "erased", "damaged"):
                    abandoned.append(key)
            except DamagedTrailerError as error:
                failures.append(f"the store {site.name!r} keeps the object {key}, as {error}: see `coatcheck verify`")
                database.write(partial(loose_keys.end_leases, keys=[key]))
            except CoatcheckError as error:  # the next sweep looks again
                failures.append(str(error))
        database.write(partial(loose_keys.abandon_lapsed, keys=abandoned))
    return adopted


def _adopt(service: Service, site: Site, key: str) -> adoption.Outcome | None:
    """None if there is no whole, sealed blob."""

    def terms(check_in: CheckIn, now: int) -> list[Term]:
        # If it was never acknowledged, nobody will release it.
        end = times.after(now, service.settings.default_ttl)
        return [term._replace(until=end) if term.until == NEVER else term for term in check_in.holds]

    try:
        trailer = adoption.read_trailer(service, site, key)
    except BlobMissingError:
        return None
    if trailer is None:
        return None
    service.keyring.remember(trailer.keys)
    if not reading.is_intact(service, trailer.blob):  # a power cut can keep the end of a file and lose its middle
        return None
    (outcome,) = adoption.adopt(service, [adoption.Orphan(trailer, leased=True)], terms)
    if outcome == "adopted":
        log.warning(
            "adopted a blob that no commit names",
            tenant=trailer.check_in.tenant,
            digest=trailer.check_in.digest,
            store=site.name,
        )
    return outcome
