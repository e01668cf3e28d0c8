"""The calls that move bytes, which skip FastAPI: its middleware and parsing would double a small call's time."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from coatcheck.errors import CoatcheckError
from coatcheck_app.api import problems


class DirectRoute(APIRoute):
    """Its endpoint takes only the request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


class DirectCalls:
    """Answers these routers' `DirectRoute`s, and leaves all else to `app`."""

    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter], root_path: str) -> None:
        self._app, self._root = app, root_path
        self._routes: dict[str, list[DirectRoute]] = {}
        for route in (route for router in routers for route in router.routes if isinstance(route, DirectRoute)):
            for method in route.methods or ():
                self._routes.setdefault(method, []).append(route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in self._routes.get(scope.get("method", ""), ()):
            if match := route.path_regex.match(scope["path"].removeprefix(self._root)):
                break
        else:
            return await self._app(scope, receive, send)
        scope["endpoint"], scope["path_params"] = route.endpoint, match.groupdict()
        request = _Request(scope, receive)
        try:
            response = await route.endpoint(request)
        except Exception as error:
            await (await problems.answer(request, error))(scope, receive, send)
            if not isinstance(error, CoatcheckError):
                raise  # for the server's log
        else:
            await response(scope, receive, send)
        return None


class _Headers(Headers):
    """Starlette's own searches the list, and raises and catches an error for each name that is absent."""

    def __init__(self, scope: Scope) -> None:
        self._list = scope["headers"]
        self._first = dict(reversed(self._list))

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self._first.get(key.lower().encode())) is None else value.decode("latin-1")

    def __contains__(self, key: Any) -> bool:
        return key.lower().encode() in self._first


class _Request(Request):
    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self._headers = _Headers(scope)
