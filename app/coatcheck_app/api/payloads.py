"""Looking at payloads, signing URLs for them, and erasing them."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.replies import Erased, Page, PayloadDetails, PayloadSummary, SignedUrl, Usage
from coatcheck.units import parse_ttl
from coatcheck_app.api.bodies import TheEnvelope
from coatcheck_app.api.context import Admin, Reader, TheService
from coatcheck_app.api.documenting import taking
from coatcheck_app.api.parameters import DigestInPath, InPages, InTenant, PagingInTenant, Signing
from coatcheck_app.service import access, envelopes, erasing, listing, reading, times, unmatched

router = APIRouter()


@router.get("/v1/payloads")
def list_payloads(
    caller: Reader, query: Annotated[PagingInTenant, Query()], service: TheService
) -> Page[PayloadSummary]:
    """Held payloads, by digest."""
    return listing.page_of_payloads(service, caller.tenant(query.tenant), query.cursor, query.limit)


@router.get("/v1/payloads/{digest}/details")
def details(
    caller: Reader, digest: DigestInPath, query: Annotated[InTenant, Query()], service: TheService
) -> PayloadDetails:
    """A payload's holds and store, or its tombstone."""
    return listing.details(service, caller.tenant(query.tenant), digest)


@router.get("/v1/usage")
def usage(caller: Reader, query: Annotated[InTenant, Query()], service: TheService) -> Usage:
    """What the tenant stores, and its quota."""
    return listing.usage_of(service, caller.tenant(query.tenant))


@router.post("/v1/payloads/{digest}/signed-url")
def sign_url(
    caller: Reader, digest: DigestInPath, query: Annotated[Signing, Query()], service: TheService, request: Request
) -> SignedUrl:
    """A URL that reads this payload without a key, until it expires or the key is revoked."""
    payload = reading.find_held(service, caller.tenant(query.tenant), digest)
    token, expires_at = access.sign(service, caller, payload.tenant, digest, parse_ttl(query.ttl))
    base = service.settings.public_url or ("" if query.relative else str(request.base_url).rstrip("/"))
    return SignedUrl(url=f"{base}/v1/signed/{token}", expires_at=times.instant(expires_at))


@router.delete("/v1/payloads/{digest}")
def erase(caller: Admin, digest: DigestInPath, query: Annotated[InTenant, Query()], service: TheService) -> Erased:
    """Delete a payload now, unless a hold on it is locked."""
    return erasing.erase(service, caller.tenant(query.tenant), [digest])


@router.post("/v1/erase", openapi_extra=taking(Envelope))
def erase_envelope(
    caller: Admin, envelope: TheEnvelope, query: Annotated[InTenant, Query()], service: TheService
) -> Erased:
    """Delete all that an envelope refers to now, but for payloads under a locked hold."""
    tenant = caller.tenant(query.tenant, envelope.tenant)
    if not (references := envelopes.references(service, tenant, [envelope], missing_ok=True)):
        raise InvalidRequestError("the payload is in the envelope itself, so there is nothing here to erase")
    return erasing.erase(service, tenant, list(references))


@router.delete("/v1/tenants/{tenant}")
def erase_tenant(caller: Admin, tenant: str, query: Annotated[InPages, Query()], service: TheService) -> Erased:
    """Delete all of a tenant's payloads now, but for those under a locked hold."""
    outcome = erasing.erase_tenant(service, tenant := caller.tenant(tenant), pager := query.pager(caller))
    warning = None if outcome.erased else unmatched.tenant(service, tenant)
    return outcome.model_copy(update={"cursor": pager.cursor, "warning": warning})
