"""Refusing a file or iterator that is used up, since it would pass for an empty one."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

from coatcheck.errors import InvalidRequestError

T = TypeVar("T")
_streams_read: WeakSet[Any] = WeakSet()


def position_of(file: Any) -> Any:
    """None for a pipe or an iterator. An async file's is an awaitable."""
    try:
        return file.tell()
    except (AttributeError, OSError):
        return None


def not_rewound(position: int) -> InvalidRequestError:
    return InvalidRequestError(f"the file is at its end, at byte {position}: rewind it with seek(0)")


def unread(items: Iterable[T]) -> Iterable[T]:
    if inspect.isgenerator(items) and inspect.getgeneratorstate(items) == inspect.GEN_CLOSED:
        raise _already_read()
    return items


def begin_reading(stream: Any) -> None:
    """Most streams do not show that they were read. This catches a second `put` of one, as after a failure."""
    with suppress(TypeError):  # built-in iterators have no weak references
        if stream in _streams_read or (inspect.isasyncgen(stream) and stream.ag_frame is None):
            raise _already_read()
        _streams_read.add(stream)


def _already_read() -> InvalidRequestError:
    return InvalidRequestError("the generator or stream has already been read, in part or in full: make a new one")
