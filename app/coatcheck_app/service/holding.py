"""Placing, renewing and releasing holds. Each change locks its payloads, so it cannot cross a doom."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from coatcheck.errors import CorruptError, GoneError, InvalidRequestError, LockedError, UnavailableError
from coatcheck.holding import Holding
from coatcheck.names import check_hold_name, check_hold_prefix
from coatcheck.replies import Released
from coatcheck_app.catalog import holds, payloads
from coatcheck_app.catalog.holds import HoldKey, NameRange, Term
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import BATCH, Session
from coatcheck_app.service import audit, moving, reading, times, undelete_window
from coatcheck_app.service.core import Service

T = TypeVar("T")
References = Mapping[str, int | None]
"""Digests, each with the size that an envelope claims for it."""

# No caller's name starts with a slash, which leaves those to the service.
_EVERY_NAME = [NameRange("\x01", "/"), NameRange("0", "\U0010ffff" * 2)]


class OutgrownError(Exception):
    """Undoes a transaction that would hold payloads for longer than their stores keep anything."""

    def __init__(self, outgrown: Sequence[Payload]) -> None:
        self.payloads = outgrown


def hold(service: Service, tenant: str, references: References, holding: Holding) -> list[Payload]:
    """Hold all of the payloads, or none."""
    return write_moving_outgrown(
        service, lambda session: place(service, session, lock_holdable(service, session, tenant, references), holding)
    )


def lock_holdable(service: Service, session: Session, tenant: str, references: References) -> list[Payload]:
    return [
        require_holdable(service, session, reading.lock_kept(service, session, tenant, digest, references[digest]))
        for digest in sorted(references)
    ]


def require_holdable(service: Service, session: Session, kept: Payload) -> Payload:
    """A hold brings back a payload that expired. A release was somebody's decision, which only `undelete` undoes."""
    if not kept.held and kept.end_reason != "expired":
        raise reading.gone(service, session, kept)
    return kept


def place(service: Service, session: Session, locked: Sequence[Payload], holding: Holding) -> list[Payload]:
    return settle_within_stores(service, session, holds.place(session, locked, terms(service, holding, session.now)))


def terms(service: Service, holding: Holding, now: int) -> list[Term]:
    if not holding.names:
        return [Term("", times.after(now, holding.ttl or service.settings.default_ttl))]
    ends = ((name, times.after(now, _lifetime_of(service, holding, name))) for name in holding.names)
    return [Term(name, until, until if holding.locked else 0) for name, until in ends]


def lifetime(service: Service, holding: Holding) -> float:
    """Of the longest of the holds."""
    return max(_lifetime_of(service, holding, name) for name in holding.names or [""])


def _lifetime_of(service: Service, holding: Holding, name: str) -> float:
    # A message can be lost, and then no consumer releases it, so those holds end as the TTL hold does.
    is_lasting = name and not holding.is_of_consumer(name)
    return holding.ttl or (service.settings.default_hold_ttl if is_lasting else service.settings.default_ttl)


def write_moving_outgrown(service: Service, work: Callable[[Session], T]) -> T:
    """Commit `work`, after taking any payload that it holds too long for its store to the next that fits."""
    for _ in range(3):
        try:
            return service.database.write(work)
        except OutgrownError as outgrown:
            for each in outgrown.payloads:
                target = service.sites.place(each.tenant, each.size, each.remaining).site
                with suppress(GoneError):  # `work` decides whether the others can do without it
                    moving.move(service, each.tenant, each.digest, target)
    raise UnavailableError("the payload keeps changing stores")


def release(service: Service, tenant: str, digests: Iterable[str], names: Sequence[str]) -> Released:
    keys = [HoldKey(name, digest) for digest in digests for name in names]

    def release_all(session: Session) -> Released:
        outcome = release_keys(service, session, tenant, keys)
        if outcome.locked:
            raise LockedError(f"the hold {' or '.join(map(repr, names))} is locked, so it ends only when it expires")
        return outcome

    with audit.recording("release", tenant=tenant, digests=sorted({key.digest for key in keys}), holds=names) as facts:
        facts.update(outcome := service.database.write(release_all))
    return outcome


