"""All that the service knows of a pasted message or digest."""

import re
from dataclasses import dataclass
from typing import Literal

from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, DigestMismatchError, GoneError, UnknownPayloadError
from coatcheck.finding import envelope_in
from coatcheck.names import check_digest
from coatcheck.payloads import Payload, direct_references
from coatcheck.replies import PayloadDetails
from coatcheck_app.catalog.database import CatalogError
from coatcheck_app.console.previews import Preview, Previewer
from coatcheck_app.forwarding import innermost
from coatcheck_app.service import envelopes, listing, reading
from coatcheck_app.service.access import Caller
from coatcheck_app.service.core import Service

MOST_CHECKED, MOST_SHOWN = 1000, 20
State = Literal["inline", "held", "gone", "unknown", "unreadable"]
_DIGEST = re.compile(r'"?(?:sha256:)?([0-9a-z]+)"?', re.IGNORECASE)


@dataclass
class Part:
    """A payload, or one of its fields."""

    pointer: str | None
    """Empty for the envelope's own payload. None for one that is known only by its digest."""
    digest: str | None
    size: int | None
    described: Payload | None = None
    state: State = "inline"
    ends_at: int = 0
    fault: str | None = None
    details: PayloadDetails | None = None
    preview: Preview | None = None

    @property
    def is_lost(self) -> bool:
        return self.state not in ("inline", "held")


@dataclass
class Inspection:
    tenant: str
    envelope: Envelope | None
    parts: list[Part]
    """Those that were checked."""
    unchecked: int
    shown: list[Part]

    @property
    def message(self) -> str | None:
        """What to paste, to get this again."""
        return self.envelope.to_json().decode() if self.envelope else self.parts[0].digest

    @property
    def weakest(self) -> Part | None:
        return _weakest(self.parts)


def inspect(service: Service, caller: Caller, named_tenant: str | None, pasted: str) -> Inspection:
    if (match := _DIGEST.fullmatch(pasted.strip())) and (len(match[1]) == 64 or ":" in pasted):
        envelope, tenant = None, caller.tenant(named_tenant)
        parts = [Part(None, check_digest(f"sha256:{match[1]}"), None)]
    else:
        envelope = envelope_in(pasted)
        tenant = tenant_of(caller, named_tenant, envelope)
        parts = _parts_of(service, tenant, envelope)
    checked = parts[:MOST_CHECKED]
    for part in checked:
        _check(service, tenant, part)
    weakest, previewer = _weakest(checked), Previewer()
    shown = sorted(checked, key=lambda part: (not part.is_lost, len(checked) > MOST_SHOWN and part is not weakest))
    for part in shown[:MOST_SHOWN]:
        _examine(service, tenant, part, previewer)
    return Inspection(tenant, envelope, checked, len(parts) - len(checked), shown[:MOST_SHOWN])


def tenant_of(caller: Caller, named: str | None, envelope: Envelope) -> str:
    """Empty for an envelope that names none, and so has nothing stored."""
    return caller.tenant(named, envelope.tenant) if named or envelope.tenant else caller.key.default_tenant or ""


def in_sight(envelope: Envelope) -> dict[str, Payload]:
    """The payload and its fields, by pointer. Of a forwarded envelope, that one's."""
    payload = innermost(envelope).payload
    return {"": payload, **(payload.fields or {})}


def _weakest(parts: list[Part]) -> Part | None:
    """The first that is lost, or else the stored one that goes soonest."""
    stored = (part for part in parts if part.state != "inline")
    return min(stored, key=lambda part: (not part.is_lost, part.ends_at), default=None)


def _parts_of(service: Service, tenant: str, envelope: Envelope) -> list[Part]:
    parts = [Part(pointer, each.digest, each.size, each) for pointer, each in in_sight(envelope).items()]
    try:
        every = envelopes.references(service, tenant, [envelope], missing_ok=True)
    except CatalogError:
        raise
    except CoatcheckError as error:
        parts[0].state, parts[0].fault = "unreadable", str(error)
        return parts
    direct = {reference.digest for reference in direct_references(innermost(envelope).payload)}
    return parts + [Part(None, digest, size) for digest, size in every.items() if digest not in direct]


def _check(service: Service, tenant: str, part: Part) -> None:
    if part.digest is None or part.fault or (part.described and part.described.kind != "ref"):
        return
    try:
        part.state, part.ends_at = "held", reading.find_held(service, tenant, part.digest, part.size).ends_at
    except GoneError:
        part.state = "gone"
    except UnknownPayloadError:
        part.state = "unknown"
    except DigestMismatchError as error:
        part.state, part.fault = "unreadable", str(error)


def _examine(service: Service, tenant: str, part: Part, previewer: Previewer) -> None:
    if part.described and part.described.kind != "ref":
        content = part.described.content()
        part.size, part.preview = len(content), previewer.preview(len(content), lambda length: content[:length])
    elif part.digest and part.state != "unknown":
        try:
            part.details = listing.details(service, tenant, part.digest)
            part.size = part.details.size
            if part.state == "held":
                found = reading.find_held(service, tenant, part.digest)
                part.preview = previewer.preview(found.size, lambda end: b"".join(reading.read(service, found, 0, end)))
        except CatalogError:
            raise
        except CoatcheckError as error:  # the holds still matter when the store is down
            part.state, part.fault = "unreadable", str(error)
