"""The parts that every operation uses."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Self

from coatcheck.errors import CoatcheckError
from coatcheck_app.blobs.fencing import Fence
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.leases import Leases
from coatcheck_app.blobs.reading import BlobReader
from coatcheck_app.blobs.registry import Registry
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.writing import BlobWriter
from coatcheck_app.catalog import identity
from coatcheck_app.catalog.payloads import Blob
from coatcheck_app.catalog.urls import open_database
from coatcheck_app.settings import Settings


class Service:
    """Needs a catalog that is up to date. Refuses stores and master keys that do not match it."""

    def __init__(self, settings: Settings, catalog_patience: float | None = None) -> None:
        self.settings = settings
        with ExitStack() as opened:
            self.database = open_database(settings.catalog_url, catalog_patience)
            opened.callback(self.database.close)
            self.signing_key: bytes = self.database.read(identity.read).signing_key
            self.keyring = Keyring(self.database, settings.master_keys)
            self.keyring.check()
            self.sites = Registry(settings, self.database)
            opened.callback(self.sites.close)
            interval = settings.marker_check_interval
            self.fences = {site.id: Fence(self.database, site, self.keyring, interval) for site in self.sites}
            self._threads = opened.enter_context(ThreadPoolExecutor(32, "blobs"))
            self.leases = Leases(self.database, settings.upload_lease)
            self._opened = opened.pop_all()

    def new_blob(self, site: Site, tenant: str, size: int | None, now: int) -> BlobWriter:
        fence = self.fences[site.id]
        return BlobWriter(self.database, self.leases, self.keyring, self._threads, site, fence, tenant, size, now)

    def reader(self, blob: Blob, use_cache: bool) -> BlobReader:
        return BlobReader(self.sites.get(blob.store_id), blob, self.keyring, self._threads, use_cache)

    def rotate_master_key(self) -> int:
        """Rewrap the data keys in the catalog, and the trailer keys in the markers."""
        rewrapped = self.keyring.rotate()
        for fence in self.fences.values():
            fence.publish_trailer_keys(again=True)
        return rewrapped

    def close(self) -> None:
        with self._opened, suppress(CoatcheckError):
            self.leases.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
