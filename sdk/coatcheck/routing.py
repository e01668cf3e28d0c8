"""One engine for many tenants' handlers: wrap on the way in, and pick the handler again on each replay."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Generic, TypeVar

from coatcheck.client.claims import read_value
from coatcheck.client.clients import AsyncClient, Client
from coatcheck.client.session import Session
from coatcheck.client.transport import run_blocking
from coatcheck.client.wrapping import wrap
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.errors import InvalidRequestError, TenantMismatchError, TenantRequiredError
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """What a message says of where it goes. It is routing, and proves nothing about its sender."""

    tenant: str | None
    routing: Mapping[str, str]


class Dispatcher(Generic[T]):
    """`loader` picks the handler for a route. Only the envelope is needed, so a replay survives a restart."""

    def __init__(self, client: Client, loader: Callable[[Route], Callable[[Any], T]]) -> None:
        self._session, self._loader = client._session, loader

    def wrap(self, value: Any, *, tenant: str | None = None, **options: Any) -> dict[str, Any]:
        """JSON for the engine to store. It takes `Client.wrap`'s options: let `ttl` outlast the last replay."""
        return run_blocking(_wrap(self._session, value, tenant, options))

    def dispatch(self, stored: EnvelopeLike) -> T:
        """Take one layer off, and give the original value to the route's handler, in the route's tenant."""
        route, value = run_blocking(_unwrap(self._session, stored))
        with self._session.context(route.tenant, {}):
            result = self._loader(route)(value)
        return run_blocking(_finished(self._session, route, result))


class AsyncDispatcher(Generic[T]):
    """`Dispatcher`, for asyncio. The loader may be a coroutine function too."""

    def __init__(
        self,
        client: AsyncClient,
        loader: Callable[[Route], Callable[[Any], Awaitable[T]] | Awaitable[Callable[[Any], Awaitable[T]]]],
    ) -> None:
        self._session, self._loader = client._session, loader

    async def wrap(self, value: Any, *, tenant: str | None = None, **options: Any) -> dict[str, Any]:
        return await _wrap(self._session, value, tenant, options)

    async def dispatch(self, stored: EnvelopeLike) -> T:
        route, value = await _unwrap(self._session, stored)
        with self._session.context(route.tenant, {}):
            handler = self._loader(route)
            result = await (await handler if inspect.isawaitable(handler) else handler)(value)
        return await _finished(self._session, route, result)


async def route_of(session: Session, envelope: Envelope) -> Route:
    """An inline value may name no tenant, and must go where a stored one would: to the client's own."""
    return Route(await session.admit(envelope) or await _own_tenant(session), dict(envelope.routing))


async def _own_tenant(session: Session) -> str | None:
    with suppress(TenantRequiredError):
        return await session.own_tenant()
    return None


async def _finished(session: Session, route: Route, result: T) -> T:
    """A coroutine or a generator runs after `dispatch` has returned, and so in the client's own tenant."""
    if isinstance(result, CoroutineType | GeneratorType | AsyncGeneratorType) and route.tenant != await _own_tenant(
        session
    ):
        if isinstance(result, CoroutineType):
            result.close()
        raise TypeError(
            f"the handler returned a {type(result).__name__}, which would run outside tenant {route.tenant!r}: "
            "return a list, or for a coroutine use AsyncDispatcher"
        )
    return result


async def _wrap(session: Session, value: Any, tenant: str | None, options: dict[str, Any]) -> dict[str, Any]:
    with session.context(tenant, {}):
        envelope = await wrap(session, value, **options)
    if tenant not in (None, envelope.tenant):
        raise TenantMismatchError(f"tenant={tenant!r} was given, and the control fields name {envelope.tenant!r}")
    return envelope.to_dict()


async def _unwrap(session: Session, stored: EnvelopeLike) -> tuple[Route, Any]:
    envelope = Envelope.parse(stored)
    route = await route_of(session, envelope)
    if (outcome := envelope.control.outcome).status == "failed":  # a handler sees no control fields
        raise InvalidRequestError(
            f"the message is a failed result ({outcome.code}), not a value; to dispatch it, wrap its envelope"
        )
    return route, await read_value(session, envelope, (), Any, DEFAULT_MAX_SIZE)
