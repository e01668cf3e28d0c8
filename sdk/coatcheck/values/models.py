"""Pydantic models and dataclasses as plain values, with proof that they can be rebuilt."""

import dataclasses
import json
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import lru_cache
from typing import Any, NewType, TypeVar

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from coatcheck import pointers
from coatcheck.envelope import Intact
from coatcheck.errors import UnsupportedValueError
from coatcheck.pointers import Tokens
from coatcheck.strict import explain
from coatcheck.values.codecs import Codecs, advice_for, is_protobuf
from coatcheck.values.comparing import same
from coatcheck.values.content_types import PANDAS_TAGGED

T = TypeVar("T")
LOST_ORDER = "an OrderedDict would read back with its keys sorted; make it a dict, or a list of pairs"
_KEPT = frozenset((str, int, float, bool, type(None), bytes, bytearray))
# Not strict, as a time or a UUID arrives as a string.
_LENIENT: dict[str, Any] = {"strict": False, "by_alias": True, "by_name": True}
# Tried in order, which decides envelopes: add only at the end.
_DUMP_OPTIONS: list[dict[str, Any]] = [
    {},
    {"by_alias": False},  # for an alias that is written but not read
    {"by_alias": True},  # for an alias that is another field's name
    {"by_alias": False, "exclude": True},  # for a default that is not valid, as in `n: int = None`
    {"by_alias": True, "exclude": True},
    {"by_alias": False, "mode": "json"},  # for serialisers that apply only to JSON, and sets of models
]


def is_model(value: object) -> bool:
    return isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def validate(kind: Any, plain: Any) -> Any:
    return adapter_for(kind).validate_python(plain, **_LENIENT)


