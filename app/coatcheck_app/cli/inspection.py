"""What `inspect` finds: a verdict, then what the message is, who holds its payloads, and what happened to them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coatcheck import Client, Envelope
from coatcheck.errors import UnknownPayloadError
from coatcheck.names import check_digest
from coatcheck.payloads import direct_references
from coatcheck.replies import PayloadDetails, Tombstone
from coatcheck_app import wording
from coatcheck_app.cli import phrasing
from coatcheck_app.cli.output import outline
from coatcheck_app.forwarding import innermost


@dataclass(frozen=True)
class Inspection:
    envelope: Envelope | None
    stored: dict[str, PayloadDetails | None]
    """By digest. None for one that the service does not know."""

    def verdict(self) -> tuple[str, str]:
        """A word for programs, and a sentence."""
        fates = Counter(map(_fate, self.stored.values()))
        if not fates:
            return "inline", "the payload is in the envelope itself."
        for reference in direct_references(innermost(self.envelope).payload) if self.envelope else ():
            if (details := self.stored[reference.digest]) and details.size != reference.size:
                return (
                    "unreadable",
                    f"the envelope says {reference.size} bytes, and {details.digest} has {details.size}.",
                )
        if len(self.stored) == 1:
            return next(iter(fates)), _story(*self.stored.values())
        if set(fates) == {"held"}:
            ends = [each.expires_at for each in self.stored.values() if each and each.expires_at]
            return "held", f"all {len(self.stored)} payloads are kept {phrasing.until(min(ends, default=None))}."
        counts = ", ".join(f"{count} {fate}" for fate, count in sorted(fates.items()))
        word = "incomplete" if len(fates) > 1 else next(iter(fates))
        return word, f"of its {len(self.stored)} payloads, {counts}."

    def document(self) -> dict[str, Any]:
        word, sentence = self.verdict()
        verdict = {"verdict": word, "explanation": sentence}
        if self.envelope is not None:
            return {**verdict, **self.envelope.to_dict(), "stored": self.stored}
        (details,) = self.stored.values()
        return {**verdict, **dict(details or ())}

    def lines(self) -> Iterator[str]:
        word, sentence = self.verdict()
        yield f"{word.upper()}: {sentence}"
        if self.envelope is not None:
            yield from ("", "What it is", *_description(self.envelope))
            if (forwarded := innermost(self.envelope)) is not self.envelope:
                yield from ("", "What it forwards", *_description(forwarded))
        yield from self.payload_lines()

    def payload_lines(self) -> Iterator[str]:
        for digest, details in self.stored.items():
            yield from ("", f"{digest} is {_fate(details)}")
            if details is not None:
                yield from _particulars(details)


def of_digest(client: Client, digest: str) -> Inspection:
    return Inspection(None, {check_digest(digest): _details(client, digest)})


def of_envelope(client: Client, envelope: Envelope) -> Inspection:
    references = (*direct_references(innermost(envelope).payload), *client.references(envelope))
    digests = dict.fromkeys(reference.digest for reference in references)
    return Inspection(envelope, {digest: _details(client, digest) for digest in digests})


def _description(envelope: Envelope) -> Iterator[str]:
    document = envelope.to_dict()
    del document["coatcheck"]
    for part in (document["payload"], *document["payload"].get("fields", {}).values()):
        part.pop("data", None)
    return outline(document, "  ")


def _details(client: Client, digest: str) -> PayloadDetails | None:
    with suppress(UnknownPayloadError):
        return client.details(digest)
    return None


def _fate(details: PayloadDetails | None) -> str:
    return "unknown" if details is None else "gone" if details.tombstone else "held"


def _story(details: PayloadDetails | None) -> str:
    if details is None:
        return "this tenant never checked the payload in here, or it went so long ago that its tombstone has lapsed."
    if details.tombstone is None:
        return f"the payload is kept {phrasing.until(details.expires_at)}."
    if until := details.tombstone.undelete_until:
        return f"{_ending(details.tombstone)}. `coatcheck undelete` can bring it back {phrasing.until(until)}."
    return f"{_ending(details.tombstone)}."


def _ending(tombstone: Tombstone) -> str:
    hold = f"its last hold, {tombstone.last_hold}," if tombstone.last_hold else "its TTL hold"
    what = {
        "expired": f"{hold} expired",
        "released": f"{hold} was released, and ended",
        "erased": "an admin erased it",
        "evicted": "its store evicted it, as was found",
        "deleted": "it was deleted after the backup that the catalog was restored from, as was found",
    }[tombstone.reason]
    return f"{what} at {phrasing.instant(tombstone.gone_at)}"


def _particulars(details: PayloadDetails) -> Iterator[str]:
    where = f", in the store {details.store}" if details.store and not details.tombstone else ""
    yield f"  {wording.size(details.size)} of tenant {details.tenant}{where}"
    if details.tombstone is None:
        yield "  Who holds it"
        if details.ttl_expires_at:
            yield f"    its TTL hold: {phrasing.until(details.ttl_expires_at)}"
        yield from (f"    {hold.name}: {phrasing.hold_terms(hold)}" for hold in details.holds)
        if details.more_holds:
            yield "    and more"
    yield from ("  What happened", f"    checked in at {phrasing.instant(details.created_at)}")
    if details.tombstone is not None:
        yield f"    {_ending(details.tombstone)}"
