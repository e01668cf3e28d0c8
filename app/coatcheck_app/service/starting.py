"""What is done once, before serving."""

import secrets
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import structlog

from coatcheck.errors import CoatcheckError, ConfigurationError, StorageFullError
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.blobs.keyring import WITNESS
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn
from coatcheck_app.catalog import identity, payloads
from coatcheck_app.catalog.migrating import upgrade
from coatcheck_app.catalog.urls import open_database
from coatcheck_app.service import keys, reading
from coatcheck_app.service.core import Service
from coatcheck_app.settings import Settings
from coatcheck_stores import BlobMissingError

log = structlog.get_logger()


def prepare(settings: Settings) -> Path | None:
    """Migrate, check and probe, so that a bad set-up fails before any worker starts. Gives the admin key's file."""
    if settings.workers > 1 and any(
        store.url.get_secret_value().startswith("memory:") for store in settings.named_stores.values()
    ):
        raise ConfigurationError("a memory:// store is one process's own, so it needs a single worker")
    with closing(open_database(settings.catalog_url)) as database:
        upgrade(database)
        if not (database.local or settings.store or settings.stores):
            log.warning("blobs go to this machine's disk, which other replicas cannot read: set COATCHECK_STORE")
    with Service(settings) as service:
        for site in service.sites:
            try:
                service.fences[site.id].check()
                _probe(service, site)
            except StorageFullError:
                log.warning("the store is full, so it serves only reads", store=site.name)
            except CoatcheckError as error:
                cause = f" ({error.__cause__})" if error.__cause__ else ""
                raise ConfigurationError(f"the start-up probe failed: {error}{cause}") from error
        if reason := explain_pause(service.database):
            log.error(f"deletion is paused: {reason}")
        _warn_of_dropped_caches(service)
        return keys.ensure_admin(service.database, settings)


def _warn_of_dropped_caches(service: Service) -> None:
    """Any other store with payloads stops start-up."""
    for row in service.database.read(identity.known_stores):
        if not service.sites.find(row.id) and service.database.read(partial(payloads.any_in_store, store_id=row.id)):
            log.warning("a cache store is missing from the settings, so its payloads answer 503", store=row.name)


def _probe(service: Service, site: Site) -> None:
    """Write, read and delete, as a check-in would."""
    new = service.new_blob(site, WITNESS, 64, now=0)
    try:
        if not reading.is_intact(service, new.finish(secrets.token_bytes(64), CheckIn(WITNESS, "", 64, 0, []))):
            raise ConfigurationError(f"the store {site.name!r} did not give back what was written to it")
    finally:
        new.close(committed=False)
    with suppress(BlobMissingError):
        site.call(lambda: site.store.read(new.key, 0, 1))
        raise ConfigurationError(f"the store {site.name!r} does not let the service delete")
