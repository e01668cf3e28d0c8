"""The marker in each store: whose store it is, the state of its fence, and the keys that open its trailers."""

import secrets
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter

from coatcheck.errors import ConfigurationError
from coatcheck_app.blobs.keyring import WrappedKey
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import identity, payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.queries import Row
from coatcheck_stores import MARKER_NAME, Store


@dataclass(frozen=True)
class Marker:
    __pydantic_config__ = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    store_id: str
    catalog_id: str
    sweep_counter: int = 0
    epoch: str = ""
    token: Annotated[str, StringConstraints(pattern="^[0-9a-f]*$")] = ""
    contested: bool = False
    """A catalog that did not make the token has seen it."""
    fence_interval: float = 0
    """The seconds between two looks at the marker by the catalog that made the token."""
    trailer_keys: tuple[WrappedKey, ...] = ()
    as_read: Annotated[bytes | None, Field(exclude=True)] = field(default=None, compare=False)

    @classmethod
    def read(cls, name: str, store: Store) -> "Marker | None":
        if (written := store.read_marker()) is None:
            return None
        try:
            return replace(_JSON.validate_json(written), as_read=written)
        except ValueError:
            raise ConfigurationError(f"the store {name!r} has a damaged marker ({MARKER_NAME})") from None

    @classmethod
    def of(cls, database: Database, store: Row) -> "Marker":
        """For a store that the catalog knows, and that has lost its marker."""
        return cls(store.id, database.read(identity.read).id, store.sweep_counter, store.epoch)

    def write(self, store: Store) -> bool:
        """False if the store's marker has changed since this one was read."""
        if self.as_read is not None:
            return store.swap_marker(self.as_read, _JSON.dump_json(self))
        store.write_marker(_JSON.dump_json(self))
        return True


_JSON = TypeAdapter(Marker)


def identify(database: Database, stores: dict[str, Store], found: dict[str, Marker | None]) -> dict[str, Marker]:
    """The marker that each store has, or should get. Refuses stores that do not match the catalog."""
    catalog_id = database.read(identity.read).id
    known = database.read(identity.known_stores)
    markers: dict[str, Marker] = {}
    for name, marker in found.items():
        if marker is None:
            # A cache may have lost its marker along with its blobs.
            same = (row for row in known if row.volatile and row.name == name and stores[name].volatile)
            marker = next((Marker.of(database, row) for row in same), Marker(secrets.token_hex(16), catalog_id))
        if marker.catalog_id != catalog_id:
            raise ConfigurationError(
                f"the store {name!r} belongs to the catalog {marker.catalog_id}, and {database} is {catalog_id}: "
                "point at that catalog, or at an empty store. If that catalog is lost, restore it from a backup, "
                "or else run `coatcheck recover`. Nothing was changed"
            )
        if twin := next((other for other, each in markers.items() if each.store_id == marker.store_id), None):
            raise ConfigurationError(f"the stores {twin!r} and {name!r} are the same store, or copies of one")
        markers[name] = marker
    present = {marker.store_id for marker in markers.values()}
    for row in _in_use(database):
        if row.id not in present:
            raise ConfigurationError(
                f"the store {row.name!r} has payloads, and no configured store has its marker ({row.id}): "
                "mount it or add it again, and empty it with `coatcheck store move` before you remove it. "
                "If the store or its marker is lost for good, see `coatcheck store rewrite-marker`"
            )
    return markers


def lost_store(database: Database, name: str) -> Row:
    """The store that had this name, and has payloads."""
    rows = [row for row in _in_use(database) if row.name == name]
    if len(rows) != 1:
        raise ConfigurationError(f"the catalog knows {len(rows)} stores with payloads by the name {name!r}, not one")
    return rows[0]


def _in_use(database: Database) -> list[Row]:
    """The stores that start-up cannot do without."""
    durable = (row for row in database.read(identity.known_stores) if not row.volatile)
    return [row for row in durable if database.read(partial(payloads.any_in_store, store_id=row.id))]


def is_ours(site: Site) -> bool:
    """False if the store's place is empty or taken, as when a disk is not mounted."""
    marker = site.call(lambda: Marker.read(site.name, site.store))
    return marker is not None and marker.store_id == site.id
