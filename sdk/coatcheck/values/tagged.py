"""A format for Python objects that Arrow and .npy cannot keep: a line of JSON, and then the bytes that it names.

What JSON lacks is written as `{"tag": [parts]}`. A tag picks a constructor from a fixed table, and imports nothing.
"""

import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import NoneType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from coatcheck.values.comparing import same

_PLAIN = frozenset((str, int, bool, NoneType))


@dataclass(frozen=True)
class Form:
    """How to take an object of one type apart, and how to build it from those parts."""

    type: type
    parts: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]


def attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _text(value: object) -> list[str]:
    return [str(value)]


_DATE, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")

# Tags and parts are stored, so they never change.
PYTHON_FORMS = {
    "float": Form(float, _text, float),
    "complex": Form(complex, attributes("real", "imag"), complex),
    "bytearray": Form(bytearray, lambda data: [bytes(data)], lambda data: bytearray(memoryview(data))),
    "tuple": Form(tuple, iter, lambda *members: members),
    # A set's own order differs between processes.
    "set": Form(set, lambda members: sorted(members, key=repr), lambda *members: set(members)),
    "frozenset": Form(frozenset, lambda members: sorted(members, key=repr), lambda *members: frozenset(members)),
    "dict": Form(dict, lambda members: map(list, members.items()), lambda *pairs: dict(pairs)),
    "ordered dict": Form(OrderedDict, lambda members: map(list, members.items()), lambda *pairs: OrderedDict(pairs)),
    "counter": Form(Counter, lambda counts: [dict(counts)], lambda counts: Counter(dict(counts))),
    "path": Form(Path, _text, Path),
    "posix path": Form(PurePosixPath, _text, PurePosixPath),
    "windows path": Form(PureWindowsPath, _text, PureWindowsPath),
    "range": Form(range, attributes("start", "stop", "step"), range),
    "decimal": Form(Decimal, _text, Decimal),
    "fraction": Form(Fraction, attributes("numerator", "denominator"), lambda above, below: Fraction(above, below)),
    "uuid": Form(UUID, _text, UUID),
    "date": Form(date, attributes(*_DATE), date),
    "time": Form(time, attributes("fold", *_TIME), lambda fold, *parts: time(*parts, fold=fold)),
    "datetime": Form(datetime, attributes("fold", *_DATE, *_TIME), lambda fold, *parts: datetime(*parts, fold=fold)),  # noqa: DTZ001
    "timedelta": Form(timedelta, attributes("days", "seconds", "microseconds"), timedelta),
    "timezone": Form(timezone, lambda zone: zone.__getinitargs__(), timezone),
    "zone": Form(ZoneInfo, attributes("key"), ZoneInfo),
}


class TaggedFormat:
    def __init__(self, forms: Mapping[str, Form]) -> None:
        self._forms = forms
        self._tags = {form.type: tag for tag, form in forms.items()}

    def encode(self, value: Any) -> bytes:
        """Raises `ValueError` unless the value reads back the same."""
        try:
            content = self._write(value)
            kept = same(value, self.decode(content))
        except (_NoFormError, MemoryError):
            raise
        except Exception as error:  # from any type's constructor, whose text may quote the data
            raise ValueError(f"it cannot be rebuilt ({type(error).__name__})") from None
        if not kept:
            raise ValueError("it would read back changed, or as another class")
        return content

    def decode(self, content: bytes) -> Any:
        start = content.index(b"\n") + 1
        taken = 0

        def build(node: dict[str, list[Any]]) -> Any:
            nonlocal taken
            ((tag, parts),) = node.items()
            if tag == "bytes":
                if not taken == parts[0] <= parts[1]:  # or a few bytes could be named millions of times
                    raise ValueError("its bytes are out of order")
                taken = parts[1]
                return content[start + parts[0] : start + taken]
            return self._forms[tag].build(*parts)

        return json.loads(content[:start], object_hook=build)

    def _write(self, value: Any) -> bytes:
        binary = bytearray()

        def tagged(node: Any) -> Any:
            kind = type(node)
            if kind in _PLAIN or (kind is float and math.isfinite(node)):
                return node
            if kind is list:
                return [member if type(member) in _PLAIN else tagged(member) for member in node]
            if kind is bytes:
                binary.extend(node)
                return {"bytes": [len(binary) - len(node), len(binary)]}
            if (tag := next(filter(None, map(self._tags.get, kind.__mro__)), None)) is None:
                raise _NoFormError(f"it holds a {kind.__name__}, which only pickle could keep")
            return {tag: tagged(list(self._forms[tag].parts(node)))}

        return json.dumps(tagged(value), separators=(",", ":")).encode() + b"\n" + binary


class _NoFormError(ValueError):
    pass