def release_matching(service: Service, tenant: str, names: Sequence[NameRange]) -> Released:
    patterns = [each.low + "*" if each.low.endswith("/") else each.low for each in names]
    with audit.recording("release", tenant=tenant, holds=patterns, released=0, locked=0) as facts:
        for keys in batches(service, tenant, names):
            outcome = service.database.write(partial(release_keys, service, tenant=tenant, keys=keys))
            facts["released"] += outcome.released
            facts["locked"] += outcome.locked
    return Released(released=facts["released"], locked=facts["locked"])


def renew_matching(service: Service, tenant: str, names: Sequence[NameRange], ttl: float) -> int:
    """Live holds, and those that ran out within the undelete window.

    A damaged payload cannot move to a store that keeps it longer. That is raised once the others are renewed.
    """
    ends_after = -1 if service.settings.undelete_window else None

    def renew(session: Session, keys: list[HoldKey]) -> int:
        kept = lock_those_kept(service, session, tenant, (key.digest for key in keys))
        chosen = [key for key in keys if key.digest in kept]
        renewed = holds.renew(session, tenant, chosen, times.after(session.now, ttl), ends_after or session.now)
        settle_within_stores(service, session, kept.values())
        return renewed

    renewed, damaged = 0, set[str]()
    for batch in batches(service, tenant, names, ends_after):
        while keys := [key for key in batch if key.digest not in damaged]:
            try:
                renewed += write_moving_outgrown(service, partial(renew, keys=keys))
                break
            except CorruptError as error:
                if (digest := error.facts.get("digest")) not in {key.digest for key in keys}:
                    raise
                damaged.add(str(digest))
    if damaged:
        raise CorruptError(
            f"{renewed} holds were renewed, but not those on {len(damaged)} damaged payloads, such as {min(damaged)}; "
            "checking them in again repairs them",
            digest=min(damaged),
        )
    return renewed


def release_keys(service: Service, session: Session, tenant: str, keys: Sequence[HoldKey]) -> Released:
    kept = lock_those_kept(service, session, tenant, (key.digest for key in keys))
    held = {digest: payload for digest, payload in kept.items() if payload.held}
    grace = times.milliseconds(service.settings.release_grace)
    released, locked = holds.release(session, tenant, [key for key in keys if key.digest in held], grace)
    holds.settle(session, held.values())
    return Released(released=released, locked=locked)


def matching(name: str | None, prefix: str | None, required: bool = True) -> list[NameRange]:
    """The one name, or the prefix itself and all below it."""
    if name is not None and prefix is None:
        return [NameRange.exactly(check_hold_name(name))]
    if prefix is not None and name is None:
        return [NameRange.exactly(prefix := check_hold_prefix(prefix)), NameRange.below(prefix)]
    if required or name is not None:
        raise InvalidRequestError("give either a name or a prefix")
    return _EVERY_NAME


def batches(
    service: Service, tenant: str, names: Sequence[NameRange], ends_after: int | None = None
) -> Iterator[list[HoldKey]]:
    """By default, of live holds."""
    page, after = partial(holds.page, tenant=tenant, ranges=names, limit=BATCH, ends_after=ends_after), None
    while rows := service.database.read(partial(page, after=after)):
        yield (keys := [HoldKey(row.name, row.digest) for row in rows])
        after = keys[-1]


def lock_those_kept(service: Service, session: Session, tenant: str, digests: Iterable[str]) -> dict[str, Payload]:
    found = filter(None, (payloads.lock(session, tenant, digest) for digest in sorted(set(digests))))
    return {payload.digest: payload for payload in found if undelete_window.is_kept(service.settings, payload)}


def settle_within_stores(service: Service, session: Session, changed: Iterable[Payload]) -> list[Payload]:
    def fits(payload: Payload) -> bool:
        return payload.blob is None or service.sites.get(payload.blob.store_id).keeps_for(payload.remaining)

    settled = holds.settle(session, changed)
    if not all(map(fits, settled)):
        now = session.read_clock()  # a hold placed while we waited for a lock counts from a later time
        if outgrown := [payload for payload in settled if not fits(payload._replace(seen_at=now))]:
            raise OutgrownError(outgrown)
    return settled
