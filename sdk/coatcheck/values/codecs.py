"""How types that JSON lacks become bytes and come back."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from coatcheck.errors import InvalidRequestError
from coatcheck.payloads import JSON_TYPE, OCTET_STREAM, describe
from coatcheck.values.content import Content

T = TypeVar("T")
_BUILT_IN = {"arrow": "tables", "numpy": "arrays and scalars", "pandas": "frames, series and indexes"}


@dataclass(frozen=True)
class Codec(Generic[T]):
    """Both ends register it. The content type picks among registered codecs, and imports nothing."""

    type: type[T]
    content_type: str
    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]
    _: KW_ONLY
    accepts: Callable[[T], bool] | None = None
    """Narrows `type` to some of its values."""
    fallbacks: tuple["Codec[Any]", ...] = ()
    """Registered with this one, and tried in order for a value that it does not take, or refuses with `ValueError`."""

    def takes(self, value: Any) -> bool:
        return isinstance(value, self.type) and (self.accepts is None or self.accepts(value))


class Codecs:
    def __init__(self, codecs: Iterable[Codec[Any]] = ()) -> None:
        given: list[Codec[Any]] = []
        for codec in codecs:
            if not isinstance(codec, Codec):
                raise TypeError(f"codecs takes Codec objects, such as numpy_codec(), not a {type(codec).__name__}")
            # A subclass's codec goes first, or a `datetime` would be written as a `date`.
            wider = (index for index, other in enumerate(given) if other.type in getattr(codec.type, "__mro__", ())[1:])
            given.insert(next(wider, len(given)), codec)
        self._by_content_type: dict[str | None, Codec[Any]] = {}
        for codec in (*given, *(fallback for each in given for fallback in each.fallbacks)):
            describe(codec.content_type, "bytes", None)
            if codec.content_type in (OCTET_STREAM, JSON_TYPE, *self._by_content_type):
                raise InvalidRequestError(f"a codec needs a content type of its own, not {codec.content_type}")
            self._by_content_type[codec.content_type] = codec

    def for_value(self, value: object) -> Codec[Any] | None:
        return next((codec for codec in self._by_content_type.values() if codec.takes(value)), None)

    def for_content_type(self, content_type: str | None) -> Codec[Any] | None:
        return self._by_content_type.get(content_type)

    def encode(self, value: object) -> Content | None:
        """None if no codec takes the value."""
        if (first := self.for_value(value)) is None:
            return None
        try:
            return _encoded(first, value)
        except ValueError as error:
            refusal = error
        family = next(
            each.fallbacks for each in self._by_content_type.values() if first is each or first in each.fallbacks
        )
        for codec in family:
            try:
                if codec is not first and codec.takes(value):
                    return _encoded(codec, value)
            except ValueError as error:
                refusal = error
        raise refusal


def _encoded(codec: Codec[Any], value: object) -> Content:
    data = codec.encode(value)
    # `bytes(3)` would be three zeros.
    return Content(data if type(data) is bytes else bytes(memoryview(data)), "bytes", codec.content_type)


def advice_for(value: object) -> str:
    """What to do about a value that no codec takes."""
    if isinstance(value, tuple | set):
        return "make it a list"
    library = type(value).__module__.partition(".")[0].removeprefix("py")
    if hasattr(value, "shape") and (kinds := _BUILT_IN.get(library)):
        return f"{kinds} need Client(codecs=[coatcheck.codecs.{library}_codec()])"
    return "put it in a model or register a codec"


def is_protobuf(kind: Any) -> bool:
    """Told by shape, so that protobuf need not be installed."""
    return isinstance(kind, type) and hasattr(kind, "DESCRIPTOR") and hasattr(kind, "FromString")
