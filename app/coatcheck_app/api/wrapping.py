"""`wrap`, for languages that have no SDK."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field, StrictBool

from coatcheck import Claim, pointers
from coatcheck.control import NO_CONTROL, Control
from coatcheck.envelope import Envelope, Routing
from coatcheck.errors import InvalidRequestError
from coatcheck.payloads import JSON_TYPE, MAX_FIELDS
from coatcheck.strict import Count, Label, StrictModel, at_most, null_is_empty
from coatcheck.values.wrapping import DEFAULT_BUDGET, Layout
from coatcheck_app.api import bodies, downloads
from coatcheck_app.api.context import TheService, Writer, worker_of
from coatcheck_app.api.documenting import AN_ENVELOPE, taking
from coatcheck_app.api.parameters import Holds, holding_for
from coatcheck_app.service import envelopes

router = APIRouter()


class WrapRequest(StrictModel):
    value: Any
    control: Annotated[Control, null_is_empty(Control)] = NO_CONTROL
    routing: Routing = Field({})
    budget: Count = DEFAULT_BUDGET
    attach: Annotated[dict[str, Envelope], *at_most(MAX_FIELDS)] = Field(
        {},
        description="For each JSON Pointer to a null in the value, the envelope whose payload goes there.",
    )
    consumers: list[str] = Field([], fail_fast=True)
    keep_inline: list[str] = Field([], max_length=1000, fail_fast=True)
    offload: list[str] = Field([], max_length=1000, fail_fast=True)
    hashed: StrictBool = False
    schema_hint: Label | None = None
    outcomes: StrictBool = False


async def _body(request: Request) -> bytes:
    return await bodies.whole(request, worker_of(request).service.settings.max_value_size)


@router.post(
    "/v1/envelopes", status_code=201, response_class=Response, responses=AN_ENVELOPE, openapi_extra=taking(WrapRequest)
)
def wrap(
    caller: Writer,
    body: Annotated[bytes, Depends(_body)],
    query: Annotated[Holds, Query()],
    service: TheService,
    request: Request,
) -> Response:
    """An envelope for a value, within a budget: byte for byte the one that the SDK makes."""
    asked = bodies.parse(WrapRequest, body)
    tenant = caller.tenant(query.tenant, asked.control.pipeline.tenant)
    control = asked.control if query.tenant is None else asked.control.for_tenant(tenant)
    holding = holding_for(caller, query, query.hold, asked.consumers, control)
    layout = Layout(asked.budget, asked.keep_inline, asked.offload, asked.hashed, asked.schema_hint, asked.outcomes)
    envelope = envelopes.wrap(
        service, tenant, caller.now, _with_attachments(asked), control, asked.routing, holding, layout
    )
    return downloads.from_memory(request, envelope.to_json(), 201, {"Content-Type": JSON_TYPE})


def _with_attachments(asked: WrapRequest) -> Any:
    for pointer, envelope in asked.attach.items():
        tokens = pointers.parse(pointer)
        if not pointers.is_null(asked.value, tokens):
            raise InvalidRequestError(f"attach: {pointer!r:.200} does not point at a null in the value")
        if not tokens:
            if len(asked.attach) > 1:
                raise InvalidRequestError("attach: the empty pointer is the whole value, so it must be the only one")
            return Claim(envelope)
        pointers.place(asked.value, tokens, envelope)
    return asked.value
