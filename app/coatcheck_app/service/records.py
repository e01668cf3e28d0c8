"""Steps' results, kept under a key.

A record's envelopes are stored as a payload, so they are encrypted, counted and erased like any other.
"""

import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from coatcheck import jsontext
from coatcheck.envelope import Envelope
from coatcheck.errors import CorruptError, GoneError, InvalidRequestError, NoRecordError
from coatcheck.holding import Holding
from coatcheck.names import MAX_PATH_BYTES, digest_of
from coatcheck.replies import Record
from coatcheck_app.catalog import holds, payloads, records
from coatcheck_app.catalog.holds import HoldKey
from coatcheck_app.catalog.queries import BATCH, Session
from coatcheck_app.catalog.records import Entry, RecordKey
from coatcheck_app.service import capacity, checking_in, envelopes, holding, reading, times
from coatcheck_app.service.core import Service
from coatcheck_app.service.paging import Pager

_LONGEST_WRITE = 900


def put(
    service: Service,
    key: RecordKey,
    results: Sequence[Envelope],
    ttl: float | None,
    pipeline_id: str | None,
    pipeline_version: str | None,
    now: int,
) -> Record:
    """Replace a cache entry. Of any other kind the first write stays, and later writers are given it."""
    if key.kind == "append-only" and len(results) != 1:
        raise InvalidRequestError("an append-only record is one envelope; an output unit takes many")
    ttl = ttl or service.settings.default_ttl
    if ttl == math.inf:
        raise InvalidRequestError("a record needs a finite ttl")
    if len((pipeline_version or "").encode()) > MAX_PATH_BYTES:  # it is indexed
        raise InvalidRequestError(f"a record's pipeline_version is at most {MAX_PATH_BYTES} bytes")
    text = b"[%b]" % b",".join(result.to_json() for result in results)
    digest = digest_of(text)

    # A late writer needs no room, and nothing that its own result refers to.
    first = None if key.kind == "cache" else service.database.read(partial(records.find, key=key))
    if first and first.digest != digest:
        return _loaded(service, key, first)
    references = envelopes.references(service, key.tenant, results) | {digest: len(text)}
    for each in references.keys() - {digest}:  # before anything is stored
        kept = reading.find_kept(service, key.tenant, each, references[each])
        service.database.read(partial(holding.require_holdable, service, kept=kept))
    # No caller's hold name starts with a slash, so no release by name or prefix reaches this one.
    name = f"/records/{key.kind}/{secrets.token_hex(8)}"
    checking_in.check_in(service, key.tenant, text, Holding(_LONGEST_WRITE, (name,)), now)

    def commit(session: Session) -> Entry:
        expires_at = times.after(session.now, ttl)
        entry = Entry(digest, name, len(references), pipeline_id, pipeline_version, session.now, expires_at)
        earlier, dropped = records.insert_or_lock(session, key, entry), []
        if earlier and key.kind != "cache" and earlier.expires_at > session.now:
            entry, dropped = earlier, [HoldKey(name, digest)]
        elif earlier:
            records.replace(session, key, entry)
            dropped = holds.named(session, key.tenant, earlier.hold_name)
        if entry.digest == digest:  # on a repeat too, which restores the hold on whatever was erased and sent again
            # In one order, or two writers that trade payloads would deadlock.
            for each in sorted({*references, *(hold.digest for hold in dropped)}):
                payloads.lock(session, key.tenant, each)
            # Whoever reads the record in its last moment has the grace period to fetch or hold what it names.
            lifetime = (entry.expires_at - session.now) / 1000 + service.settings.release_grace
            locked = holding.lock_holdable(service, session, key.tenant, references)
            holding.place(service, session, locked, Holding(lifetime, (entry.hold_name,)))
        holding.release_keys(service, session, key.tenant, dropped)
        return entry

    entry = holding.write_moving_outgrown(service, commit)
    # Equal bytes count as written, so that a retry after a lost reply does not seem to have lost a race.
    return _record(key, entry, results, True) if entry.digest == digest else _loaded(service, key, entry)


def get(service: Service, key: RecordKey, pipeline_version: str | None) -> Record:
    """A cache entry that has lost a payload is a miss. Other kinds never are, as their step would run again."""
    entry = service.database.read(partial(records.find, key=key))
    if entry is not None and pipeline_version in (None, entry.pipeline_version):
        if key.kind != "cache":
            return _loaded(service, key, entry)
        held = service.database.read(partial(holds.count_named, tenant=key.tenant, name=entry.hold_name))
        if held == entry.hold_count:
            with suppress(GoneError, CorruptError):
                return _loaded(service, key, entry)
    raise NoRecordError(f"there is no {key.kind} record {key.key!r:.140}")


def invalidate(service: Service, tenant: str, keys: Sequence[str], pipeline_version: str | None = None) -> int:
    """Drop cache entries."""

    def delete_all(session: Session) -> int:
        deleted, dropped = 0, []
        for key in (RecordKey(tenant, "cache", each) for each in sorted(keys)):
            entry = records.lock(session, key)
            if entry is not None and pipeline_version in (None, entry.pipeline_version):
                records.delete(session, key)
                dropped += holds.named(session, tenant, entry.hold_name)
                deleted += entry.expires_at > session.now
        holding.release_keys(service, session, tenant, dropped)  # last, as writers lock a record before its payloads
        return deleted

    return service.database.write(delete_all)


def invalidate_version(
    service: Service, tenant: str, version: str, pipeline_id: str | None, pager: Pager | None = None
) -> int:
    def invalidate_batch(limit: int) -> int:
        if keys := service.database.read(partial(cached, limit=min(limit, BATCH // 4))):
            counts.append(invalidate(service, tenant, keys, version))
        return len(keys)

    cached, counts = partial(records.cached_for, tenant=tenant, version=version, pipeline_id=pipeline_id), list[int]()
    (pager or Pager()).repeat(invalidate_batch)
    return sum(counts)


def _loaded(service: Service, key: RecordKey, entry: Entry) -> Record:
    body = reading.find_held(service, key.tenant, entry.digest)
    capacity.will_buffer(body.size)
    documents = jsontext.load(b"".join(reading.read(service, body, 0, body.size)))
    return _record(key, entry, list(map(Envelope.parse, documents)), False)


def _record(key: RecordKey, entry: Entry, results: Sequence[Envelope], written: bool) -> Record:
    return Record(
        kind=key.kind,
        key=key.key,
        pipeline_id=entry.pipeline_id,
        pipeline_version=entry.pipeline_version,
        created_at=times.instant(entry.created_at),
        expires_at=times.instant(entry.expires_at),
        written=written,
        envelopes=list(results),
    )
