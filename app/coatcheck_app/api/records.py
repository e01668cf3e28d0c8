"""Records: cache entries, append-only records and output units."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import AfterValidator, Field, RootModel

from coatcheck import jsontext
from coatcheck.control import NO_CONTROL
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.names import check_record_key
from coatcheck.payloads import JSON_TYPE
from coatcheck.replies import Invalidated, Record, RecordKind
from coatcheck.strict import Label
from coatcheck.units import parse_ttl
from coatcheck_app.api import admission, bodies, downloads
from coatcheck_app.api.context import Reader, TheService, Writer
from coatcheck_app.api.documenting import taking
from coatcheck_app.api.parameters import InPages, InTenant
from coatcheck_app.catalog.records import RecordKey
from coatcheck_app.service import records

router = APIRouter(prefix="/v1/records")

_Key = Annotated[str, Path(description="A path, like a hold's name."), AfterValidator(check_record_key)]


async def _body(request: Request) -> bytes:
    return await bodies.whole(request, MAX_ENVELOPE_SIZE)


_Body = Annotated[bytes, Depends(_body)]


class Envelopes(RootModel[Envelope | list[Envelope]]):
    """One envelope, or a list."""


class OfVersion(InTenant):
    pipeline_version: Label | None = Field(None, description="An entry of another version is a miss.")


class Recording(InTenant):
    ttl: str | None = Field(None, description="A finite duration.")
    pipeline_version: Label | None = Field(None, description="By default, the first envelope's.")
    pipeline_id: Label | None = Field(None, description="By default, the first envelope's.")


class Invalidating(InTenant, InPages):
    pipeline_version: Label
    pipeline_id: Label | None = Field(None, description="By default, every pipeline's.")


@router.put(
    "/{kind}/{key:path}",
    status_code=201,
    response_model=Record,
    openapi_extra=taking(Envelopes),
    responses={200: {"model": Record, "description": "The earlier record, which stays."}},
)
def put_record(
    caller: Writer,
    kind: RecordKind,
    key: _Key,
    body: _Body,
    query: Annotated[Recording, Query()],
    service: TheService,
    request: Request,
) -> Response:
    """Keep envelopes under a key, holding all that they refer to. Only a cache entry can be replaced."""
    if kind != "cache":
        caller.require("read")  # the reply may be another writer's record
    results = _envelopes_in(body)
    tenant = query.tenant
    for result in results:
        tenant = caller.tenant(tenant, result.tenant) if result.tenant else tenant
    control = results[0].control if results else NO_CONTROL
    record = records.put(
        service,
        RecordKey(caller.tenant(tenant), kind, key),
        results,
        None if query.ttl is None else parse_ttl(query.ttl),
        query.pipeline_id or control.pipeline.id,
        query.pipeline_version or control.replay.pipeline_version,
        caller.now,
    )
    return _reply(request, record, 201 if record.written else 200)


@router.get("/{kind}/{key:path}", response_model=Record, dependencies=[Depends(admission.counted)])
def get_record(
    caller: Reader,
    kind: RecordKind,
    key: _Key,
    query: Annotated[OfVersion, Query()],
    service: TheService,
    request: Request,
) -> Response:
    """A record: 404 `no-record` on a miss."""
    record = records.get(service, RecordKey(caller.tenant(query.tenant), kind, key), query.pipeline_version)
    return _reply(request, record, 200)


@router.delete("/cache")
def invalidate_version(caller: Writer, query: Annotated[Invalidating, Query()], service: TheService) -> Invalidated:
    """Drop the cache entries of one pipeline version."""
    tenant, pager = caller.tenant(query.tenant), query.pager(caller)
    count = records.invalidate_version(service, tenant, query.pipeline_version, query.pipeline_id, pager)
    missed = not (count or query.cursor or pager.cursor)
    warning = f"no cache entry matches the pipeline version {query.pipeline_version!r}" if missed else None
    return Invalidated(invalidated=count, cursor=pager.cursor, warning=warning)


@router.delete("/cache/{key:path}")
def invalidate_entry(
    caller: Writer, key: _Key, query: Annotated[InTenant, Query()], service: TheService
) -> Invalidated:
    """Drop one cache entry."""
    return Invalidated(invalidated=records.invalidate(service, caller.tenant(query.tenant), [key]))


def _reply(request: Request, record: Record, status: int) -> Response:
    # Pydantic cannot write a value as deep as an envelope may carry.
    facts = record.model_dump_json(exclude={"envelopes"}).encode().removesuffix(b"}")
    envelopes = b",".join(envelope.to_json() for envelope in record.envelopes)
    reply = b'%b,"envelopes":[%b]}' % (facts, envelopes)
    return downloads.from_memory(request, reply, status, {"Content-Type": JSON_TYPE})


def _envelopes_in(body: bytes) -> list[Envelope]:
    try:
        document = jsontext.load(body)
    except ValueError as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None
    return list(map(Envelope.parse, document if isinstance(document, list) else [document]))
