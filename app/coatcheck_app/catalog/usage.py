"""What each tenant stores. It changes in the transaction that adds or removes the blob, so it is exact."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import func, select

from coatcheck.errors import QuotaExceededError
from coatcheck_app.catalog.queries import Query, Session, matching, number, parameters
from coatcheck_app.catalog.schema import duplicates, usage


class Counts(NamedTuple):
    payloads: int = 0
    bytes: int = 0
    soft_deleted_payloads: int = 0
    soft_deleted_bytes: int = 0


_ADD = Query(
    lambda insert: (
        insert(usage)
        .values(parameters("tenant") | {name: number(f"more_{name}") for name in Counts._fields})
        .on_conflict_do_update(
            index_elements=["tenant"], set_={name: usage.c[name] + number(f"more_{name}") for name in Counts._fields}
        )
    )
)
_MORE = [f"more_{name}" for name in Counts._fields]
_READ = Query(select(*(usage.c[name] for name in Counts._fields)).where(*matching(usage, "tenant")))
_TENANTS = Query(select(usage.c.tenant).order_by(usage.c.tenant))
_TOTAL = Query(select(*(func.coalesce(func.sum(usage.c[name]), 0) for name in Counts._fields)))
_ADD_DUPLICATE = Query(
    lambda insert: (
        insert(duplicates)
        .values(parameters("tenant") | {"check_ins": 1, "bytes": number("size")})
        .on_conflict_do_update(
            index_elements=["tenant"],
            set_={"check_ins": duplicates.c.check_ins + 1, "bytes": duplicates.c.bytes + number("size")},
        )
    )
)
_READ_DUPLICATES = Query(select(duplicates.c.check_ins, duplicates.c.bytes).where(*matching(duplicates, "tenant")))


def add(session: Session, tenant: str, change: Counts) -> None:
    session.run(_ADD, tenant=tenant, **dict(zip(_MORE, change, strict=True)))


def add_each(session: Session, changes: Iterable[tuple[str, Counts]]) -> None:
    """One statement for each tenant, in order of tenant, so that two batches cannot deadlock."""
    by_tenant: dict[str, list[Counts]] = defaultdict(list)
    for tenant, change in changes:
        by_tenant[tenant].append(change)
    for tenant, several in sorted(by_tenant.items()):
        add(session, tenant, Counts._make(map(sum, zip(*several, strict=True))))


def check_quota(session: Session, tenant: str, added: int, quota: int | None) -> None:
    """After adding a payload."""
    if quota is not None and (used := read(session, tenant).bytes) > quota:
        raise QuotaExceededError(
            f"tenant {tenant!r} stores {used - added} of its {quota} bytes, so {added} more do not fit"
        )


def read(session: Session, tenant: str) -> Counts:
    return Counts(*session.one(_READ, tenant=tenant) or ())


def has_stored(session: Session, tenant: str) -> bool:
    """Now or ever."""
    return session.one(_READ, tenant=tenant) is not None


def total(session: Session) -> Counts:
    return Counts._make(map(int, session.one(_TOTAL)))


def tenants(session: Session) -> list[str]:
    """All that have ever stored anything."""
    return [row.tenant for row in session.rows(_TENANTS)]


def add_duplicate(session: Session, tenant: str, size: int) -> None:
    """Like `add`, it takes the last lock of its transaction."""
    session.run(_ADD_DUPLICATE, tenant=tenant, size=size)


def read_duplicates(session: Session, tenant: str) -> tuple[int, int]:
    """Check-ins and bytes."""
    check_ins, size = session.one(_READ_DUPLICATES, tenant=tenant) or (0, 0)
    return check_ins, size
