"""Holds: on an envelope's references, on one payload, or by name."""

import math
from typing import Annotated

from fastapi import APIRouter, Query

from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import consumer_hold
from coatcheck.names import MAX_HOLDS_A_CALL, check_hold_name
from coatcheck.replies import Held, Hold, Page, Released, Renewed, Undeleted
from coatcheck.units import parse_ttl
from coatcheck_app.api.bodies import OptionalEnvelope, TheEnvelope
from coatcheck_app.api.context import Reader, TheService, Writer
from coatcheck_app.api.documenting import taking
from coatcheck_app.api.parameters import (
    DigestInPath,
    Holds,
    InTenant,
    Lasting,
    ListingHolds,
    MatchingHolds,
    Releasing,
    Renewing,
    Undeleting,
    holding_for,
)
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.service import envelopes, holding, listing, times, undeleting
from coatcheck_app.service.holding import References

router = APIRouter()


@router.post("/v1/hold", openapi_extra=taking(Envelope))
def hold_envelope(caller: Writer, envelope: TheEnvelope, query: Annotated[Holds, Query()], service: TheService) -> Held:
    """Hold all of an envelope's references, or none."""
    tenant, asked = caller.tenant(query.tenant, envelope.tenant), holding_for(caller, query, query.hold)
    return _held(holding.hold(service, tenant, envelopes.references(service, tenant, [envelope]), asked))


@router.post("/v1/release", openapi_extra=taking(Envelope))
def release_envelope(
    caller: Writer, envelope: TheEnvelope, query: Annotated[Releasing, Query()], service: TheService
) -> Released:
    """End a consumer's hold, or named ones, on all of an envelope's references, after the grace period."""
    tenant, names = caller.tenant(query.tenant, envelope.tenant), list(map(check_hold_name, set(query.hold)))
    if not (names or query.consumer) or len(names) > MAX_HOLDS_A_CALL:
        raise InvalidRequestError(f"name the consumer, or up to {MAX_HOLDS_A_CALL} holds, to release")
    if query.consumer and envelope.payload.hold:
        names.append(consumer_hold(envelope.payload.hold, query.consumer))
    return holding.release(service, tenant, envelopes.references(service, tenant, [envelope], missing_ok=True), names)


@router.put("/v1/payloads/{digest}/holds/{name:path}")
def place_hold(
    caller: Writer, digest: DigestInPath, name: str, query: Annotated[Lasting, Query()], service: TheService
) -> Held:
    """Place or renew a named hold. This cancels its pending release, and never shortens it."""
    return _held(holding.hold(service, caller.tenant(query.tenant), {digest: None}, holding_for(caller, query, [name])))


@router.delete("/v1/payloads/{digest}/holds/{name:path}")
def release_hold(
    caller: Writer, digest: DigestInPath, name: str, query: Annotated[InTenant, Query()], service: TheService
) -> Released:
    """End a named hold, after the grace period."""
    return holding.release(service, caller.tenant(query.tenant), [digest], [check_hold_name(name)])


@router.get("/v1/holds")
def list_holds(caller: Reader, query: Annotated[ListingHolds, Query()], service: TheService) -> Page[Hold]:
    """Live holds, by name."""
    names = holding.matching(query.name, query.prefix, required=False)
    return listing.page_of_holds(service, caller.tenant(query.tenant), names, query.cursor, query.limit)


@router.post("/v1/holds/renew")
def renew_holds(caller: Writer, query: Annotated[Renewing, Query()], service: TheService) -> Renewed:
    """Renew the holds with a name, or under a prefix, on every payload, also those that have lately expired."""
    names = holding.matching(query.name, query.prefix)
    return Renewed(renewed=holding.renew_matching(service, caller.tenant(query.tenant), names, parse_ttl(query.ttl)))


@router.post("/v1/holds/release")
def release_holds(caller: Writer, query: Annotated[MatchingHolds, Query()], service: TheService) -> Released:
    """Release the holds with a name, or under a prefix, on every payload. Locked ones stay."""
    return holding.release_matching(service, caller.tenant(query.tenant), holding.matching(query.name, query.prefix))


@router.post("/v1/undelete", openapi_extra=taking(Envelope, required=False))
def undelete(
    caller: Writer, envelope: OptionalEnvelope, query: Annotated[Undeleting, Query()], service: TheService
) -> Undeleted:
    """Bring back an envelope's payloads, one by `digest`, or those that ended under a `prefix` or `since` a time."""
    ttl = None if query.ttl is None else parse_ttl(query.ttl)
    if ttl == math.inf:
        raise InvalidRequestError("undelete takes a finite ttl: a hold that had no end comes back with none")
    if (
        sum(
            each is not None for each in (envelope, query.digest, query.since if query.prefix is None else query.prefix)
        )
        != 1
    ):
        raise InvalidRequestError("give an envelope or a digest, or else a prefix, a time since when, or both")
    since = None if query.since is None else times.parse_past(query.since, caller.now)
    if query.prefix is not None:
        return undeleting.undelete_prefix(service, caller.tenant(query.tenant), query.prefix, since, ttl)
    if since is not None:
        return undeleting.undelete_since(service, caller, query.tenant, since, ttl)
    tenant = caller.tenant(query.tenant, envelope.tenant if envelope else None)
    named: References = envelopes.references(service, tenant, [envelope]) if envelope else {str(query.digest): None}
    return undeleting.undelete(service, tenant, named, ttl)


def _held(held: list[Payload]) -> Held:
    return Held(payloads=len(held), expires_at=times.expiry(min(payload.ends_at for payload in held)) if held else None)
