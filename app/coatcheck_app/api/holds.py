"""Holds: on an envelope's references, on one payload, or by name."""

import math
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import consumer_hold
from coatcheck.names import MAX_HOLDS_A_CALL, check_consumer, check_hold_name
from coatcheck.payloads import JSON_TYPE
from coatcheck.replies import Held, Hold, Page, Released, Renewed, Undeleted
from coatcheck.units import parse_ttl
from coatcheck_app.api.bodies import OptionalEnvelope, TheEnvelope
from coatcheck_app.api.context import Reader, TheService, Writer, worker_of
from coatcheck_app.api.direct import DirectRoute
from coatcheck_app.api.documenting import direct, taking
from coatcheck_app.api.parameters import (
    ChangingHolds,
    DigestInPath,
    Holds,
    InTenant,
    Lasting,
    ListingHolds,
    Releasing,
    Renewing,
    Undeleting,
    holding_for,
)
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.service import envelopes, holding, listing, times, undeleting, unmatched
from coatcheck_app.service.access import Caller
from coatcheck_app.service.core import Service
from coatcheck_app.service.holding import References

router = APIRouter()
direct_router = APIRouter(route_class=DirectRoute)  # a renewal comes with each stored message that is received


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
    consumer, message_hold = None if query.consumer is None else check_consumer(query.consumer), envelope.payload.hold
    every_name = [*names, consumer_hold(message_hold, consumer)] if consumer and message_hold else names
    digests = envelopes.references(service, tenant, [envelope], missing_ok=True)
    outcome = holding.release(service, tenant, digests, every_name)
    if outcome.released == len(digests) * (len(names) + bool(consumer)):
        return outcome
    warning = consumer and unmatched.consumer(service, caller, tenant, message_hold, consumer)
    return outcome.model_copy(
        update={"warning": warning or unmatched.on_payloads(service, caller, tenant, digests, names)}
    )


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
    outcome = holding.release(service, tenant := caller.tenant(query.tenant), [digest], [check_hold_name(name)])
    if outcome.released:
        return outcome
    return outcome.model_copy(update={"warning": unmatched.on_payloads(service, caller, tenant, [digest], [name])})


@router.get("/v1/holds")
def list_holds(caller: Reader, query: Annotated[ListingHolds, Query()], service: TheService) -> Page[Hold]:
    """Live holds, by name."""
    selection = holding.matching(query.name, query.prefix, query.consumer, required=False)
    return listing.page_of_holds(service, caller.tenant(query.tenant), selection, query.cursor, query.limit)


@direct_router.post("/v1/holds/renew", response_model=Renewed, openapi_extra=direct("write", Renewing))
async def renew_holds(request: Request) -> Response:
    """Renew holds by name, prefix or consumer, on every payload, also those that have lately expired."""
    worker = worker_of(request)
    caller = await worker.authenticate(request, "write")
    renewed = await worker.run(_renew, caller, Renewing.of(request), worker.service)
    return Response(renewed.model_dump_json(), media_type=JSON_TYPE)


def _renew(caller: Caller, query: Renewing, service: Service) -> Renewed:
    if query.name is query.prefix is query.consumer is None:
        raise InvalidRequestError("give a name, a prefix or a consumer")
    selection = holding.matching(query.name, query.prefix, query.consumer, required=False)
    tenant, pager, warning = caller.tenant(query.tenant), query.pager(caller), None
    renewed = holding.renew_matching(service, tenant, selection, parse_ttl(query.ttl), pager)
    if not (renewed or query.cursor or pager.cursor):
        warning = unmatched.selection(service, caller, tenant, selection)
        if not (warning or query.consumer):  # a consumer that has released everything needs no renewal
            warning = f"every hold that matches {query.name or query.prefix!r} has ended: undelete may bring it back"
    return Renewed(renewed=renewed, cursor=pager.cursor, warning=warning)


@router.post("/v1/holds/release")
def release_holds(caller: Writer, query: Annotated[ChangingHolds, Query()], service: TheService) -> Released:
    """Release the holds with a name, or under a prefix, on every payload: all, or one consumer's. Locked ones stay."""
    selection = holding.matching(query.name, query.prefix, query.consumer)
    tenant, pager = caller.tenant(query.tenant), query.pager(caller)
    outcome = holding.release_matching(service, tenant, selection, pager)
    warning = None if outcome.released or query.cursor else unmatched.selection(service, caller, tenant, selection)
    return outcome.model_copy(update={"cursor": pager.cursor, "warning": warning})


@router.post("/v1/undelete", openapi_extra=taking(Envelope, required=False))
def undelete(
    caller: Writer, envelope: OptionalEnvelope, query: Annotated[Undeleting, Query()], service: TheService
) -> Undeleted:
    """Bring back an envelope's payloads, one by `digest`, or those that ended under a `prefix` or `since` a time."""
    ttl = None if query.ttl is None else parse_ttl(query.ttl)
    if ttl == math.inf:
        raise InvalidRequestError("undelete takes a finite ttl: a hold that had no end comes back with none")
    by_prefix_or_time = query.since if query.prefix is None else query.prefix
    if sum(each is not None for each in (envelope, query.digest, by_prefix_or_time)) != 1:
        raise InvalidRequestError("give an envelope or a digest, or else a prefix, a time since when, or both")
    pager, warning = query.pager(caller), None
    since = None if query.since is None else times.parse_past(query.since, pager.began_at)
    if query.prefix is not None:
        outcome = undeleting.undelete_prefix(
            service, tenant := caller.tenant(query.tenant), query.prefix, since, ttl, pager
        )
        if not (outcome.undeleted or query.cursor):
            warning = unmatched.selection(service, caller, tenant, holding.matching(None, query.prefix))
        return outcome.model_copy(update={"cursor": pager.cursor, "warning": warning})
    if since is not None:
        outcome = undeleting.undelete_since(service, caller, query.tenant, since, ttl, pager)
        return outcome.model_copy(update={"cursor": pager.cursor})
    tenant = caller.tenant(query.tenant, envelope.tenant if envelope else None)
    named: References = envelopes.references(service, tenant, [envelope]) if envelope else {str(query.digest): None}
    return undeleting.undelete(service, tenant, named, ttl)


def _held(held: list[Payload]) -> Held:
    return Held(payloads=len(held), expires_at=times.expiry(min(payload.ends_at for payload in held)) if held else None)
