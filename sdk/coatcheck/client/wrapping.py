"""`wrap`, with the service as its depot."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from coatcheck import lineage
from coatcheck.client import holds
from coatcheck.client.claims import Claim
from coatcheck.client.parcels import BaseParcel
from coatcheck.client.session import MessageOptions, Session
from coatcheck.client.sources import from_memory
from coatcheck.client.uploads import check_in
from coatcheck.control import Control
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.holding import Holding
from coatcheck.values.content import Content
from coatcheck.values.wrapping import DEFAULT_BUDGET, Layout, wrap_value

_PARALLEL_UPLOADS = 8


async def wrap(
    session: Session,
    value: Any,
    *,
    budget: int = DEFAULT_BUDGET,
    keep_inline: str | Iterable[str] = (),
    offload: str | Iterable[str] = (),
    hashed: bool = False,
    schema_hint: str | None = None,
    outcomes: bool = False,
    **options: Unpack[MessageOptions],
) -> Envelope:
    """An envelope for any value, whose JSON is at most `budget` bytes.

    A value that fits stays inline and costs no call. Otherwise its fewest, largest fields are stored, or as
    a last resort all of it. `keep_inline` and `offload` name fields by JSON Pointer. Wrapping a parcel
    forwards it without moving its bytes, and wrapping an envelope nests it.

    A failed or waiting result in the value is refused. With `outcomes`, each step's result in it becomes
    `{"outcome": {"status": ...}, "value": ...}`.
    """
    inherited: MessageOptions = {}
    if isinstance(value, BaseParcel):
        # A mapping lists changes. A whole `Control` also says what is cleared.
        changes = options.get("control")
        whole = isinstance(changes, Control)
        inherited = {"control": None if whole else value.control, "routing": value.routing}
        if isinstance(changes, Mapping) and "outcome" in changes:  # the caller overrules it
            value = Claim(value.envelope.model_copy(update={"control": value.control.merged(changes)}))
    control, routing, holding = session.message(options, inherited)
    layout = Layout(budget, keep_inline, offload, hashed, schema_hint, outcomes)
    return await wrap_value(value, control, routing, holding, layout, session.codecs, ServiceDepot(session))


async def derive(
    session: Session,
    parent: EnvelopeLike | BaseParcel,
    value: Any,
    /,
    *,
    step_id: str | None = None,
    output_index: int | None = None,
    **options: Any,
) -> Envelope:
    """`wrap` a child of `parent`, with its routing, its control fields carried on, and an item id of its own."""
    envelope = parent.envelope if isinstance(parent, BaseParcel) else Envelope.parse(parent)
    control = lineage.derive(envelope.control, step_id, output_index).merged(options.pop("control", None) or {})
    routing = {**envelope.routing, **(options.pop("routing", None) or {})}
    return await wrap(session, value, control=control, routing=routing, **options)


class ServiceDepot:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def own_tenant(self) -> str:
        return await self._session.own_tenant()

    async def store(self, contents: Sequence[Content], tenant: str, holding: Holding) -> None:
        bodies = (from_memory(memoryview(content.data), content.digest) for content in contents)
        jobs = [partial(check_in, self._session, body, tenant, holding) for body in bodies]
        await self._session.transport.gather(jobs, _PARALLEL_UPLOADS)

    async def hold(self, envelope: Envelope, tenant: str, holding: Holding) -> None:
        await holds.place(self._session, envelope, tenant, holding)
