"""Placing, renewing and releasing holds. Each change locks its payloads, so it cannot cross a doom."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from coatcheck.errors import CorruptError, GoneError, InvalidRequestError, LockedError, UnavailableError
from coatcheck.holding import Holding
from coatcheck.names import check_consumer, check_hold_name, check_hold_prefix
from coatcheck.replies import Released
from coatcheck_app.catalog import holds, payloads
from coatcheck_app.catalog.holds import HoldKey, NameRange, Selection, Term
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.catalog.schema import NEVER
from coatcheck_app.service import audit, moving, reading, times, undelete_window
from coatcheck_app.service.core import Service
from coatcheck_app.service.paging import Pager

T = TypeVar("T")
References = Mapping[str, int | None]
"""Digests, each with the size that an envelope claims for it."""

# No caller's name starts with a slash, which leaves those to the service.
EVERY_NAME = [NameRange("\x01", "/"), NameRange("0", "\U0010ffff" * 2)]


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
    return [Term(name, until, until if holding.locked else 0, holding.consumer_of(name)) for name, until in ends]


def lifetime(service: Service, holding: Holding) -> float:
    """Of the longest of the holds."""
    return max(_lifetime_of(service, holding, name) for name in holding.names or [""])


def _lifetime_of(service: Service, holding: Holding, name: str) -> float:
    # A message can be lost, and then no consumer releases it, so those holds end as the TTL hold does.
    is_lasting = name and not holding.is_of_consumer(name)
    return holding.ttl or (service.settings.default_hold_ttl if is_lasting else service.settings.default_ttl)


def write_moving_outgrown(service: Service, work: Callable[[Session], T], pager: Pager | None = None) -> T:
    """Commit `work`, after taking any payload that it holds too long for its store to the next that fits."""
    for _ in range(3):
        try:
            return service.database.write(work)
        except OutgrownError as outgrown:
            for each in outgrown.payloads:
                target = service.sites.place(each.tenant, each.size, each.remaining).site
                with suppress(GoneError):  # `work` decides whether the others can do without it
                    if moving.move(service, each.tenant, each.digest, target) and pager:
                        pager.check_time()
    raise UnavailableError("the payload keeps changing stores")


def release(service: Service, tenant: str, digests: Iterable[str], names: Sequence[str]) -> Released:
    keys = [HoldKey(name, digest) for digest in digests for name in names]

    def release_all(session: Session) -> Released:
        outcome = release_keys(service, session, tenant, keys)
        if outcome.locked:
            raise LockedError(f"the hold {' or '.join(map(repr, names))} is locked, so it ends only when it expires")
        return outcome

    with audit.recording("release", tenant=tenant, digests=sorted({key.digest for key in keys}), holds=names) as facts:
        outcome = service.database.write(release_all)
        facts.update(outcome.model_dump())
    return outcome


def release_matching(service: Service, tenant: str, selection: Selection, pager: Pager | None = None) -> Released:
    def release_batch(keys: list[HoldKey]) -> None:
        outcome = service.database.write(partial(release_keys, service, tenant=tenant, keys=keys))
        facts["released"] += outcome.released
        facts["locked"] += outcome.locked

    patterns = [each.low + "*" if each.low.endswith("/") else each.low for each in selection.ranges]
    whose = {"consumer": selection.consumer} if selection.consumer else {}
    with audit.recording("release", None, tenant=tenant, holds=patterns, **whose, released=0, locked=0) as facts:
        (pager or Pager()).each(partial(selected_keys, service, tenant, selection), release_batch)
    return Released(released=facts["released"], locked=facts["locked"])


def renew_matching(service: Service, tenant: str, selection: Selection, ttl: float, pager: Pager | None = None) -> int:
    """Live holds, and those that ran out within the undelete window.

    A damaged payload cannot move to a store that keeps it longer. That is raised once the others are renewed.
    """

    renewed, damaged, pager = 0, set[str](), pager or Pager()

    def limits(session: Session) -> tuple[int, int]:
        # What a consumer has released is finished, and nobody would release it a second time.
        return -1 if service.settings.undelete_window else session.now, NEVER if selection.consumer else session.now

    def renewable(after: HoldKey, limit: int) -> list[HoldKey]:
        rows = service.database.read(
            lambda session: holds.page(session, tenant, selection, after, limit, *limits(session))
        )
        return [HoldKey(row.name, row.digest) for row in rows]

    def renew(session: Session, keys: list[HoldKey]) -> int:
        kept = lock_those_kept(service, session, tenant, (key.digest for key in keys))
        chosen = [key for key in keys if key.digest in kept]
        renewed = holds.renew(session, tenant, chosen, times.after(session.now, ttl), *limits(session))
        settle_within_stores(service, session, kept.values())
        return renewed

    def renew_batch(batch: list[HoldKey]) -> None:
        nonlocal renewed
        while keys := [key for key in batch if key.digest not in damaged]:
            try:
                renewed += write_moving_outgrown(service, partial(renew, keys=keys), pager)
                break
            except CorruptError as error:
                if (digest := error.facts.get("digest")) not in {key.digest for key in keys}:
                    raise
                damaged.add(str(digest))

    pager.each(renewable, renew_batch)
    if damaged:
        raise CorruptError(
            f"the holds on damaged payloads, such as {min(damaged)}, were not renewed, though the others were; "
            "checking them in again repairs them",
            digest=min(damaged),
            **({"cursor": pager.cursor} if pager.cursor else {}),
        )
    return renewed


def release_keys(service: Service, session: Session, tenant: str, keys: Sequence[HoldKey]) -> Released:
    kept = lock_those_kept(service, session, tenant, (key.digest for key in keys))
    held = {digest: payload for digest, payload in kept.items() if payload.held}
    grace = times.milliseconds(service.settings.release_grace)
    released, locked = holds.release(session, tenant, [key for key in keys if key.digest in held], grace)
    holds.settle(session, held.values())
    return Released(released=released, locked=locked)


def matching(name: str | None, prefix: str | None, consumer: str | None = None, required: bool = True) -> Selection:
    """The one name, or the prefix itself and all below it. With neither, unless one is required, every name."""
    if name is not None and prefix is None:
        ranges = [NameRange.exactly(check_hold_name(name))]
    elif prefix is not None and name is None:
        ranges = [NameRange.exactly(prefix := check_hold_prefix(prefix)), NameRange.below(prefix)]
    elif required or name is not None:
        raise InvalidRequestError("give either a name or a prefix")
    else:
        ranges = EVERY_NAME
    return Selection(ranges, None if consumer is None else check_consumer(consumer))


def selected_keys(
    service: Service,
    tenant: str,
    selection: Selection,
    after: HoldKey | None,
    limit: int,
    ends_after: int | None = None,
) -> list[HoldKey]:
    """By default, of live holds."""
    rows = service.database.read(lambda session: holds.page(session, tenant, selection, after, limit, ends_after))
    return [HoldKey(row.name, row.digest) for row in rows]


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
