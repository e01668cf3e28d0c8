"""The four kinds of payload that an envelope can carry."""

import base64
import binascii
import itertools
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, StrictStr, Tag, ValidationError, model_validator

from coatcheck import jsontext, pointers
from coatcheck.errors import DigestMismatchError, InvalidEnvelopeError, InvalidRequestError
from coatcheck.names import check_digest, check_hold_name, digest_of
from coatcheck.strict import Count, Label, StrictModel, at_most, explain

MAX_FIELDS = 100_000

OCTET_STREAM = "application/octet-stream"
JSON_TYPE = "application/json"
TEXT_TYPE = "text/plain; charset=utf-8"
ENVELOPE_TYPE = "application/vnd.coatcheck.envelope+json"
PAYLOAD_TYPE = "application/vnd.coatcheck.payload+json"
# Schema hints that the integrations give a message's body. The last two mark an envelope that was sent as a body.
SENT_AS_BYTES, FORWARDED, FORWARDED_AS_BYTES = "coatcheck.bytes", "coatcheck.forwarded", "coatcheck.forwarded.bytes"

Encoding = Literal["json", "text", "bytes", "protobuf", "payload"]
Digest = Annotated[StrictStr, Field(pattern=r"^[sS][hH][aA]256:[0-9a-fA-F]{64}$"), AfterValidator(check_digest)]
ContentType = Annotated[StrictStr, Field(max_length=255, pattern=r"^[!-~]([ -~]*[!-~])?$")]
HoldName = Annotated[StrictStr, Field(min_length=1), AfterValidator(check_hold_name)]


def _kind_tag(payload: Any) -> str:
    kind = payload.get("kind") if isinstance(payload, dict) else getattr(payload, "kind", None)
    return f"kind={kind}" if isinstance(kind, str) else ""


def _by_kind(kinds: str) -> Discriminator:
    return Discriminator(_kind_tag, custom_error_type="kind", custom_error_message=f"kind must be {kinds}")


def _allow_null_encoding(schema: dict[str, Any]) -> None:
    schema["properties"]["encoding"] = {"anyOf": [schema["properties"]["encoding"], {"type": "null"}]}


@lru_cache(maxsize=256)
def _description_json(*description: str | None) -> bytes:
    members = zip(("kind", "encoding", "content_type", "schema_hint"), description, strict=True)
    return jsontext.dump_in_order({name: value for name, value in members if value is not None})[1:-1]


