"""Whether an object was read back unchanged. Stricter than `==` about types, and NaN is the same as NaN."""

from datetime import date, datetime, time
from decimal import Decimal
from functools import singledispatch
from types import NoneType
from typing import Any

_SIMPLE = frozenset((str, int, float, bool, bytes, date, NoneType))


def same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and same_content(before, after))


@singledispatch
def same_content(before: Any, after: Any) -> bool:
    """For two objects of one type. The NumPy and pandas codecs register theirs."""
    return bool(before == after)


@same_content.register(float)
@same_content.register(complex)
@same_content.register(Decimal)
def _same_number(before: Any, after: Any) -> bool:
    return repr(before) == repr(after)


@same_content.register(time)
@same_content.register(datetime)
def _same_time(before: Any, after: Any) -> bool:
    return (before.isoformat(), str(before.tzinfo)) == (after.isoformat(), str(after.tzinfo)) and (
        before.tzinfo is not None or before.fold == after.fold
    )


@same_content.register(list)
@same_content.register(tuple)
def _same_sequence(before: Any, after: Any) -> bool:
    if (kinds := list(map(type, before))) != list(map(type, after)):
        return False
    return (_SIMPLE.issuperset(kinds) and before == after) or all(map(same, before, after))


@same_content.register(dict)
def _same_dict(before: Any, after: Any) -> bool:
    return before.keys() == after.keys() and same(list(before.values()), [after[key] for key in before])
