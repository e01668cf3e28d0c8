"""A client's state: its connection, the tenant that it works for, and the ambient `context`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

from coatcheck.client.connection import Connection
from coatcheck.client.positions import unread
from coatcheck.control import Control, ControlLike
from coatcheck.envelope import Envelope, check_routing
from coatcheck.errors import TenantMismatchError, TenantRequiredError
from coatcheck.holding import Holding
from coatcheck.names import check_tenant
from coatcheck.replies import KeyInfo
from coatcheck.units import Duration
from coatcheck.values.codecs import Codecs


class MessageOptions(TypedDict, total=False):
    """What `put`, `wrap` and `context` all take."""

    control: ControlLike | None
    routing: Mapping[str, str] | None
    ttl: Duration | None
    hold: str | Iterable[str] | None
    consumers: Iterable[str] | None
    locked: bool


@dataclass(frozen=True)
class Ambient:
    tenant: str | None = None
    options: MessageOptions = field(default_factory=MessageOptions)


_NOTHING = Ambient()
_ambient: ContextVar[Mapping["Session", Ambient]] = ContextVar("coatcheck")
contexts = _ambient.get
"""Gives its argument unless some client's `context` is open."""


class Session:
    def __init__(self, connection: Connection, tenant: str | None, tenants: Collection[str], codecs: Codecs):
        self.connection = connection
        self.transport = connection.transport
        self.codecs = codecs
        self._tenant = connection.own_tenant = None if tenant is None else check_tenant(tenant)
        self._trusted = frozenset([tenants] if isinstance(tenants, str) else tenants)
        self._key_tenant: str | None = None

    @contextmanager
    def context(self, tenant: str | None, options: MessageOptions) -> Iterator[None]:
        outer = self._ambient
        inner = Ambient(outer.tenant if tenant is None else check_tenant(tenant), _over(outer.options, options))
        token = _ambient.set({**_ambient.get({}), self: inner})
        try:
            yield
        finally:
            _ambient.reset(token)

    @property
    def ambient(self) -> Ambient:
        """What the enclosing `context` blocks say."""
        return self._ambient

    @property
    def stated_tenant(self) -> str | None:
        """The tenant that is known without asking the service."""
        return self._ambient.tenant or self._tenant

    async def own_tenant(self) -> str:
        if tenant := self.stated_tenant or self._key_tenant:
            return tenant
        key = await self.connection.call(KeyInfo, "GET", "/v1/whoami", {})
        if key.default_tenant is None:
            raise TenantRequiredError("this key covers several tenants, so name one (--tenant, or tenant= in the SDK)")
        self._key_tenant = key.default_tenant
        return key.default_tenant

    def screen(self, tenant: str | None) -> None:
        """Refuse a foreign tenant, as far as can be told without I/O."""
        if tenant is not None and not self._trusts(tenant):
            _require_same(tenant, self.stated_tenant or ("" if self._trusted else None))

    async def admit(self, envelope: Envelope) -> str | None:
        """The envelope's tenant, if this client may act for it. If it names none, the client's."""
        self.screen(tenant := envelope.tenant)
        if tenant is not None and not self._trusts(tenant):
            _require_same(tenant, await self.own_tenant())
        return tenant or self.stated_tenant

    def message(
        self, options: MessageOptions, inherited: MessageOptions | None = None
    ) -> tuple[Control, dict[str, str], Holding]:
        """A call's options over the ambient ones, over those of a message that it forwards."""
        options = _over(self._ambient.options, options)
        if inherited:
            options = _over(inherited, options)
        control = Control.of(options.get("control"))
        self.screen(control.pipeline.tenant)
        if control.pipeline.tenant is None and (tenant := self.stated_tenant):
            control = control.for_tenant(tenant)
        holding = Holding.of(
            control,
            options.get("ttl"),
            options.get("hold"),
            options.get("consumers"),
            options.get("locked", False),
        )
        return control, check_routing(options.get("routing")), holding

    @property
    def _ambient(self) -> Ambient:
        sessions = _ambient.get(None)
        return _NOTHING if sessions is None else sessions.get(self, _NOTHING)

    def _trusts(self, tenant: str) -> bool:
        return tenant in self._trusted or "*" in self._trusted


def _require_same(named: str, own: str | None) -> None:
    if own is not None and named != own:
        works_for = f"works for {own!r}" if own else "was not told to trust it"
        raise TenantMismatchError(
            f"the envelope is for tenant {named!r} and this client {works_for}; "
            "if its source may name that tenant, allow it (--tenant, or tenants= in the SDK)"
        )


def _over(outer: MessageOptions, inner: MessageOptions) -> MessageOptions:
    if not inner:
        return outer
    if unknown := inner.keys() - MessageOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    merged: dict[str, Any] = {**outer, **{name: value for name, value in inner.items() if value is not None}}
    if (base := outer.get("control")) is not None and (changes := inner.get("control")) is not None:
        merged["control"] = Control.of(base).merged(changes)
    if (hints := outer.get("routing")) and (more := inner.get("routing")):
        merged["routing"] = {**hints, **more}
    for name in ("hold", "consumers"):
        if isinstance(merged.get(name), Iterator):  # it may be read for many messages
            merged[name] = tuple(unread(merged[name]))
    return cast(MessageOptions, merged)
