"""Which types a type expects at a path inside its value."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel


def alternatives(annotation: Any) -> Iterator[Any]:
    """The annotation without its unions, aliases and metadata."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif origin in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    elif (aliased := getattr(annotation, "__value__", None) or getattr(annotation, "__supertype__", None)) is not None:
        yield from alternatives(aliased)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation.__pydantic_root_model__:
        yield from alternatives(annotation.model_fields["root"].annotation)
    else:
        yield annotation


def expected_within(annotations: list[Any], token: str) -> list[Any]:
    """What any of the annotations expects of its member `token`. Empty where nothing is known."""
    expected: list[Any] = []
    for annotation in annotations:
        for each in alternatives(_member(annotation, token)):
            if each is not None and each not in expected:  # or a recursive union doubles at each level
                expected.append(each)
    return expected


def _member(annotation: Any, token: str) -> Any:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if not isinstance(kind, type):
        return None
    if (fields := _fields(kind)) is not None:
        member, given = fields.get(token), dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
        if isinstance(member, TypeVar):
            return given.get(member)
        if given and member is not None and get_origin(member) and (open_ones := getattr(member, "__parameters__", ())):
            return member[tuple(given.get(each, Any) for each in open_ones)]
        return member
    if kind is tuple and Ellipsis not in arguments:
        return dict(zip(map(str, range(len(arguments))), arguments, strict=True)).get(token)
    return (arguments[-1] if issubclass(kind, Mapping) else arguments[0]) if arguments else None


@lru_cache(maxsize=512)
def _fields(kind: type) -> dict[str, Any] | None:
    if issubclass(kind, BaseModel):
        fields = kind.model_fields
        return {name: field.annotation for name, field in fields.items()} | {  # an alias wins, as in validation
            key: field.annotation
            for field in fields.values()
            for key in getattr(field.validation_alias, "choices", [field.validation_alias])
            if isinstance(key, str)
        }
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if is_named_tuple or dataclasses.is_dataclass(kind) or hasattr(kind, "__total__"):  # the last is a TypedDict
        try:
            hints = get_type_hints(kind)
        except NameError:  # a local class with postponed annotations: its fields are fetched eagerly
            return {}
        return {str(index): hint for index, hint in enumerate(hints.values())} if is_named_tuple else hints
    return None
