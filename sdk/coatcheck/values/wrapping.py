"""A value into an envelope within a budget. The SDK and the service differ only in their `Depot`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from coatcheck import pointers
from coatcheck.control import Control
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import InvalidRequestError, TenantMismatchError, TooLargeError
from coatcheck.holding import Holding
from coatcheck.payloads import OCTET_STREAM, describe
from coatcheck.pointers import Tokens
from coatcheck.values.codecs import Codecs
from coatcheck.values.content import Content
from coatcheck.values.fitting import Fitter
from coatcheck.values.flattening import NOT_COMPLETED, Flat, flatten

DEFAULT_BUDGET = 262_144


class Depot(Protocol):
    async def own_tenant(self) -> str: ...

    async def store(self, contents: Sequence[Content], tenant: str, holding: Holding) -> None: ...

    async def hold(self, envelope: Envelope, tenant: str, holding: Holding) -> None:
        """Hold every reference in the envelope, or fail."""


@dataclass(slots=True)
class Layout:
    budget: int = DEFAULT_BUDGET
    keep_inline: str | Iterable[str] = ()
    offload: str | Iterable[str] = ()
    hashed: bool = False
    schema_hint: str | None = None
    outcomes: bool = False


async def wrap_value(
    value: Any,
    control: Control,
    routing: dict[str, str],
    holding: Holding,
    layout: Layout,
    codecs: Codecs,
    depot: Depot,
) -> Envelope:
    budget = layout.budget
    if not isinstance(budget, int) or not 0 < budget <= MAX_ENVELOPE_SIZE:
        raise InvalidRequestError(f"a budget is 1 to {MAX_ENVELOPE_SIZE} bytes, not {budget!r}")
    keep_inline, offload = _paths(layout.keep_inline), _paths(layout.offload)
    flat = flatten(value, codecs, layout.outcomes, control.outcome.status in NOT_COMPLETED)
    if layout.schema_hint is not None:
        _hint(flat, layout.schema_hint)
    fitter = Fitter(flat, layout.hashed, keep_inline, offload)
    if not (flat.carried or offload) and (payload := fitter.inline(budget)):
        envelope = Envelope.assemble(control, routing, payload)
        if len(envelope.to_json()) <= budget:
            return envelope

    tenant = control.pipeline.tenant or await depot.own_tenant()
    control = control.for_tenant(tenant)
    _check_carried(flat.carried, tenant, holding)
    payload = fitter.fit(budget - _header_size(control, routing, holding))
    envelope = Envelope.assemble(control, routing, payload.model_copy(update={"hold": holding.message_hold}))
    if (size := len(envelope.to_json())) > budget:
        kept = (
            f"the fields kept inline ({', '.join(map(pointers.join, keep_inline))})" if keep_inline else "one reference"
        )
        header = _header_size(control, routing, holding)
        raise TooLargeError(
            f"the envelope needs {size} bytes and the budget is {budget}: "
            f"{header} for control and routing, and {size - header} for {kept}"
        )
    await depot.store(list({content.digest: content for content in fitter.uploads}.values()), tenant, holding)
    if flat.carried:
        await depot.hold(envelope, tenant, holding)
    return envelope


def _paths(fields: str | Iterable[str]) -> list[Tokens]:
    return [pointers.parse(field) for field in ([fields] if isinstance(fields, str) else fields)]


def _hint(flat: Flat, schema_hint: str) -> None:
    describe(OCTET_STREAM, None, schema_hint)
    flat.schema_hint = schema_hint
    if isinstance(whole := flat.attachments.get(()), Content):
        flat.attachments[()] = replace(whole, schema_hint=schema_hint)
    elif whole is not None:
        flat.attachments[()] = whole.model_copy(update={"schema_hint": schema_hint})


def _header_size(control: Control, routing: dict[str, str], holding: Holding) -> int:
    bare = describe(OCTET_STREAM, None, None)
    held = bare.model_copy(update={"hold": holding.message_hold})
    return len(Envelope.assemble(control, routing, held).to_json()) - len(bare.to_json())


def _check_carried(carried: list[Envelope], tenant: str, holding: Holding) -> None:
    for envelope in carried:
        if envelope.tenant not in (None, tenant):
            raise TenantMismatchError(
                f"the value refers to tenant {envelope.tenant!r}, and the message is for {tenant!r}"
            )
        if holding.message_hold is not None and envelope.payload.hold == holding.message_hold:
            raise InvalidRequestError(
                f"the forwarded message already has the hold {holding.message_hold!r}, so a release of one would "
                "end both: give this one its own step or item id, as coatcheck.derive does"
            )
