"""A user's function as a step: what it takes, and how its results come."""

import asyncio
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, MappingView, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType, SimpleNamespace
from typing import Any, TypedDict, TypeGuard, get_type_hints

from pydantic import PydanticUserError

from coatcheck.client.parcels import AsyncParcel, Parcel
from coatcheck.control import Control
from coatcheck.errors import UnsupportedValueError
from coatcheck.routing import Route
from coatcheck.units import Duration
from coatcheck.values.annotations import alternatives
from coatcheck.values.models import adapter_for

MAX_RESULTS = 100_000
_END = object()


class ResultOptions(TypedDict, total=False):
    """`wrap`'s options, for each result of a step."""

    budget: int
    keep_inline: str | list[str]
    offload: str | list[str]
    hashed: bool
    schema_hint: str
    outcomes: bool
    ttl: Duration
    hold: str | list[str]
    consumers: list[str]


class Step:
    def __init__(
        self, function: Callable[..., Any], name: str, many: bool, any_outcome: bool, options: ResultOptions
    ) -> None:
        if unknown := options.keys() - ResultOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        Control.of({"execution": {"step_id": name}})
        self.name, self.options, self._function = name, options, function
        forms = (function, inspect.unwrap(function), type(function).__call__)  # a decorator may hide its kind
        self.is_async = any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in forms)
        self.many = many or any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in forms)
        self.input_type, self._extras = _parameters(function, name)
        self.sees_route = Route in self._extras.values()
        self.sees_control = self.input_type is Parcel or Control in self._extras.values()
        self.any_outcome = any_outcome
        if any_outcome and not self.sees_control:
            raise TypeError(f"the step {name!r} could not tell a failure from a value: take a Control or a Parcel")

    async def results(self, value: Any, route: Route, control: Control) -> AsyncIterator[Any]:
        """It suspends only if the function does."""
        extras = {name: route if kind is Route else control for name, kind in self._extras.items()}
        returned = self._function(value, **extras)
        if not self.is_async and (inspect.isawaitable(returned) or isinstance(returned, AsyncIterable)):
            with asyncio.Runner() as runner:  # a lambda around an async function is given no loop
                results = self._each_in(returned)
                while (result := runner.run(_next(results))) is not _END:
                    yield result
        else:
            async for result in self._each_in(returned):
                yield result

    async def _each_in(self, returned: Any) -> AsyncIterator[Any]:
        if inspect.isawaitable(returned):
            returned = await returned
        if not self.many:
            yield returned
        elif isinstance(returned, AsyncIterable):
            async for result in returned:
                yield result
        elif _is_list_of_results(returned):
            for result in returned:
                yield result
        else:
            raise UnsupportedValueError(f"a step with many results gives a list, not a {type(returned).__name__}")


def _is_list_of_results(value: Any) -> TypeGuard[Iterable[Any]]:
    """Not any iterable: a model or a data frame would give its names, and a set another order on a retry."""
    is_ordered = isinstance(value, Sequence | Iterator | MappingView)
    return is_ordered and not isinstance(value, str | bytes | bytearray | memoryview)


async def _next(results: AsyncIterator[Any]) -> Any:
    return await anext(results, _END)


def _parameters(function: Callable[..., Any], name: str) -> tuple[Any, dict[str, type]]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
        raise TypeError(f"the step {name!r} needs a first parameter, for its input")
    first, *others = parameters
    try:
        adapter_for(kind := _annotation(function, first))
    except (NameError, TypeError, PydanticUserError) as error:
        raise TypeError(f"the step {name!r} cannot read its input type: {error}") from None
    if kind is AsyncParcel:
        raise TypeError(f"the step {name!r} cannot take an AsyncParcel: take a Claim, and await its aget()")
    extras = {}
    for each in others:
        wanted = None
        with suppress(NameError):  # a name that only type checkers import
            wanted = _annotation(function, each)
        if wanted in (Route, Control) and each.kind is not each.POSITIONAL_ONLY:
            extras[each.name] = wanted
        elif each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise TypeError(f"the step {name!r} has a parameter {each.name!r} that is neither a Route nor a Control")
    return kind, extras


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """One at a time, as the others may be for type checkers only. What the host supplies comes bare."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    kind = get_type_hints(holder, _namespace(function), include_extras=True)["it"]
    members = [each for each in alternatives(kind) if each is not NoneType]
    return members[0] if members in ([Parcel], [AsyncParcel], [Route], [Control]) else kind


def _namespace(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _namespace(function.func)
    owner = function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__
    owner = inspect.unwrap(owner)
    return getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
