"""From a payload back to bytes or a value, fetching no more than is asked for."""

import marshal
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from coatcheck import jsontext, pointers
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope
from coatcheck.errors import (
    GoneError,
    InvalidEnvelopeError,
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    UnknownPayloadError,
)
from coatcheck.payloads import (
    ENVELOPE_TYPE,
    JSON_TYPE,
    FieldPayload,
    JsonPayload,
    Payload,
    RefPayload,
    check_targets,
    is_forwarded,
)
from coatcheck.pointers import Tokens
from coatcheck.strict import explain
from coatcheck.units import GIB
from coatcheck.values.content import Content, refusing_bad_json

DEFAULT_MAX_SIZE = GIB
MAX_INDIRECTIONS = 100

Fetch = Callable[[Sequence[RefPayload]], Awaitable[list[bytes]]]
_PAYLOAD: TypeAdapter[Payload] = TypeAdapter(Payload, config={"defer_build": True})


class Reading:
    """How the parts of a value are read. This one takes only what JSON can hold."""

    def lazy_root(self, path: Tokens) -> Tokens | None:
        """The path at or above `path` that is wanted as a claim, if any."""
        return None

    def claim(self, payload: Payload, path: Tokens) -> Any:
        raise NotImplementedError

    def envelope(self, document: Any) -> Any:
        return document

    def needs_binary(self, path: Tokens) -> bool:
        """Asked before a binary part is fetched. If not, `binary` gets no content."""
        raise InvalidRequestError(
            f"the field {pointers.join(path)!r:.200} is binary, so the value is not JSON: fetch it by its pointer"
        )

    def binary(self, content: bytes, payload: Payload, path: Tokens) -> Any:
        raise NotImplementedError


class Resolver:
    """Serves one call, and fetches at most `max_size` bytes into memory for it."""

    def __init__(self, fetch: Fetch, max_size: int) -> None:
        self._fetch, self._max_size = fetch, max_size
        self._spent = 0

    async def narrow(self, payload: Payload, tokens: Tokens) -> Payload:
        """The payload of one field."""
        for _ in range(MAX_INDIRECTIONS):
            payload = await self._opened(payload)
            if not tokens:
                return payload
            fields = payload.fields or {}
            lengths = range(1, len(tokens) + 1) if fields else ()
            if length := next((n for n in lengths if pointers.join(tokens[:n]) in fields), 0):
                payload, tokens = fields[pointers.join(tokens[:length])], tokens[length:]
            elif payload.encoding != "json":
                raise NotFoundError(f"the value has no field {pointers.join(tokens)!r:.200}: it is not JSON there")
            else:
                tree = payload.data if payload.kind == "json" else _tree(payload, await self._bytes(payload))
                prefix = pointers.join(tokens)
                inside = {key[len(prefix) :]: part for key, part in fields.items() if key.startswith(prefix + "/")}
                return _subtree(pointers.find(tree, tokens), inside)
        raise _too_indirect()

    async def content(self, payload: Payload, tokens: Tokens) -> RefPayload | Content:
        """The bytes of the payload or a field: a reference that can be streamed, where there is one."""
        payload = await self.narrow(payload, tokens)
        if payload.fields:
            with refusing_bad_json():
                return Content(jsontext.dump(await self.value(payload, Reading(), tokens)), "json", JSON_TYPE)
        if payload.kind == "json":
            whole = Content(payload.content(), "json", payload.content_type or JSON_TYPE)
            return Content.of_member(payload.data, whole.data) if tokens else whole
        return payload if payload.kind == "ref" else Content.inside(payload)

    async def value(self, payload: Payload, reading: Reading, path: Tokens = (), depth: int = 0) -> Any:
        """A new copy of the value. Its references are fetched in parallel."""
        if depth > MAX_INDIRECTIONS:
            raise _too_indirect()
        if reading.lazy_root(path) == path:
            return reading.claim(payload, path)
        payload = await self._opened(payload)
        if payload.kind == "json" and not payload.fields:
            return _decode(b"", payload, reading, path)
        eager: dict[Tokens, Payload] = {(): payload}
        lazy: dict[Tokens, dict[str, FieldPayload]] = {}
        for pointer, part in (payload.fields or {}).items():
            tokens = pointers.split(pointer)
            if (root := reading.lazy_root(path + tokens)) is None:
                eager[tokens] = part
            else:
                lazy.setdefault(root[len(path) :], {})[pointers.join((path + tokens)[len(root) :])] = part
        needed = {
            tokens: each
            for tokens, each in eager.items()
            if each.encoding not in ("bytes", "protobuf") or reading.needs_binary(path + tokens)
        }
        contents = dict.fromkeys(eager, b"")
        contents.update(zip(needed, await self._all_bytes(list(needed.values())), strict=True))
        value = _decode(contents.pop(()), payload, reading, path)
        for tokens, content in contents.items():
            if _is_indirect(each := eager[tokens]):
                member = await self.value(_enclosed(each, content), reading, path + tokens, depth + 1)
            else:
                member = _decode(content, each, reading, path + tokens)
            pointers.place(value, tokens, member)
        for tokens, inside in lazy.items():
            claimed = inside.get("") or _subtree(pointers.find(value, tokens), inside)
            pointers.place(value, tokens, reading.claim(claimed, path + tokens))
        return value

    async def references(self, payload: Payload, missing_ok: bool = False) -> list[RefPayload]:
        """Every reference, those in stored payload objects and nested envelopes too."""
        found: dict[tuple[str, int], RefPayload] = {}
        opened: set[tuple[str | None, str]] = set()
        waiting = [payload]
        while waiting:
            part = waiting.pop()
            waiting += (part.fields or {}).values()
            if part.kind == "ref":
                found[part.digest, part.size] = part
            if not _encloses(part) or (part.digest, part.encoding) in opened:
                continue
            if part.digest:
                opened.add((part.digest, part.encoding))
            try:
                content = await self._enclosed_bytes(part)
            except (GoneError, UnknownPayloadError):
                if missing_ok:
                    continue
                raise
            waiting.append(_enclosed(part, content))
        return list(found.values())

    async def _opened(self, payload: Payload) -> Payload:
        for _ in range(MAX_INDIRECTIONS):
            if not _is_indirect(payload):
                return payload
            payload = _enclosed(payload, await self._enclosed_bytes(payload))
        raise _too_indirect()

    async def _enclosed_bytes(self, payload: Payload) -> bytes:
        if (payload.size or 0) > MAX_ENVELOPE_SIZE:
            raise TooLargeError(f"a stored payload object or envelope is at most {MAX_ENVELOPE_SIZE} bytes")
        return payload.content() if payload.kind == "json" else await self._bytes(payload)

    async def _bytes(self, payload: Payload) -> bytes:
        return (await self._all_bytes([payload]))[0]

    async def _all_bytes(self, payloads: list[Payload]) -> list[bytes]:
        references = [payload for payload in payloads if payload.kind == "ref"]
        self._spent += sum(reference.size for reference in references)
        if self._spent > self._max_size:
            raise TooLargeError(
                f"the value is at least {self._spent} bytes, and at most {self._max_size} are read into memory: "
                "fetch its fields one by one, or as streams"
            )
        distinct = {(reference.digest, reference.size): reference for reference in references}
        fetched = dict(zip(distinct, await self._fetch(list(distinct.values())) if distinct else (), strict=True))
        return [
            fetched[payload.digest, payload.size]
            if payload.kind == "ref"
            else b""
            if payload.kind == "json"
            else payload.content()
            for payload in payloads
        ]


