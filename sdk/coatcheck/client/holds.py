"""Keeping payloads, and letting them go."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from coatcheck.client.changes import in_pages, reported
from coatcheck.client.positions import unread
from coatcheck.client.session import Session
from coatcheck.control import NO_CONTROL
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import Holding, ttl_text
from coatcheck.names import is_digest
from coatcheck.replies import Held, Hold, Page, Released, Renewed, Undeleted
from coatcheck.units import Duration, parse_ttl
from coatcheck.values.resolving import may_hold_references


async def hold(
    session: Session,
    envelope: EnvelopeLike,
    name: str | Iterable[str] | None = None,
    *,
    ttl: Duration | None = None,
    locked: bool = False,
) -> Held:
    """Keep all that the envelope refers to for at least `ttl`: under named holds, or else the TTL hold.

    With no `ttl`, a named hold lasts until it is released. A payload that has lately expired comes back.
    With neither `name` nor `ttl`, those of the enclosing `context` are used.
    """
    parsed = Envelope.parse(envelope)
    if name is None and ttl is None:
        ambient = session.ambient.options
        name, ttl, locked = ambient.get("hold"), ambient.get("ttl"), locked or ambient.get("locked", False)
    holding = Holding.of(NO_CONTROL, ttl, name and unread(name), locked=locked)
    if not may_hold_references(parsed.payload):
        return Held(payloads=0, expires_at=None)
    return await place(session, parsed, await session.admit(parsed), holding)


async def place(session: Session, envelope: Envelope, tenant: str | None, holding: Holding) -> Held:
    query = {"tenant": tenant, **holding.to_query()}
    return await session.connection.call(Held, "POST", "/v1/hold", query, envelope.to_json())


async def release(
    session: Session, envelope: EnvelopeLike, name: str | None = None, *, consumer: str | None = None
) -> Released:
    """End one named hold, or one consumer's, on all that the envelope refers to, after the grace period.

    If the message never had that hold or consumer, the reply has a `warning`, which is also logged.
    """
    parsed = Envelope.parse(envelope)
    if name is None and consumer is None:
        raise InvalidRequestError("name the hold or the consumer to release")
    if not may_hold_references(parsed.payload):
        return Released(released=0, locked=0)
    query = {"tenant": await session.admit(parsed), "hold": name, "consumer": consumer}
    return reported(await session.connection.call(Released, "POST", "/v1/release", query, parsed.to_json()))


async def renew_holds(
    session: Session,
    *,
    ttl: Duration,
    name: str | None = None,
    prefix: str | None = None,
    consumer: str | None = None,
    missing_ok: bool = False,
) -> Renewed:
    """Make the holds with this name or prefix last at least `ttl` from now, also those that have lately expired.

    `consumer`, alone or with those, means the holds that this consumer has not released.
    If nothing matches, the reply has a `warning`, which is logged unless `missing_ok`.
    """
    query = {**_selecting(session, name, prefix, consumer), "ttl": ttl_text(parse_ttl(ttl))}
    return reported(await in_pages(session, Renewed, "POST", "/v1/holds/renew", query), missing_ok)


async def release_holds(
    session: Session,
    *,
    name: str | None = None,
    prefix: str | None = None,
    consumer: str | None = None,
    missing_ok: bool = False,
) -> Released:
    """End the holds with this name, or under this prefix, on every payload, after the grace period.

    With `consumer`, only that one's. If nothing matches, the reply has a `warning`, logged unless `missing_ok`.
    """
    query = _selecting(session, name, prefix, consumer)
    return reported(await in_pages(session, Released, "POST", "/v1/holds/release", query), missing_ok)


async def undelete(
    session: Session,
    payload: EnvelopeLike | None = None,
    *,
    prefix: str | None = None,
    since: str | timedelta | datetime | None = None,
    ttl: Duration | None = None,
) -> Undeleted:
    """Bring payloads back from the undelete window, with the holds that they had, for at least `ttl`.

    Give an envelope or a digest, or else `prefix`, `since` or both. `since` is a time, or how long ago.
    """
    since = f"{since.total_seconds():f}s" if isinstance(since, timedelta) else since
    query = {
        "tenant": session.stated_tenant,
        "prefix": prefix,
        "since": since.isoformat() if isinstance(since, datetime) else since,
        "ttl": None if ttl is None else ttl_text(parse_ttl(ttl)),
    }
    if payload is None:
        return reported(await in_pages(session, Undeleted, "POST", "/v1/undelete", query))
    if is_digest(payload):
        return await session.connection.call(Undeleted, "POST", "/v1/undelete", {**query, "digest": payload})
    query["tenant"] = await session.admit(envelope := Envelope.parse(payload))
    return await session.connection.call(Undeleted, "POST", "/v1/undelete", query, envelope.to_json())


async def list_holds(
    session: Session,
    *,
    name: str | None = None,
    prefix: str | None = None,
    consumer: str | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> Page[Hold]:
    """One page of the tenant's live holds, in order of name: all, or those with this name, prefix or consumer."""
    query = {**_selecting(session, name, prefix, consumer), "cursor": cursor, "limit": limit}
    return await session.connection.call(Page[Hold], "GET", "/v1/holds", query)


def _selecting(session: Session, name: str | None, prefix: str | None, consumer: str | None) -> dict[str, str | None]:
    return {"tenant": session.stated_tenant, "name": name, "prefix": prefix, "consumer": consumer}
