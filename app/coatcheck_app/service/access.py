"""Who is calling, and for which tenant."""

import base64
import hashlib
import hmac
from dataclasses import dataclass

from coatcheck import jsontext
from coatcheck.errors import (
    DeniedError,
    InvalidRequestError,
    TenantMismatchError,
    TenantRequiredError,
    UnauthenticatedError,
)
from coatcheck.names import check_tenant
from coatcheck.replies import Scope
from coatcheck_app.catalog import api_keys
from coatcheck_app.catalog.api_keys import ApiKey
from coatcheck_app.catalog.database import Database
from coatcheck_app.service import times
from coatcheck_app.service.core import Service

LONGEST_SIGNED_URL = 7 * 86_400


@dataclass(frozen=True, slots=True)
class Caller:
    key: ApiKey
    now: int

    def require(self, scope: Scope) -> None:
        if scope not in self.key.scopes:
            raise DeniedError(f"this key lacks the {scope} scope", scope=scope)

    def covers(self, tenant: str) -> bool:
        return "*" in self.key.tenants or tenant in self.key.tenants

    def tenant(self, named: str | None, in_envelope: str | None = None) -> str:
        """The call's tenant. What a request names is only routing: the key decides."""
        if named is not None and in_envelope is not None and named != in_envelope:
            raise TenantMismatchError(f"the call names tenant {named!r}, and the envelope {in_envelope!r}")
        tenant = named if named is not None else in_envelope or self.key.default_tenant
        if tenant is None:
            raise TenantRequiredError("this key covers several tenants, so name one with ?tenant=")
        if not self.covers(check_tenant(tenant)):
            raise DeniedError(f"this key is not for tenant {tenant!r}", tenant=tenant)
        return tenant


def hash_secret(secret: str) -> str:
    # A generated key has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def authenticate(database: Database, secret: str) -> Caller:
    key, now = database.read(lambda session: api_keys.by_secret(session, hash_secret(secret)))
    if key is None or key.revoked_at is not None:
        raise UnauthenticatedError("the API key is unknown" if key is None else "the API key has been revoked")
    return Caller(key, now)


def sign(service: Service, caller: Caller, tenant: str, digest: str, ttl: float) -> tuple[str, int]:
    """A token that reads one payload, and its expiry."""
    if ttl > LONGEST_SIGNED_URL:
        raise InvalidRequestError("a signed URL lasts at most 7 days")
    expires_at = times.after(caller.now, ttl)
    grant = _encoded(jsontext.dump([caller.key.id, tenant, digest, expires_at]))
    return f"{grant}.{_signature(service, caller.key, grant)}", expires_at


def redeem(service: Service, token: str) -> tuple[str, str]:
    """The tenant and digest that a token grants."""
    grant, _, signature = token.partition(".")
    try:
        key_id, tenant, digest, expires_at = jsontext.load(base64.urlsafe_b64decode(grant + "=="))
        if not (isinstance(key_id, str) and key_id.isascii() and key_id.isprintable()):
            raise ValueError(key_id)
    except (ValueError, TypeError):
        raise UnauthenticatedError("the signed URL is not valid") from None
    key, now = service.database.read(lambda session: api_keys.by_id(session, key_id))
    if key is None or not hmac.compare_digest(signature.encode(), _signature(service, key, grant).encode()):
        raise UnauthenticatedError("the signed URL is not valid")
    if key.revoked_at is not None or now >= expires_at:
        raise UnauthenticatedError("the signed URL has expired, or its key has been revoked")
    return tenant, digest


def _signature(service: Service, key: ApiKey, grant: str) -> str:
    return _encoded(hmac.digest(service.signing_key, f"{key.secret_hash}.{grant}".encode(), "sha256"))


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
