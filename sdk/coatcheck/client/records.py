"""Keeping steps' results under keys."""

from collections.abc import Iterable, Mapping
from urllib.parse import quote

from coatcheck.client.changes import in_pages, reported
from coatcheck.client.positions import unread
from coatcheck.client.session import Session
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.errors import InvalidRequestError, NoRecordError
from coatcheck.holding import ttl_text
from coatcheck.names import check_record_key
from coatcheck.replies import Invalidated, Record, RecordKind
from coatcheck.units import Duration, parse_ttl


async def put_record(
    session: Session,
    kind: RecordKind,
    key: str,
    envelopes: EnvelopeLike | Iterable[EnvelopeLike],
    *,
    ttl: Duration | None = None,
    pipeline_version: str | None = None,
    pipeline_id: str | None = None,
) -> Record:
    """Keep envelopes, and all that they refer to, under a key. Gives the record as it now stands.

    A `cache` entry is replaced. Of an `append-only` record (one envelope) or an `output` unit (many, which
    appear together) the first write stays, and a later writer gets it back with `written` false.
    """
    single = isinstance(envelopes, Envelope | bytes | bytearray | memoryview | str | Mapping)
    parsed = [Envelope.parse(each) for each in ([envelopes] if single else unread(envelopes))]  # type: ignore[arg-type]
    named = [await session.admit(envelope) for envelope in parsed if envelope.tenant]
    query = {
        "tenant": named[0] if named else session.stated_tenant,
        "ttl": None if ttl is None else ttl_text(parse_ttl(ttl)),
        "pipeline_version": pipeline_version,
        "pipeline_id": pipeline_id,
    }
    body = b"[%b]" % b",".join(envelope.to_json() for envelope in parsed)
    return await session.connection.call(Record, "PUT", _path(kind, key), query, body)


async def get_record(
    session: Session, kind: RecordKind, key: str, *, pipeline_version: str | None = None
) -> Record | None:
    """The record, or None if there is none, or it is of another pipeline version."""
    query = {"tenant": session.stated_tenant, "pipeline_version": pipeline_version}
    try:
        return await session.connection.call(Record, "GET", _path(kind, key), query)
    except NoRecordError:
        return None


async def invalidate_cache(
    session: Session, key: str | None = None, *, pipeline_version: str | None = None, pipeline_id: str | None = None
) -> Invalidated:
    """Drop one cache entry, or those of a pipeline version."""
    if (key is None) == (pipeline_version is None):
        raise InvalidRequestError("give either a key or a pipeline_version")
    query = {"tenant": session.stated_tenant, "pipeline_version": pipeline_version, "pipeline_id": pipeline_id}
    if key is None:
        return reported(await in_pages(session, Invalidated, "DELETE", "/v1/records/cache", query))
    return await session.connection.call(Invalidated, "DELETE", _path("cache", key), query)


def _path(kind: str, key: str) -> str:
    return f"/v1/records/{quote(kind, safe='')}/{quote(check_record_key(key))}"
