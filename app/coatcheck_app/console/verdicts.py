"""What became of a message, in one line."""

import math
from datetime import datetime
from typing import Literal, NamedTuple

from coatcheck.replies import PayloadDetails
from coatcheck_app import wording
from coatcheck_app.console.inspecting import Inspection, Part

_SOON = 86_400
_ENDINGS = {
    "expired": "Its last hold expired",
    "released": "It was released, and went",
    "erased": "An admin erased it",
    "evicted": "Its store, a cache, lost it",
    "deleted": "A restore found it deleted",
}


class Verdict(NamedTuple):
    tone: Literal["good", "warning", "bad"]
    word: str
    sentence: str


def verdict_on(found: Inspection, now: datetime) -> Verdict:
    stored = [part for part in found.parts if part.state != "inline"]
    if (weakest := found.weakest) is None:
        verdict = Verdict("good", "Inline", "The data is in the message itself, so nothing can expire.")
    elif weakest.is_lost or weakest.details is None:
        verdict = _lost(weakest, found.tenant, now)
        if len(stored) > 1:
            lost = f"{sum(part.is_lost for part in stored):,} of {len(stored):,} stored payloads cannot be read"
            verdict = verdict._replace(sentence=f"{lost}. {_name(weakest)}: {verdict.sentence}")
    else:
        size = wording.size(sum(part.size or 0 for part in stored))
        subject = f"{size}," if len(stored) == 1 else f"{len(stored):,} payloads, {size}. The first to go is"
        verdict = _held(weakest.details, subject, now)
    if found.unchecked:
        rest = f"{verdict.sentence} Not checked: {wording.count(found.unchecked, 'more part')}."
        return Verdict("bad" if verdict.tone == "bad" else "warning", verdict.word, rest)
    return verdict


def _name(part: Part) -> str:
    return part.pointer or ("The payload" if part.pointer == "" else "A nested one")


def _lost(part: Part, tenant: str, now: datetime) -> Verdict:
    if part.details and (tombstone := part.details.tombstone):
        last = f" The last hold was {tombstone.last_hold}." if tombstone.last_hold else ""
        return Verdict("bad", "Gone", f"{_ENDINGS[tombstone.reason]} {wording.relative(tombstone.gone_at, now)}.{last}")
    if part.fault:
        return Verdict("bad", "Unreadable", f"{part.fault[0].upper()}{part.fault[1:]}.")
    return Verdict("bad", "Unknown", f"Tenant {tenant} never had it here, or its tombstone has lapsed.")


def _held(details: PayloadDetails, subject: str, now: datetime) -> Verdict:
    ends = details.expires_at
    longest = [hold for hold in details.holds if hold.expires_at == ends]
    by_ttl = not longest or (ends is not None and details.ttl_expires_at == ends)
    holder = "its TTL hold" if by_ttl else min(longest, key=lambda hold: hold.released_at is not None).name
    if ends and not by_ttl and all(hold.released_at for hold in longest):
        return Verdict("warning", "Released", f"{subject} let go by {holder}. It goes {wording.relative(ends, now)}.")
    left = (ends - now).total_seconds() if ends else math.inf
    sentence = f"{subject} kept {f'for {wording.span(left)}' if ends else 'with no expiry'} by {holder}."
    if others := len(details.holds) + (details.ttl_expires_at is not None) - 1:
        sentence += f" It has {'over ' if details.more_holds else ''}{wording.count(others, 'other hold')}."
    return Verdict("warning" if left < _SOON else "good", "Held", sentence)
