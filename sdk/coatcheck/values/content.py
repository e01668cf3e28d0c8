"""Bytes with their description, before it is settled whether they travel inline or by reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coatcheck import jsontext
from coatcheck.errors import CoatcheckError, InvalidEnvelopeError, UnsupportedValueError
from coatcheck.names import digest_of
from coatcheck.payloads import (
    JSON_TYPE,
    PAYLOAD_TYPE,
    TEXT_TYPE,
    BytesPayload,
    Encoding,
    Payload,
    RefPayload,
    TextPayload,
)


@dataclass(frozen=True, repr=False)
class Content:
    data: bytes
    encoding: Encoding
    content_type: str | None
    schema_hint: str | None = None

    @classmethod
    def of_text(cls, text: str) -> "Content":
        try:
            return cls(text.encode(), "text", TEXT_TYPE)
        except UnicodeEncodeError as error:
            raise UnsupportedValueError(f"the text is not valid Unicode: {error}") from None

    @classmethod
    def of_member(cls, member: Any, written: bytes | None = None) -> "Content":
        """A part of a JSON value on its own. A string becomes plain text."""
        if isinstance(member, str):
            return cls.of_text(member)
        return cls(written or jsontext.dump(member), "json", JSON_TYPE)

    @classmethod
    def of_payload_object(cls, payload: Payload) -> "Content":
        return cls(payload.to_json(), "payload", PAYLOAD_TYPE)

    @classmethod
    def inside(cls, payload: TextPayload | BytesPayload) -> "Content":
        return cls(payload.content(), payload.encoding, payload.content_type, payload.schema_hint)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.data)

    def as_reference(self) -> RefPayload:
        return RefPayload.model_construct(kind="ref", **self._description())

    def as_bytes(self) -> BytesPayload:
        return BytesPayload.model_construct(kind="bytes", data=BytesPayload.text_of(self.data), **self._description())

    def as_text(self) -> TextPayload:
        return TextPayload.model_construct(kind="text", data=self.data.decode(), **self._description())

    def _description(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding,
            "content_type": self.content_type,
            "schema_hint": self.schema_hint,
            "digest": self.digest,
            "size": len(self.data),
        }


@contextmanager
def refusing_bad_json() -> Iterator[None]:
    """A payload that is said to be JSON may not be, or may have what cannot be written: a lone surrogate, or 1e999."""
    try:
        yield
    except CoatcheckError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidEnvelopeError(f"a payload with encoding 'json' is not usable JSON: {error}") from None
