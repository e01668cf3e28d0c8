"""An overview of what a caller's tenants store."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar, get_args

from coatcheck.replies import (
    Age,
    Amount,
    EndlessHolds,
    Expiring,
    ExpiringConsumer,
    Horizon,
    Stats,
    Stored,
    StoreStats,
    TenantStats,
)
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.catalog import identity, statistics, usage
from coatcheck_app.catalog.statistics import Tally
from coatcheck_app.service import times
from coatcheck_app.service.access import Caller
from coatcheck_app.service.core import Service

T = TypeVar("T")
_MOST_GROUPS = 100
# However many people ask at once, they take one of a worker's connections, and check-ins have the rest.
_scanning = threading.Lock()


def overview(service: Service, caller: Caller, tenant: str | None) -> Stats:
    """Of one tenant, or of all that the key covers. It is no snapshot: traffic goes on while it counts."""
    caller.require("read")
    database = service.database
    if tenant is None and "*" in caller.key.tenants:
        names = database.read(usage.tenants)
    else:
        names = sorted(caller.key.tenants) if tenant is None else [caller.tenant(tenant)]
    tallies = {name: _scan(service, name, statistics.tally, caller.now) for name in names}
    in_window = {name: [each for each in found if each.ends == "soft-deleted"] for name, found in tallies.items()}
    tallies = {name: [each for each in found if each.ends != "soft-deleted"] for name, found in tallies.items()}
    endless, paused_because = _endless_holds(service, names, caller.now), explain_pause(database)
    with _scanning:
        expiring = database.read(statistics.expiring_consumers)
    everything = [each for found in tallies.values() for each in found]
    store_names = {row.id: row.name for row in database.read(identity.known_stores)}

    def by_store(among: list[Tally]) -> list[StoreStats]:
        return [
            StoreStats(store=name, **_sizes([each for each in among if store_names[each.store_id] == name]))
            for name in sorted({store_names[each.store_id] for each in among})
        ]

    tenants = []
    for name, found in tallies.items():
        duplicates, duplicate_bytes = database.read(partial(usage.read_duplicates, tenant=name))
        tenants.append(
            TenantStats(
                tenant=name,
                **_sizes(found),
                quota=service.settings.quota_of(name),
                stores=by_store(found),
                undelete_window=Stored(**_sizes(in_window[name])),
                duplicates=duplicates,
                saved_by_deduplication=duplicate_bytes,
                saved_by_compression=sum(each.compressed_away for each in found),
            )
        )
    return Stats(
        at=times.instant(caller.now),
        **_sizes(everything),
        duplicates=sum(each.duplicates for each in tenants),
        saved_by_deduplication=sum(each.saved_by_deduplication for each in tenants),
        saved_by_compression=sum(each.saved_by_compression for each in tenants),
        tenants=tenants,
        stores=by_store(everything),
        expiring=[Expiring(within=horizon, **_ending(everything, horizon)) for horizon in get_args(Horizon)],
        backlog=Amount(**_ending(everything, "ended")),
        undelete_window=Stored(**_sizes([each for found in in_window.values() for each in found])),
        endless_holds=endless[:_MOST_GROUPS],
        endless_hold_count=sum(each.holds for each in endless),
        expiring_consumers=[
            ExpiringConsumer(tenant=name, consumer=consumer, holds=count, expires_at=times.instant(first))
            for name, consumer, count, first in expiring
            if name in tallies
        ][:_MOST_GROUPS],
        deletion_paused=paused_because is not None,
        pause_reason=paused_because,
    )


def _scan(service: Service, tenant: str, summarize: Callable[..., list[T]], now: int) -> list[T]:
    found: list[T] = []
    counts = service.database.read(partial(usage.read, tenant=tenant))
    for digests in statistics.slices(counts.payloads + counts.soft_deleted_payloads):
        with _scanning:
            found += service.database.read(partial(summarize, tenant=tenant, digests=digests, now=now))
    return found


def _endless_holds(service: Service, tenants: Iterable[str], now: int) -> list[EndlessHolds]:
    """The oldest first, and then the largest groups."""
    counts = Counter[tuple[str, str, Age]]()
    for tenant in tenants:
        for prefix, age, count in _scan(service, tenant, statistics.endless_holds, now):
            counts[tenant, prefix, age] += count
    groups = sorted(counts, key=lambda group: (-get_args(Age).index(group[2]), -counts[group], group))
    return [
        EndlessHolds(tenant=tenant, prefix=prefix, age=age, holds=counts[tenant, prefix, age])
        for tenant, prefix, age in groups
    ]


def _amount(tallies: list[Tally]) -> dict[str, int]:
    return {"payloads": sum(each.payloads for each in tallies), "bytes": sum(each.size for each in tallies)}


def _sizes(tallies: list[Tally]) -> dict[str, int]:
    return {**_amount(tallies), "stored_bytes": sum(each.stored_size for each in tallies)}


def _ending(tallies: Iterable[Tally], ends: str) -> dict[str, int]:
    return _amount([each for each in tallies if each.ends == ends])
