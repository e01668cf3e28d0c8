"""Every error kind with its stable code and HTTP status: one table for the service and the SDK."""

from typing import Any, ClassVar

BY_CODE: dict[str, type["CoatcheckError"]] = {}


class CoatcheckError(Exception):
    """The root of all errors. `facts` are the extension members of its RFC 9457 problem."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500

    def __init_subclass__(cls, code: str | None = None, status: int | None = None) -> None:
        if status is not None:
            cls.status = status
        if code is not None:
            cls.code = code
            BY_CODE[code] = cls

    def __init__(self, detail: str, /, **facts: Any) -> None:
        super().__init__(detail)
        self.facts = facts

    def to_problem(self) -> dict[str, Any]:
        return {
            "type": f"urn:coatcheck:error:{self.code}",
            "title": self.code.replace("-", " ").capitalize(),
            "status": self.status,
            "code": self.code,
            "detail": str(self),
            **self.facts,
        }

    @staticmethod
    def from_problem(problem: dict[str, Any]) -> "CoatcheckError":
        standard = ("type", "title", "status", "code", "detail")
        facts = {name: value for name, value in problem.items() if name not in standard}
        return BY_CODE[problem["code"]](str(problem.get("detail", problem["code"])), **facts)


class InvalidRequestError(CoatcheckError, ValueError, code="invalid-request", status=400):
    """An argument, parameter or header is wrong."""


class TenantRequiredError(InvalidRequestError, code="tenant-required"):
    """The key covers several tenants and the call names none."""


class UnsupportedValueError(InvalidRequestError, code="unsupported-value"):
    """A value would not read back as it was given."""


class MethodNotAllowedError(InvalidRequestError, code="method-not-allowed", status=405):
    """The path exists, but not with this method."""


class UnsupportedMediaError(InvalidRequestError, code="unsupported-media", status=415):
    """The body is framed or encoded in a way that leaves its bytes in doubt."""


class RangeError(InvalidRequestError, code="range-not-satisfiable", status=416):
    """The range starts past the payload's end."""


class IncompleteBodyError(CoatcheckError, code="incomplete-body", status=400):
    """The body ended early. Nothing was stored."""


class EnvelopeError(CoatcheckError, ValueError, status=400):
    """The input cannot be read as an envelope."""


class NotAnEnvelopeError(EnvelopeError, code="not-an-envelope"):
    """The input is some other message."""


class InvalidEnvelopeError(EnvelopeError, code="invalid-envelope"):
    """The input claims to be an envelope and breaks the format."""


class UnsupportedVersionError(EnvelopeError, code="unsupported-version"):
    """The envelope is of a version that this release does not know."""


class DeniedError(CoatcheckError, code="denied", status=403):
    """The caller may not do this."""


class UnauthenticatedError(DeniedError, code="unauthenticated", status=401):
    """The key or signed URL is missing, unknown, revoked or expired."""


class TenantMismatchError(DeniedError, code="tenant-mismatch"):
    """The envelope names one tenant, and the call or the client another."""


class UnknownPayloadError(CoatcheckError, code="unknown-payload", status=404):
    """The tenant never had this payload, or its tombstone has lapsed."""


class NotFoundError(CoatcheckError, code="not-found", status=404):
    """There is no such route, key or field."""


class NoRecordError(CoatcheckError, code="no-record", status=404):
    """Nothing is recorded under this key."""


class GoneError(CoatcheckError, code="gone", status=410):
    """The payload was here. `facts` has the `reason`, `gone_at`, and `undelete_until` if it can be undeleted."""

    @property
    def reason(self) -> str:
        """`expired`, `released`, `erased`, `evicted` or `deleted`."""
        return str(self.facts.get("reason"))


class LockedError(CoatcheckError, code="locked", status=409):
    """A locked hold forbids the release or erasure."""


class CorruptError(CoatcheckError, code="corrupt", status=500):
    """The bytes are damaged or missing. Checking them in again repairs a stored payload."""


class DigestMismatchError(CorruptError, code="digest-mismatch", status=400):
    """The bytes do not have the digest or size that was stated for them."""


class TooLargeError(CoatcheckError, code="too-large", status=413):
    """The input is past a size limit."""


class NoStoreFitsError(CoatcheckError, code="no-store-fits", status=422):
    """No placement rule takes a payload of this size, tenant and lifetime."""


class StorageFullError(CoatcheckError, code="storage-full", status=507):
    """The store or the catalog has no room. What is held still reads."""


class QuotaExceededError(StorageFullError, code="quota-exceeded"):
    """The tenant has no room."""


class UnavailableError(CoatcheckError, code="unavailable", status=503):
    """A passing failure: the only kind that is worth a retry."""


class IdleTimeoutError(UnavailableError, code="idle-timeout", status=408):
    """The body stopped arriving."""


class InternalError(CoatcheckError, code="internal", status=500):
    """A fault in the service; its log has the cause."""


class UnexpectedReplyError(CoatcheckError, code="unexpected-reply", status=502):
    """Something other than coatcheck answered, such as a proxy."""


class ConfigurationError(CoatcheckError, code="bad-configuration"):
    """A setting is wrong, or unsafe for the data."""


def is_outage(error: BaseException) -> bool:
    """Whether the service or its set-up is at fault, so that the message is good and must be kept."""
    if type(error) is DeniedError:
        # Only these depend on the message. A key that cannot read or write, or a proxy's refusal, fails them all.
        return "tenant" not in error.facts and error.facts.get("scope") != "admin"
    of_the_message = (
        CorruptError,
        EnvelopeError,
        GoneError,
        InvalidRequestError,
        LockedError,
        NoRecordError,
        NoStoreFitsError,
        NotFoundError,
        TenantMismatchError,
        TooLargeError,
        UnknownPayloadError,
    )
    return isinstance(error, TenantRequiredError) or (
        isinstance(error, CoatcheckError) and not isinstance(error, of_the_message)
    )
