"""Replies, put for people."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from coatcheck.replies import Amount, Hold, PayloadSummary, Stats
from coatcheck_app.wording import age, count, size

_HORIZONS = {"hour": "within an hour", "day": "within a day", "week": "within a week", "month": "within a month"}


def instant(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def until(time: datetime | None) -> str:
    return "for ever" if time is None else f"until {instant(time)}"


def hold_terms(hold: Hold) -> str:
    marks = (("released at", hold.released_at), ("locked until", hold.locked_until))
    return ", ".join([until(hold.expires_at), *(f"{mark} {instant(time)}" for mark, time in marks if time)])


def hold_row(hold: Hold) -> str:
    return f"{hold.digest}  {hold.name}  {hold_terms(hold)}"


def payload_row(payload: PayloadSummary) -> str:
    return f"{payload.digest}  {size(payload.size):>10}  {until(payload.expires_at)}"


def overview(stats: Stats) -> Iterator[str]:
    if stats.deletion_paused:
        yield f"Deletion is paused: {stats.pause_reason}."
    for late in stats.expiring_consumers:
        yield (
            f"Consumer {late.consumer!r} of tenant {late.tenant!r} has {count(late.holds, 'unreleased hold')} "
            f"near the end, the first at {instant(late.expires_at)}. To renew: coatcheck hold "
            + shlex.join(["--tenant", late.tenant, "--consumer", late.consumer, "--ttl", "45d"])
        )
    for heading, stored in (("Stored", stats), ("In the undelete window", stats.undelete_window)):
        yield f"{heading}: {amount(stored)}, which take {size(stored.stored_bytes)}"
    yield f"Saved by deduplication: {size(stats.saved_by_deduplication)}, in {count(stats.duplicates, 'check-in')}"
    yield f"Saved by compression: {size(stats.saved_by_compression)}"
    yield f"Waiting for the sweeper: {amount(stats.backlog)}"
    yield from _table("Tenant", [(each.tenant, each) for each in stats.tenants])
    yield from _table("Store", [(each.store, each) for each in stats.stores])
    yield from _table("Expires", [(_HORIZONS.get(each.within, each.within), each) for each in stats.expiring])
    if stats.endless_holds:
        yield from ("", f"Holds with no end: {stats.endless_hold_count:,}")
        for each in stats.endless_holds:
            yield f"{each.holds:>11,}  {age(each.age):20}  {each.tenant}  {each.prefix}"


def amount(stored: Amount) -> str:
    return f"{count(stored.payloads, 'payload')}, {size(stored.bytes)}"


def _table(heading: str, rows: Sequence[tuple[str, Amount]]) -> Iterator[str]:
    if rows:
        width = max(16, *(len(name) for name, _ in rows))
        yield from ("", f"{heading:{width}}  {'Payloads':>11}  {'Size':>10}")
        yield from (f"{name:{width}}  {each.payloads:>11,}  {size(each.bytes):>10}" for name, each in rows)
