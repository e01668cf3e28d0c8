"""Looking at payloads, erasing them, and granting access."""

from collections.abc import Iterable
from urllib.parse import quote

from coatcheck import jsontext
from coatcheck.client.changes import in_pages, reported
from coatcheck.client.downloads import resolver_for
from coatcheck.client.session import Session
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import ttl_text
from coatcheck.names import check_digest, check_tenant, is_digest
from coatcheck.payloads import is_forwarded
from coatcheck.replies import (
    Erased,
    KeyInfo,
    NewKey,
    Page,
    PayloadDetails,
    PayloadSummary,
    Scope,
    SignedUrl,
    Stats,
    Usage,
)
from coatcheck.units import Duration, parse_ttl


async def details(session: Session, payload: EnvelopeLike) -> PayloadDetails:
    """The holds, store and tombstone of a payload, given as an envelope or a digest."""
    path, tenant = await _locate(session, payload)
    return await session.connection.call(PayloadDetails, "GET", f"{path}/details", {"tenant": tenant})


async def list_payloads(session: Session, *, cursor: str | None = None, limit: int = 100) -> Page[PayloadSummary]:
    """One page of the tenant's held payloads, by digest."""
    query = {"tenant": session.stated_tenant, "cursor": cursor, "limit": limit}
    return await session.connection.call(Page[PayloadSummary], "GET", "/v1/payloads", query)


async def usage(session: Session) -> Usage:
    """What the tenant stores, and its quota."""
    return await session.connection.call(Usage, "GET", "/v1/usage", {"tenant": session.stated_tenant})


async def stats(session: Session) -> Stats:
    """An overview of what the client's tenant stores, or with none stated, every tenant of its key."""
    return await session.connection.call(Stats, "GET", "/v1/stats", {"tenant": session.stated_tenant})


async def signed_url(session: Session, payload: EnvelopeLike, *, ttl: Duration = "15m") -> SignedUrl:
    """A URL that reads this one payload without a key. It does not hold the payload."""
    path, tenant = await _locate(session, payload)
    query = {"tenant": tenant, "ttl": ttl_text(parse_ttl(ttl)), "relative": True}
    signed = await session.connection.call(SignedUrl, "POST", f"{path}/signed-url", query)
    if signed.url.startswith("/"):
        return SignedUrl(url=session.connection.url + signed.url, expires_at=signed.expires_at)
    return signed


async def erase(session: Session, payload: EnvelopeLike) -> Erased:
    """Delete a payload, or all of an envelope's, now and for good, unless a hold is locked. Needs the admin scope."""
    if not is_digest(payload):
        query = {"tenant": await session.admit(envelope := Envelope.parse(payload))}
        return reported(await session.connection.call(Erased, "POST", "/v1/erase", query, envelope.to_json()))
    path, tenant = await _locate(session, payload)
    return await session.connection.call(Erased, "DELETE", path, {"tenant": tenant})


async def erase_tenant(session: Session, tenant: str) -> Erased:
    """Delete all of a tenant's payloads now, but for those under a locked hold. Needs the admin scope."""
    return reported(await in_pages(session, Erased, "DELETE", f"/v1/tenants/{quote(check_tenant(tenant))}", {}))


async def create_key(
    session: Session, *, tenants: Iterable[str], scopes: Iterable[Scope], name: str | None = None
) -> NewKey:
    """A new API key, within this one's tenants and scopes."""
    body = {"tenants": [tenants] if isinstance(tenants, str) else list(tenants), "scopes": list(scopes)}
    return await session.connection.call(NewKey, "POST", "/v1/keys", {}, jsontext.dump({**body, "name": name}))


async def list_keys(session: Session, *, cursor: str | None = None, limit: int = 100) -> Page[KeyInfo]:
    """One page of the keys within this one's tenants."""
    return await session.connection.call(Page[KeyInfo], "GET", "/v1/keys", {"cursor": cursor, "limit": limit})


async def revoke_key(session: Session, key_id: str) -> KeyInfo:
    """End a key at once, with the URLs that it signed."""
    return await session.connection.call(KeyInfo, "DELETE", f"/v1/keys/{quote(key_id, safe='')}", {})


async def _locate(session: Session, payload: EnvelopeLike) -> tuple[str, str | None]:
    if is_digest(payload):
        return f"/v1/payloads/{check_digest(payload)}", session.stated_tenant
    envelope = Envelope.parse(payload)
    if is_forwarded(meant := envelope.payload):
        meant = await resolver_for(session, envelope).narrow(meant, ())
    if meant.kind != "ref" or meant.fields or meant.encoding == "payload":
        raise InvalidRequestError("the envelope is not one plain reference: give the digest that you mean")
    return f"/v1/payloads/{meant.digest}", await session.admit(envelope)
