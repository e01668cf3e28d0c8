"""The rules for tenants, digests and hold names."""

import base64
import hashlib
import re
from typing import TypeGuard

from coatcheck.errors import InvalidRequestError

MAX_TENANT_LENGTH = 128
MAX_PATH_BYTES = 1024
MAX_HOLDS_A_CALL = 100

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def digest_of(content: bytes | memoryview) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def is_digest(given: object) -> TypeGuard[str]:
    """Whether it is meant as one, rather than as an envelope or a file's name."""
    return isinstance(given, str) and given[:7].lower() == "sha256:"


def check_digest(digest: str) -> str:
    """The digest in lower case."""
    lowered = digest.lower()
    if not _DIGEST.fullmatch(lowered):
        raise InvalidRequestError(f"{digest!r:.90} is not a digest: write sha256: and 64 hex digits")
    return lowered


def repr_digest(digest: str) -> str:
    """The digest as RFC 9530's `Repr-Digest` header has it."""
    return f"sha-256=:{base64.b64encode(bytes.fromhex(digest.removeprefix('sha256:'))).decode()}:"


def check_tenant(tenant: str) -> str:
    if tenant == "*" or len(tenant) > MAX_TENANT_LENGTH or not _is_segment(tenant) or tenant != tenant.strip():
        raise InvalidRequestError(
            f"{tenant!r:.140} is not a tenant: a name has 1 to {MAX_TENANT_LENGTH} printable characters, "
            "no '/' and no space at either end"
        )
    return tenant


def check_hold_name(name: str) -> str:
    return _check_path(name, "hold name")


def check_record_key(key: str) -> str:
    return _check_path(key, "record key")


def check_hold_prefix(prefix: str) -> str:
    """Whole leading segments, without a closing slash."""
    if not prefix.strip("/"):
        raise InvalidRequestError("an empty prefix would match every hold")
    return check_hold_name(prefix.removesuffix("/"))


def check_consumer(consumer: str) -> str:
    if len(consumer) > 100 or not _is_segment(consumer):
        raise InvalidRequestError(
            f"{consumer!r:.110} is not a consumer: a name has 1 to 100 printable characters and no '/'"
        )
    return consumer


def _check_path(path: str, what: str) -> str:
    if not all(map(_is_segment, path.split("/"))):
        raise InvalidRequestError(
            f"{path!r:.140} is not a {what}: write printable segments between slashes, none empty, '.' or '..'"
        )
    if len(path.encode()) > MAX_PATH_BYTES:
        raise InvalidRequestError(f"the {what} {path!r:.60}... is over {MAX_PATH_BYTES} bytes")
    return path


def _is_segment(text: str) -> bool:
    return text not in ("", ".", "..") and "/" not in text and not _UNPRINTABLE.search(text)