def may_hold_references(payload: Payload) -> bool:
    """False only if the payload needs nothing from the service."""
    for part in (payload, *(payload.fields or {}).values()):
        if part.kind == "ref":
            return True
        if _encloses(part) and may_hold_references(_enclosed(part, part.content())):
            return True
    return False


def _is_indirect(payload: Payload) -> bool:
    """Whether its value is that of the payload inside it."""
    return payload.encoding == "payload" or is_forwarded(payload)


def _encloses(payload: Payload) -> bool:
    return payload.encoding == "payload" or (payload.content_type == ENVELOPE_TYPE and payload.encoding == "json")


def _enclosed(payload: Payload, content: bytes) -> Payload:
    return _payload_object(content) if payload.encoding == "payload" else Envelope.parse(content).payload


def _decode(content: bytes, payload: Payload, reading: Reading, path: Tokens) -> Any:
    if payload.encoding == "json":
        # marshal only copies here, much faster than deepcopy. It never reads outside bytes.
        tree = marshal.loads(marshal.dumps(payload.data, 2)) if payload.kind == "json" else _tree(payload, content)
        return reading.envelope(tree) if payload.content_type == ENVELOPE_TYPE and not payload.fields else tree
    if payload.encoding != "text":
        return reading.binary(content, payload, path)
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise InvalidEnvelopeError(f"{payload.digest} has encoding 'text' and is not UTF-8: {error}") from None


def _tree(payload: Payload, content: bytes) -> Any:
    try:
        tree = jsontext.load(content)
    except ValueError as error:
        raise InvalidEnvelopeError(f"{payload.digest} has encoding 'json' and is not JSON: {error}") from None
    check_targets(tree, payload)
    return tree


def _subtree(tree: Any, fields: dict[str, FieldPayload]) -> JsonPayload:
    return JsonPayload.model_construct(kind="json", content_type=JSON_TYPE, data=tree, fields=fields or None)


def _payload_object(content: bytes) -> Payload:
    try:
        return _PAYLOAD.validate_python(jsontext.load(content))
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise InvalidEnvelopeError(f"broken payload object: {reason}") from None


def _too_indirect() -> TooLargeError:
    return TooLargeError(f"payload objects nest at most {MAX_INDIRECTIONS} deep")
