"""Opening the configured stores, and choosing among them."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from coatcheck.errors import ConfigurationError, NoStoreFitsError, UnavailableError
from coatcheck.units import LONGEST_DURATION
from coatcheck_app.blobs import markers
from coatcheck_app.blobs.cache import ReadCache
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.markers import Marker
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import fences, identity, payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.queries import Session
from coatcheck_app.settings import PlacementRule, Settings
from coatcheck_stores import Store, StoreError, open_store


class Placement(NamedTuple):
    site: Site
    max_size: int | None


class Registry:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._rules = settings.placement or [PlacementRule(store=name) for name in settings.named_stores]
        self.cache = ReadCache(
            settings.data_dir / "read-cache", settings.read_cache_size, settings.read_cache_max_age, settings.workers
        )
        with ExitStack() as opened:
            self._by_name = self._open(settings, database, opened)
            self.close = opened.pop_all().close
        self._by_id = {site.id: site for site in self}
        if any(site.cache for site in self):
            self.cache.trim()
        else:  # nothing will trim it again, so erased payloads would stay in it
            self.cache.drop(self.cache.keys())

    def __iter__(self) -> Iterator[Site]:
        return iter(self._by_name.values())

    def named(self, name: str) -> Site:
        _require_among(name, self._by_name)
        return self._by_name[name]

    def find(self, store_id: str) -> Site | None:
        return self._by_id.get(store_id)

    def get(self, store_id: str) -> Site:
        if (site := self.find(store_id)) is None:
            raise UnavailableError("the payload is in a store that this replica has not been given")
        return site

    def place(self, tenant: str, size: int | None, lifetime: float) -> Placement:
        """By the first rule that fits. A size that is not yet known takes the roomiest."""
        rules = [
            rule
            for rule in self._rules
            if (rule.tenants is None or tenant in rule.tenants)
            and (size is None or rule.max_size is None or size <= rule.max_size)
            and self._by_name[rule.store].keeps_for(lifetime)
        ]
        if not rules:
            duration = "for ever" if lifetime > LONGEST_DURATION else f"for {lifetime:.0f} s"
            raise NoStoreFitsError(f"no store takes {size or 'these'} bytes of tenant {tenant!r} {duration}")
        rule = rules[0] if size is not None else max(rules, key=lambda rule: rule.max_size or math.inf)
        return Placement(self._by_name[rule.store], rule.max_size)

    def _open(self, settings: Settings, database: Database, opened: ExitStack) -> dict[str, Site]:
        stores = {name: opened.enter_context(_checked_store(settings, name)) for name in settings.named_stores}
        with database.exclusively():
            found = _read_markers(stores)
            identified = markers.identify(database, stores, found)
            if unmarked := [name for name in stores if found[name] is None]:
                for name in unmarked:
                    with _refusing_start(name):
                        identified[name].write(stores[name])
                # Only now do two names for one new store show as that.
                identified = markers.identify(database, stores, _read_markers(stores))
            for name, marker in identified.items():
                volatile = stores[name].volatile
                database.write(partial(identity.register_store, store_id=marker.store_id, name=name, volatile=volatile))
        return {name: self._site(settings, name, store, identified[name].store_id) for name, store in stores.items()}

    def _site(self, settings: Settings, name: str, store: Store, store_id: str) -> Site:
        options = settings.named_stores[name]
        cached = store.remote and not store.volatile if options.read_cache is None else options.read_cache
        return Site(
            store_id,
            name,
            store,
            compress=store.remote if options.compress is None else options.compress,
            encrypt=settings.master_key is not None and options.encrypt is not False,
            cache=self.cache if cached and settings.read_cache_size else None,
        )


def rewrite_marker(settings: Settings, database: Database, name: str, confirm: Callable[[int], None]) -> Marker:
    """Let a store that has no marker stand for the one that the catalog knows by its name.

    `confirm` is first given the number of payloads that the catalog expects there.
    """
    _require_among(name, settings.named_stores)
    with _checked_store(settings, name) as store, database.exclusively(), _refusing_start(name):
        if Marker.read(name, store) is not None:
            raise ConfigurationError(f"the store {name!r} has a marker, which is never replaced")
        row = markers.lost_store(database, name)
        confirm(database.read(partial(payloads.count_in_store, store_id=row.id))[0])
        (marker := Marker.of(database, row)).write(store)
    return marker


def read_markers(settings: Settings) -> dict[str, Marker]:
    """Of those configured stores that have one. It needs no catalog."""
    with ExitStack() as opened:
        stores = {name: opened.enter_context(_checked_store(settings, name)) for name in settings.named_stores}
        return {name: marker for name, marker in _read_markers(stores).items() if marker}


def succeed_lost_catalog(settings: Settings, database: Database, found: dict[str, Marker]) -> None:
    """Make a catalog that has never been used the one that the markers name.

    It takes on their tokens, so if the other catalog is in use after all, the two are rivals, and both pause.
    """
    keyring = Keyring(database, settings.master_keys)
    for name, marker in found.items():
        if not keyring.learn(marker.trailer_keys):
            fault = "is not the one given" if settings.master_key else "is missing: set COATCHECK_MASTER_KEY"
            master_id = marker.trailer_keys[-1].master_key_id
            raise ConfigurationError(f"the store {name!r} is encrypted, and its master key ({master_id}) {fault}")
    if len({marker.catalog_id for marker in found.values()}) > 1:
        raise ConfigurationError(f"the stores {', '.join(found)} do not all belong to one catalog")

    def take_on(session: Session) -> None:
        for name, marker in found.items():
            identity.set_id(session, marker.catalog_id)
            identity.register_store(session, marker.store_id, name, volatile=False)  # opening it corrects that
            fences.set_epoch(session, marker.store_id, marker.epoch, marker.sweep_counter)
            fences.add_token(session, marker.store_id, marker.token)

    database.write(take_on)


def _read_markers(stores: dict[str, Store]) -> dict[str, Marker | None]:
    found = {}
    for name, store in stores.items():
        with _refusing_start(name):
            found[name] = Marker.read(name, store)
    return found


def _require_among(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise ConfigurationError(f"there is no store {name!r}; the stores are {', '.join(names)}")


@contextmanager
def _checked_store(settings: Settings, name: str) -> Iterator[Store]:
    with ExitStack() as opened:
        with _refusing_start(name):
            store = opened.enter_context(closing(open_store(settings.named_stores[name].url.get_secret_value())))
            store.check()
        yield store


@contextmanager
def _refusing_start(name: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise ConfigurationError(f"cannot use the store {name!r}: {error}") from error
