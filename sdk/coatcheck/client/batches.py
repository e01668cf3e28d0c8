"""One call on many items, with a result for each."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar, cast

from coatcheck.client.positions import unread
from coatcheck.client.session import Session
from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError

T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True)
class BatchResult(Generic[T]):
    _value: T | None = field(repr=False)
    error: Exception | None

    @property
    def ok(self) -> bool:
        return self.error is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def value(self) -> T:
        """The item's result. Raises its error, so that a failure cannot pass for one."""
        if self.error is not None:
            raise self.error
        return cast(T, self._value)


async def each(
    session: Session, call: Callable[[Item], Awaitable[T]], items: Iterable[Item], concurrency: int
) -> list[BatchResult[T]]:
    if isinstance(items, str | bytes | bytearray | memoryview | Mapping | Envelope) or hasattr(items, "read"):
        raise InvalidRequestError(f"a batch is a list of items, not one {type(items).__name__}")
    if concurrency < 1:
        raise InvalidRequestError("concurrency is at least 1")

    async def attempt(item: Item) -> BatchResult[T]:
        try:
            return BatchResult(await call(item), None)
        except Exception as error:
            return BatchResult(None, error)

    return await session.transport.gather([partial(attempt, item) for item in unread(items)], concurrency)
