"""Calls that take or make a whole envelope, by the SDK's own logic."""

from collections.abc import Callable, Sequence
from typing import Any

from coatcheck.client.transport import run_blocking
from coatcheck.control import Control
from coatcheck.envelope import Envelope
from coatcheck.errors import DigestMismatchError
from coatcheck.holding import Holding
from coatcheck.payloads import RefPayload
from coatcheck.pointers import Tokens
from coatcheck.values.codecs import Codecs
from coatcheck.values.content import Content, refusing_bad_json
from coatcheck.values.resolving import Resolver
from coatcheck.values.wrapping import Layout, wrap_value
from coatcheck_app.catalog.payloads import Payload
from coatcheck_app.service import capacity, checking_in, reading
from coatcheck_app.service import holding as holdings
from coatcheck_app.service.core import Service


def content(service: Service, tenant: str, envelope: Envelope, field: Tokens) -> RefPayload | Content:
    return run_blocking(_resolver(service, tenant, reading.find_held).content(envelope.payload, field))


def references(
    service: Service, tenant: str, envelopes: Sequence[Envelope], missing_ok: bool = False
) -> dict[str, int]:
    """Each digest with its size. Stored envelopes are followed in the undelete window too."""
    sizes: dict[str, int] = {}
    for envelope in envelopes:
        resolver = _resolver(service, tenant, reading.find_kept)
        for reference in run_blocking(resolver.references(envelope.payload, missing_ok)):
            if sizes.setdefault(reference.digest, reference.size) != reference.size:
                raise DigestMismatchError(f"{reference.digest} is given two different sizes")
    return sizes


def wrap(
    service: Service,
    tenant: str,
    now: int,
    value: Any,
    control: Control,
    routing: dict[str, str],
    holding: Holding,
    layout: Layout,
) -> Envelope:
    depot = _Depot(service, tenant, now)
    with refusing_bad_json():
        return run_blocking(wrap_value(value, control, routing, holding, layout, Codecs(), depot))


def _resolver(service: Service, tenant: str, find: Callable[[Service, str, str, int], Payload]) -> Resolver:
    async def fetch(wanted: Sequence[RefPayload]) -> list[bytes]:
        found = [find(service, tenant, each.digest, each.size) for each in wanted]
        capacity.will_buffer(sum(payload.size for payload in found))
        return [b"".join(reading.read(service, payload, 0, payload.size)) for payload in found]

    return Resolver(fetch, service.settings.max_value_size)


class _Depot:
    def __init__(self, service: Service, tenant: str, now: int) -> None:
        self._service, self._tenant, self._now = service, tenant, now

    async def own_tenant(self) -> str:
        return self._tenant

    async def store(self, contents: Sequence[Content], tenant: str, holding: Holding) -> None:
        for each in contents:
            checking_in.check_in(self._service, tenant, each.data, holding, self._now)

    async def hold(self, envelope: Envelope, tenant: str, holding: Holding) -> None:
        holdings.hold(self._service, tenant, references(self._service, tenant, [envelope]), holding)