class Dumper:
    """Makes JSON values of one model, in which bytes, references and codecs' objects stay as they are."""

    def __init__(self, model: Any, codecs: Codecs, path: Tokens) -> None:
        self._model = model
        self._kind: Any = getattr(model, "__orig_class__", type(model))  # `Box[date](...)` keeps its argument there
        self._codecs, self._path = codecs, path
        self._has_iterator = False
        try:
            self._adapter = adapter_for(self._kind)
        except PydanticUserError as error:
            raise self._refusal((), str(error).partition("\n")[0]) from None

    def dump(self, copy: Callable[[Any], T]) -> T:
        """A `copy` of the first dump that rebuilds the model. It is made first, as validators may alter their input."""
        refusals = []
        for options in _DUMP_OPTIONS:
            if self._has_iterator:  # which a JSON dump would use up
                break
            try:
                defaults = {"exclude": _defaults(self._model)} if "exclude" in options else {}
                dumped = self._dump(self._model, options | defaults)
                plain = self._simplify(dumped, ())
                if "mode" in options:
                    _sort_sets(self._model, plain)
                copied = copy(plain)
                self._prove(plain, None if options else dumped)
                return copied
            except UnsupportedValueError as refusal:
                refusals.append(refusal)
            except (PydanticUserError, RecursionError, TypeError, ValueError) as error:
                refusals.append(self._refusal((), str(error).partition("\n")[0]))
        raise refusals[0] from None

    def _prove(self, plain: Any, dumped: Any) -> None:
        """Refuse what would come back changed: a secret, a subclass's fields, a date under `Any`."""
        try:
            rebuilt = self._adapter.validate_python(plain, **_LENIENT)
        except ValidationError as error:
            raise self._refusal(_place_in(plain, error.errors()[0]["loc"]), explain(error)) from None
        try:
            before, after = dumped or self._dump(self._model, {}), self._dump(rebuilt, {})
        except (TypeError, PydanticSerializationError):  # only another of the options can dump it
            before, after = self._model, rebuilt
        if (changed := self._difference(before, after)) is not None:
            raise self._refusal(changed, "it would read back changed")
        self._check_classes(self._model, rebuilt, ())

    def _difference(self, before: Any, after: Any) -> Tokens | None:
        with suppress(ValueError, TypeError, ArithmeticError):  # an array will not say whether it is equal
            if [before] == [after]:  # lists compare by identity first
                return None
        if isinstance(before, datetime) and isinstance(after, datetime):
            return None if _same_instant(before, after) else ()
        if type(before) is not type(after):
            return ()
        if encoded := self._codecs.encode(before):
            return None if encoded == self._codecs.encode(after) else ()
        if isinstance(before, set | frozenset):
            before, after = (sorted(each, key=lambda one: repr(self._simplify(one, ()))) for each in (before, after))
        if not isinstance(before, dict | list | tuple | deque) and not is_model(before):
            return None if same(before, after) else ()  # NaN
        first, second = _members(before), _members(after)
        keys = {_key(key): key for key in second}  # by spelling, as a time in a repeated hour finds no equal
        for key, member in first.items():
            if (name := _key(key)) not in keys or self._difference(key, keys[name]) is not None:
                return (name,)
            if (within := self._difference(member, second[keys[name]])) is not None:
                return (name, *within)
        return None if len(first) == len(second) else ()

    def _check_classes(self, before: Any, after: Any, path: tuple[Any, ...]) -> None:
        """What no dump shows: a model that is rebuilt as another class or with other extras, and a lost order."""
        if before is after or after is None:
            return
        if type(before) is not type(after) and is_model(before) and _is_other_class(before, after):
            raise self._refusal(
                path, "it would read back as another class; declare it, or give a union a discriminator"
            )
        first, second = _members(before), _members(after)
        if len(second) > len(first) and getattr(after, "model_extra", None):  # under its serialisation alias
            raise self._refusal((*path, min(second.keys() - first.keys())), "it would read back as an extra field")
        if isinstance(before, OrderedDict) and first.keys() == second.keys() and list(first) != list(second):
            raise self._refusal(path, LOST_ORDER)
        for key, member in first.items():
            if type(member) not in _KEPT:
                self._check_classes(member, second.get(key), (*path, key))

    def _dump(self, model: Any, options: Mapping[str, Any]) -> Any:
        return self._adapter.dump_python(
            model, round_trip=True, polymorphic_serialization=True, warnings=False, context=Intact, **options
        )

    def _simplify(self, node: Any, path: tuple[Any, ...]) -> Any:
        kind = type(node)
        if kind is dict:
            plain = {}
            for key, member in node.items():
                if type(member) not in _KEPT or (type(member) is float and not math.isfinite(member)):
                    member = self._simplify(member, (*path, key))
                plain[key if type(key) is str else _key(key)] = member
            return dict(sorted(plain.items()))  # as a reader will get them
        if kind is list or isinstance(node, tuple | deque):
            return [
                member
                if type(member) in _KEPT and (type(member) is not float or math.isfinite(member))
                else self._simplify(member, (*path, index))
                for index, member in enumerate(node)
            ]
        if kind is Intact:
            return node.value
        if kind is float and not math.isfinite(node):
            return json.dumps(node)  # "NaN" or "Infinity", which a `float` field reads
        if kind in _KEPT or is_protobuf(kind) or hasattr(node, "_carried"):
            return node
        codec = self._codecs.for_value(node)
        # Pydantic writes pandas' times as it does Python's.
        if codec and not (codec.content_type == PANDAS_TAGGED and isinstance(node, datetime | timedelta)):
            return node
        if isinstance(node, set | frozenset):
            # A set's order differs between processes.
            return sorted((self._simplify(member, path) for member in node), key=repr)
        if isinstance(node, Mapping):
            return self._simplify(dict(node), path)
        if isinstance(node, Enum):
            return self._simplify(node.value, path)
        if isinstance(node, Iterator):
            self._has_iterator = True
            raise self._refusal(path, "reading an iterator would use it up")
        try:
            return to_jsonable_python(_whole_minutes(node))
        except PydanticSerializationError:
            advice = advice_for(node).removeprefix("put it in a model or ")
            raise self._refusal(path, f"a {kind.__name__} would not read back as one; {advice}") from None

    def _refusal(self, within: tuple[Any, ...], reason: str) -> UnsupportedValueError:
        pointer = pointers.join((*self._path, *map(str, within)))
        return UnsupportedValueError(f"cannot wrap {pointer!r:.200} of {self._kind.__name__}: {reason}", path=pointer)


