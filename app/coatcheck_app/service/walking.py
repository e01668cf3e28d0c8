"""Go through a store's payloads or objects, a page at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TypeVar

from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import BATCH
from coatcheck_stores import StoredObject

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Is given the bytes done, and their total."""

_AT_ONCE = 4


def walk(
    database: Database, site: Site, last_key: str, work: Callable[[Payload, Blob], T]
) -> Iterator[tuple[Payload, Blob, T]]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for page in in_batches(stored_in(database, site.id, last_key)):
            yield from pool.map(lambda pair: (pair[0], pair[1], work(*pair)), page)


def stored_in(database: Database, store_id: str, last_key: str) -> Iterator[tuple[Payload, Blob]]:
    """The store's payloads, without their frame tables. `last_key` bounds a walk that traffic would prolong."""
    after = ""
    while page := database.read(partial(payloads.page_in_store, store_id=store_id, after_key=after, limit=BATCH)):
        for payload in page:
            if payload.blob is None or (after := payload.blob.blob_key) > last_key:
                return
            yield payload, payload.blob


def listing(site: Site) -> Iterator[list[StoredObject]]:
    with site.translating_errors():
        yield from in_batches(site.store.scan())


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, BATCH)):
        yield batch