class _Payload(StrictModel):
    """Declared in the order of the wire. A kind narrows to None what it does not carry."""

    model_config = ConfigDict(json_schema_extra=_allow_null_encoding)

    kind: str
    encoding: Encoding
    content_type: ContentType | None = None
    schema_hint: Label | None = None
    digest: str | None = None
    size: int | None = None
    hold: HoldName | None = None
    data: Any = None
    fields: "Annotated[dict[StrictStr, FieldPayload], *at_most(MAX_FIELDS)] | None" = None

    def to_json(self) -> bytes:
        members = [_description_json(self.kind, self.encoding, self.content_type, self.schema_hint)]
        if self.digest is not None:
            members.append(b'"digest":"%b","size":%d' % (self.digest.encode(), self.size or 0))
        if self.hold is not None:
            members.append(b'"hold":' + jsontext.dump(self.hold))
        if self.kind != "ref":
            members.append(b'"data":' + self._data_json())
        if self.fields:
            entries = (jsontext.dump(key) + b":" + field.to_json() for key, field in sorted(self.fields.items()))
            members.append(b'"fields":{%b}' % b",".join(entries))
        return b"{%b}" % b",".join(members)

    def _data_json(self) -> bytes:
        return jsontext.dump(self.data)

    @model_validator(mode="before")
    @classmethod
    def _null_encoding_is_absent(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("encoding", "") is None:
            return {name: value for name, value in given.items() if name != "encoding"}
        return given

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not self.fields:
            return self
        if self.encoding != "json":
            raise ValueError("only a payload with encoding 'json' can have fields")
        targets = sorted(map(pointers.split, self.fields))
        if targets[0] == ():
            raise ValueError("fields: the empty pointer is the whole value, not a field")
        for outer, inner in itertools.pairwise(targets):
            if inner[: len(outer)] == outer:
                raise ValueError(f"fields: {pointers.join(outer)!r:.200} overlaps {pointers.join(inner)!r:.200}")
        for pointer, field in self.fields.items():
            if field.fields or field.hold:
                raise ValueError(f"fields: {pointer!r:.200} has fields or a hold of its own")
        return self


class RefPayload(_Payload):
    """Bytes in the service, named by their hash."""

    kind: Literal["ref"]
    encoding: Encoding = "bytes"
    digest: Digest
    size: Count
    data: None = None


class JsonPayload(_Payload):
    """Any JSON value, inline. It has no digest, as engines write JSON anew."""

    kind: Literal["json"]
    encoding: Literal["json"] = "json"
    digest: None = None
    size: None = None
    data: Any

    __slots__ = ("_written",)

    def remember_json(self, text: bytes) -> Self:
        """Keep `data` as already written, which saves writing it twice. Copies do not inherit it."""
        object.__setattr__(self, "_written", text)
        return self

    def content(self) -> bytes:
        return self._data_json()

    def _data_json(self) -> bytes:
        try:
            return getattr(self, "_written", None) or jsontext.dump(self.data)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidEnvelopeError(f"payload.data is not JSON: {error}") from None

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        check_targets(self.data, self)
        return self


class _HashedPayload(_Payload):
    digest: Digest
    size: Count
    data: StrictStr

    def content(self) -> bytes:
        raise NotImplementedError

    @model_validator(mode="after")
    def _verify(self) -> Self:
        content = self.content()
        if len(content) != self.size or digest_of(content) != self.digest:
            raise DigestMismatchError(f"the inline data is not the {self.size} bytes that {self.digest} names")
        if self.fields:
            check_targets(jsontext.load(content), self)
        return self


class TextPayload(_HashedPayload):
    """UTF-8 text, inline."""

    kind: Literal["text"]
    encoding: Literal["text", "json", "payload"] = "text"

    def content(self) -> bytes:
        return self.data.encode()


class BytesPayload(_HashedPayload):
    """Bytes, inline as base64."""

    kind: Literal["bytes"]
    encoding: Encoding = "bytes"

    def content(self) -> bytes:
        try:
            return binascii.a2b_base64(self.data, strict_mode=True)
        except ValueError as error:
            raise ValueError(f"data is not base64: {error}") from None

    def _data_json(self) -> bytes:
        return b'"%b"' % self.data.encode()

    @staticmethod
    def text_of(content: bytes) -> str:
        return base64.b64encode(content).decode()


_Ref = Annotated[RefPayload, Tag("kind=ref")]
_Bytes = Annotated[BytesPayload, Tag("kind=bytes")]
FieldPayload = Annotated[_Ref | _Bytes, _by_kind("'ref' or 'bytes'")]
Payload = Annotated[
    _Ref | Annotated[JsonPayload, Tag("kind=json")] | Annotated[TextPayload, Tag("kind=text")] | _Bytes,
    _by_kind("'ref', 'json', 'text' or 'bytes'"),
]


def check_targets(tree: Any, payload: _Payload) -> None:
    """Each field stands in for a null."""
    for pointer in payload.fields or ():
        if not pointers.is_null(tree, pointers.split(pointer)):
            raise InvalidEnvelopeError(f"fields: {pointer!r:.200} does not point at a null")


def is_forwarded(payload: Payload) -> bool:
    """Whether it is an envelope that was sent as a message's body, which readers follow to that one's payload."""
    return payload.schema_hint in (FORWARDED, FORWARDED_AS_BYTES) and payload.content_type == ENVELOPE_TYPE


def direct_references(payload: Payload) -> list[RefPayload]:
    """The references in plain sight. A stored payload object or a nested envelope may hold more."""
    return [part for part in (payload, *(payload.fields or {}).values()) if part.kind == "ref"]


@lru_cache(maxsize=256)
def describe(content_type: str, encoding: str | None, schema_hint: str | None) -> RefPayload:
    """A reference that lacks only its digest and size. The content type implies a missing encoding."""
    media_type, _, parameters = content_type.lower().replace('"', "").partition(";")
    if encoding is None and media_type.strip().endswith(("/json", "+json")):
        encoding = "json"
    elif encoding is None and media_type.startswith("text/"):
        encoding = "text" if "charset" not in parameters or "charset=utf-8" in parameters else "bytes"
    given = {"encoding": encoding, "content_type": content_type, "schema_hint": schema_hint}
    try:
        return RefPayload.model_validate({"kind": "ref", "digest": digest_of(b""), "size": 0, **given})
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