def adapter_for(kind: Any) -> TypeAdapter[Any]:
    return _adapter(_Annotation("" if isinstance(kind, type) else repr(kind), kind))


@dataclasses.dataclass(frozen=True)
class _Annotation:
    """A cache key. `A | B` equals `B | A` and reads differently, and metadata need not be hashable."""

    spelling: str
    kind: Any

    def __hash__(self) -> int:
        return hash(self.spelling or self.kind)


@lru_cache(maxsize=512)
def _adapter(annotation: _Annotation) -> TypeAdapter[Any]:
    kind = annotation.kind
    # Pydantic takes no config for a dataclass itself, but passes one down to it.
    wrapped: Any = NewType("Value", kind)  # type: ignore[misc, valid-type]
    return TypeAdapter(wrapped, config={"arbitrary_types_allowed": True})


def _key(key: Any) -> str:
    return key if type(key) is str else next(iter(to_jsonable_python({_whole_minutes(key): 0})))


def _whole_minutes(node: Any) -> Any:
    """RFC 3339 has no seconds in a time's offset, so such a time goes as UTC."""
    if isinstance(node, datetime) and (offset := node.utcoffset()) and offset % timedelta(minutes=1):
        with suppress(OverflowError):  # the proof refuses it
            return node.astimezone(UTC)
    return node


def _same_instant(before: datetime, after: datetime) -> bool:
    """In an hour that a zone repeats or skips, `==` is False for every time in another zone."""
    first, second = before.utcoffset(), after.utcoffset()
    if first is None or second is None:
        return False
    return before.replace(tzinfo=None) - after.replace(tzinfo=None) == first - second


def _place_in(plain: Any, location: tuple[int | str, ...]) -> Tokens:
    """Pydantic's location of an error, without the steps that name a union's member."""
    path: Tokens = ()
    for step in map(str, location):
        if step in (members := dict(pointers.members(plain))):
            plain, path = members[step], (*path, step)
    return path


def _defaults(node: Any) -> dict[Any, Any]:
    """The fields that have their default. `exclude_defaults` would take in factories, whose values may vary."""
    if isinstance(node, RootModel):
        return _defaults(node.root)
    fields = getattr(node, "__pydantic_fields__", None) or getattr(node, "__dataclass_fields__", {})
    found = {
        key: (key in fields and same(member, fields[key].default)) or _defaults(member)
        for key, member in _members(node).items()
    }
    return {key: within for key, within in found.items() if within}


def _sort_sets(node: Any, plain: Any) -> None:
    """A JSON dump lists a set in its own order, which differs between processes."""
    if isinstance(node, RootModel):
        node = node.root
    if isinstance(node, set | frozenset) and isinstance(plain, list):
        for member, dumped in zip(node, plain, strict=False):
            _sort_sets(member, dumped)
        plain.sort(key=repr)
    elif members := _members(node):
        dumps = dict(pointers.members(plain))
        for key, member in members.items():
            _sort_sets(member, dumps.get(_key(key)))


def _is_other_class(model: Any, rebuilt: Any) -> bool:
    return type(rebuilt) in (dict, list) or (is_model(rebuilt) and _origin(model) is not _origin(rebuilt))


def _origin(value: Any) -> type:
    """Its class, without type arguments."""
    return (isinstance(value, BaseModel) and value.__pydantic_generic_metadata__["origin"]) or type(value)


def _members(node: Any) -> Mapping[Any, Any]:
    if BaseModel in type(node).__mro__:  # `isinstance` is slow for a model
        return {**vars(node), **extra} if (extra := node.__pydantic_extra__) else vars(node)
    if isinstance(node, (list, tuple, deque)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return node if isinstance(node, dict) else {}
