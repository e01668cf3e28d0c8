"""Taking a value apart into a JSON tree and what JSON cannot hold. The caller's objects are only read."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coatcheck import jsontext, pointers
from coatcheck.envelope import Envelope
from coatcheck.errors import UnsupportedValueError
from coatcheck.payloads import ENVELOPE_TYPE, JSON_TYPE, OCTET_STREAM, Payload, RefPayload
from coatcheck.pointers import Tokens
from coatcheck.strict import MAX_SAFE_INTEGER
from coatcheck.values.codecs import Codecs, advice_for, is_protobuf
from coatcheck.values.content import Content, refusing_bad_json
from coatcheck.values.models import LOST_ORDER, Dumper, is_model
from coatcheck.values.resolving import may_hold_references

MAX_DEPTH = 200
NOT_COMPLETED = ("failed", "waiting")
_LARGEST_INTEGER = 10**4000  # Python refuses to read much longer ones
_INERT = frozenset((str, bool, type(None)))
_PROTOBUF_TYPE = "application/x-protobuf"

# A path is (parent, key, depth), which costs little until a pointer is needed.
_Path = tuple[Any, Any, int]
_ROOT: _Path = (None, None, 0)


@dataclass
class Flat:
    tree: Any = None
    """A copy of the value, with a null for each attachment."""
    attachments: dict[Tokens, Content | RefPayload] = field(default_factory=dict)
    """An attachment at `()` is the whole value."""
    carried: list[Envelope] = field(default_factory=list)
    """The envelopes whose references the value passes on."""
    fragile: bool = False
    """Whether an engine that writes JSON anew could change a number."""
    content_type: str | None = JSON_TYPE
    schema_hint: str | None = None


def flatten(value: Any, codecs: Codecs, outcomes: bool = False, keeps_outcome: bool = False) -> Flat:
    """With `outcomes`, each step's result becomes its outcome and its value. Otherwise one that is not completed is
    refused, unless it is the whole value and the new message `keeps_outcome`.
    """
    walker = _Walker(codecs, outcomes, keeps_outcome)
    flat = walker.flat
    if isinstance(value, Envelope):  # a second wrap nests
        walker.carry(value)
        value, flat.content_type = value.to_dict(), ENVELOPE_TYPE
    if isinstance(value, str):
        flat.attachments[()] = Content.of_text(value)
    else:
        flat.tree = walker.copy(value, _ROOT)
    return flat


def write_tree(tree: Any) -> bytes:
    try:
        return jsontext.dump(tree)
    except UnicodeEncodeError:
        raise _refusal(_find_surrogate(tree) or (), "it is not valid Unicode") from None


class _Walker:
    def __init__(self, codecs: Codecs, outcomes: bool, keeps_outcome: bool) -> None:
        self.flat = Flat()
        self._codecs, self._outcomes, self._keeps_outcome = codecs, outcomes, keeps_outcome

    def copy(self, node: Any, path: _Path) -> Any:
        kind = type(node)
        if kind is dict:
            members = node.items()
            for key in node:
                if type(key) is not str:
                    return self.copy(_with_plain_keys(node, path), path)
        elif kind is list:
            members = () if len(node) > 16 and _INERT.issuperset(map(type, node)) else enumerate(node)
        else:
            return self._copy_other(node, path)
        if (depth := path[2] + 1) > MAX_DEPTH:
            raise _refusal(_tokens(path)[:5], f"it is nested more than {MAX_DEPTH} deep, or holds itself")
        copy = node.copy()
        safe = MAX_SAFE_INTEGER
        for key, member in members:
            kind = type(member)
            if kind is str:
                continue
            if kind is int or kind is float:
                if -safe <= member <= safe:
                    continue
            elif member is None or kind is bool:
                continue
            copy[key] = self.copy(member, (path, key, depth))
        return copy

    def carry(self, envelope: Envelope) -> None:
        if may_hold_references(envelope.payload):
            self.flat.carried.append(envelope)

    def _copy_other(self, node: Any, path: _Path) -> Any:
        if type(node) in _INERT:
            return node
        if isinstance(node, Envelope):
            return self._embed(node, self._attach_payload, path)
        if hasattr(type(node), "_carried"):  # a claim or a parcel
            if isinstance(carried := node._carried(), Envelope):
                return self._embed(carried, self._graft, path)
            return self.copy(carried.value, path)
        try:
            if encoded := self._codecs.encode(node):
                return self._attach(encoded, path)
        except (ValueError, TypeError) as error:
            raise _refusal(_tokens(path), f"its codec failed: {error}") from error
        if isinstance(node, bytes | bytearray | memoryview):
            return self._attach(Content(bytes(node), "bytes", OCTET_STREAM), path)
        if isinstance(node, int | float):
            return self._number(node, path)
        if isinstance(node, str):
            return str.__str__(node)
        if isinstance(node, dict | list):
            tree = self.copy(dict(node.items()) if isinstance(node, dict) else list(node), path)
            if isinstance(node, OrderedDict) and list(tree) != sorted(tree):
                raise _refusal(_tokens(path), LOST_ORDER)
            return tree
        if is_protobuf(type(node)):
            message = node.SerializeToString(deterministic=True)
            return self._attach(Content(message, "protobuf", _PROTOBUF_TYPE, node.DESCRIPTOR.full_name), path)
        if is_model(node):
            return self._copy_model(node, path)
        raise _refusal(_tokens(path), f"a {type(node).__name__} would not read back as one; {advice_for(node)}")

    def _copy_model(self, model: Any, path: _Path) -> Any:
        def copy_apart(plain: Any) -> tuple[Any, Flat]:
            walker = _Walker(self._codecs, self._outcomes, self._keeps_outcome)
            return walker.copy(plain, path), walker.flat

        tree, found = Dumper(model, self._codecs, _tokens(path)).dump(copy_apart)
        self.flat.attachments |= found.attachments
        self.flat.carried += found.carried
        self.flat.fragile |= found.fragile
        return tree

    def _number(self, number: int | float, path: _Path) -> int | float:
        if isinstance(number, float) and not math.isfinite(number):
            raise _refusal(_tokens(path), f"JSON has no {number}")
        if isinstance(number, int) and abs(number) >= _LARGEST_INTEGER:
            raise _refusal(_tokens(path), "it has over 4,000 digits")
        self.flat.fragile |= abs(number) > MAX_SAFE_INTEGER
        return float(number) if isinstance(number, float) else int(number)

    def _embed(self, envelope: Envelope, place: Callable[[Payload, _Path], Any], path: _Path) -> Any:
        """Another message's value. Its control fields stay behind, so a failure would pass for data."""
        self.carry(envelope)
        outcome = envelope.control.outcome
        if self._outcomes and outcome.status:
            value = place(envelope.payload, (path, "value", path[2] + 1))
            return {"outcome": outcome.model_dump(exclude_none=True), "value": value}
        if outcome.status in NOT_COMPLETED and not (path is _ROOT and self._keeps_outcome):
            code = f" ({outcome.code:.80})" if outcome.code else ""
            raise _refusal(
                _tokens(path),
                f"it is a {outcome.status} result{code}, not a value; leave it out, or pass outcomes=True",
            )
        return place(envelope.payload, path)

    def _graft(self, payload: Payload, path: _Path) -> Any:
        """A claim's or a parcel's value, so that what was readable in its message stays so."""
        is_tree = payload.kind == "json" or (payload.kind == "text" and payload.encoding == "json")
        if not is_tree or (payload.content_type == ENVELOPE_TYPE and path is not _ROOT):
            return self._attach_payload(payload, path)
        if path is _ROOT:
            self.flat.content_type, self.flat.schema_hint = payload.content_type, payload.schema_hint
        for pointer, part in (payload.fields or {}).items():
            attachment = part if part.kind == "ref" else Content.inside(part)
            self.flat.attachments[_tokens(path) + pointers.split(pointer)] = attachment
        with refusing_bad_json():
            tree = payload.data if payload.kind == "json" else jsontext.load(str(payload.data))
        return self.copy(tree, path)

    def _attach_payload(self, payload: Payload, path: _Path) -> Any:
        payload = payload.model_copy(update={"hold": None})
        if payload.fields or payload.kind == "json":
            return self._attach(Content.of_payload_object(payload), path)
        return self._attach(payload if payload.kind == "ref" else Content.inside(payload), path)

    def _attach(self, attachment: Content | RefPayload, path: _Path) -> Any:
        self.flat.attachments[_tokens(path)] = attachment


def _with_plain_keys(node: dict[Any, Any], path: _Path) -> dict[str, Any]:
    for key in node:
        if not isinstance(key, str):
            raise _refusal(_tokens(path), f"its key {key!r:.40} is not a string")
    return {str.__str__(key): member for key, member in node.items()}


def _tokens(path: _Path) -> Tokens:
    keys = []
    while path is not _ROOT:
        path, key, _ = path
        keys.append(str(key))
    return tuple(reversed(keys))


def _refusal(tokens: Tokens, reason: str) -> UnsupportedValueError:
    pointer = pointers.join(tokens)
    return UnsupportedValueError(
        f"cannot wrap {f'{pointer!r:.200}' if tokens else 'the value'}: {reason}", path=pointer
    )


def _find_surrogate(node: Any) -> Tokens | None:
    if isinstance(node, str):
        return () if any("\ud800" <= character <= "\udfff" for character in node) else None
    for key, member in pointers.members(node):
        if _find_surrogate(key) is not None:
            return ()
        if (within := _find_surrogate(member)) is not None:
            return (key, *within)
    return None
