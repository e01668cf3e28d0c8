"""Choosing what leaves the message, so that the rest fits its budget."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from coatcheck import jsontext, pointers
from coatcheck.envelope import MAX_ENVELOPE_SIZE
from coatcheck.errors import InvalidRequestError, TooLargeError
from coatcheck.payloads import ENVELOPE_TYPE, MAX_FIELDS, Encoding, JsonPayload, Payload, RefPayload
from coatcheck.pointers import Tokens
from coatcheck.units import KIB, MIB
from coatcheck.values.codecs import Codecs
from coatcheck.values.content import Content
from coatcheck.values.flattening import Flat, flatten, write_tree

# These shape envelopes, which must come out the same in every release.
_MOST_PIECES = 64  # past this, one upload of the whole value is better
_DEEPEST_SPLIT = 6  # each level writes its JSON once more
_SMALL_ATTACHMENT = 4 * KIB
_LARGE_ATTACHMENT = 256 * KIB  # past this it is worth an upload of its own, however many there are
_SMALL_TREE = MIB


@dataclass(frozen=True)
class _Piece:
    """Something that could be offloaded, and the bytes that this would save."""

    tokens: Tokens
    content: Content
    gain: int
    node: Any = None


class Fitter:
    """Fits one flattened value, which it consumes."""

    def __init__(self, flat: Flat, hashed: bool, keep_inline: Collection[Tokens], offload: Collection[Tokens]):
        self._flat, self._hashed = flat, hashed
        self._keep_inline, self._offload = keep_inline, offload
        if keep_inline or offload:
            self._check_choices(keep_inline, offload)
        self._written = write_tree(flat.tree)
        self._as_text = self._needs_text()
        self.uploads: list[Content] = []
        if len(flat.attachments) > MAX_FIELDS:
            raise TooLargeError(f"a value has at most {MAX_FIELDS:,} binary fields and references")

    def inline(self, room: int) -> Payload | None:
        """The payload with nothing more offloaded, unless it is plainly over `room`."""
        attached = (each for each in self._flat.attachments.values() if isinstance(each, Content))
        return self._payload() if len(self._written) + sum(len(each.data) for each in attached) <= room else None

    def fit(self, room: int) -> Payload:
        """A payload of at most `room` bytes if there is one, and otherwise the smallest."""
        keep_inline, offload = self._keep_inline, self._offload
        if () in offload:
            return self._whole()
        if offload:
            self._offload_subtrees(_outermost(offload))
        if (payload := self.inline(room)) and len(payload.to_json()) <= room:
            return payload
        if () in self._flat.attachments or self._flat.content_type == ENVELOPE_TYPE:
            return self._payload() if keep_inline else self._whole()
        chosen = self._choose(self._size() - room, set(keep_inline))
        if chosen is None:
            return self._whole()
        if self._too_many(chosen):
            if not keep_inline:
                return self._whole()
            self._offload_subtrees(_crowded_subtrees(chosen, keep_inline))
            chosen = self._choose(self._size() - room, set(keep_inline)) or []
        for piece in chosen:
            self._replace(piece.tokens, self._upload(piece.content))
        self._tree_changed()
        return self._payload()

    def _choose(self, excess: int, pinned: set[Tokens]) -> list[_Piece] | None:
        """The fewest, largest pieces that save `excess`. None if the whole value had better go."""
        chosen = []
        for piece in sorted(self._pieces(pinned), key=lambda piece: (-piece.gain, piece.tokens)):
            if excess <= 0:
                break
            chosen.append(piece)
            excess -= piece.gain
        extra = [p for p in chosen if p.tokens not in self._flat.attachments or p.gain <= _SMALL_ATTACHMENT]
        if not pinned and (excess > 0 or len(extra) > _MOST_PIECES):
            return None
        for index, piece in enumerate(chosen):
            chosen[index] = self._narrowed(piece, slack=-excess)
            excess += piece.gain - chosen[index].gain
        return chosen

    def _too_many(self, pieces: list[_Piece]) -> bool:
        attached = self._flat.attachments
        return _too_many_uploads(
            each.content
            for each in pieces
            if each.tokens not in attached or len(each.content.data) <= _LARGE_ATTACHMENT
        )

    def _pieces(self, pinned: set[Tokens]) -> Iterator[_Piece]:
        attachments = self._flat.attachments
        # Pointers never overlap, so what surrounds an attachment or a pinned field is taken apart.
        opened = {above for tokens in (*attachments, *pinned) for above in _ancestors(tokens)}

        def within(node: Any, tokens: Tokens, written: bytes | None) -> Iterator[_Piece]:
            if tokens in pinned:
                return
            if isinstance(attachment := attachments.get(tokens), Content):
                yield _Piece(tokens, attachment, _inline_size(attachment) - _reference_size(attachment))
            elif tokens in opened or (not tokens and _splits(node)):
                known = _written_members(node, written) if written and _splits(node) else {}
                for key, member in pointers.members(node):
                    yield from within(member, (*tokens, key), known.get(key))
            elif tokens and (piece := self._piece(node, tokens, written)):
                yield piece

        return within(self._flat.tree, (), self._written)

    def _piece(self, node: Any, tokens: Tokens, written: bytes | None) -> _Piece | None:
        if not isinstance(node, str | dict | list):
            return None
        if (cost := self._cost(written := written or jsontext.dump(node))) < 200:
            return None
        content = Content.of_member(node, written)
        gain = cost - len("null") - _entry_size(tokens, _reference_size(content))
        return _Piece(tokens, content, gain, node) if gain > 0 else None

    def _narrowed(self, piece: _Piece, slack: int) -> _Piece:
        """The one member that makes up most of a piece, if its siblings fit in the message."""
        least_gain = piece.gain - slack
        while len(piece.tokens) < _DEEPEST_SPLIT and _splits(piece.node):
            known = _written_members(piece.node, piece.content.data)
            parts = (
                self._piece(each, (*piece.tokens, key), known.get(key)) for key, each in pointers.members(piece.node)
            )
            largest = max(filter(None, parts), key=lambda part: part.gain, default=None)
            if largest is None or largest.gain < least_gain or 2 * largest.gain <= piece.gain:
                break
            piece = largest
        return piece

    def _size(self) -> int:
        """No less than the payload's size as it stands, counting `fields` even while there are none."""
        flat = self._flat
        if self._as_text:
            empty = Content(b"", "json", flat.content_type, flat.schema_hint).as_text()
            frame = len(empty.to_json()) + len(str(len(self._written))) - 1
        else:
            frame = len(self._json_payload(b"0").to_json()) - 1
        entries = (
            _entry_size(tokens, _inline_size(each) if isinstance(each, Content) else len(each.to_json()))
            for tokens, each in flat.attachments.items()
        )
        return frame + self._cost(self._written) + len(',"fields":{}') - len(",") + sum(entries)

    def _cost(self, written: bytes) -> int:
        return len(written) + (written.count(b'"') + written.count(b"\\") if self._as_text else 0)

    def _payload(self) -> Payload:
        flat = self._flat
        if (whole := flat.attachments.get(())) is not None:
            if isinstance(whole, RefPayload):
                return whole
            return whole.as_text() if _travels_as_text(whole) else whole.as_bytes()
        payload: Payload = self._tree_content().as_text() if self._as_text else self._json_payload(self._written)
        if not flat.attachments:
            return payload
        return payload.model_copy(update={"fields": self._fields(flat.attachments, uploaded=())})

    def _whole(self) -> RefPayload:
        attachments = self._flat.attachments
        if (whole := attachments.get(())) is not None:
            return whole if isinstance(whole, RefPayload) else self._upload(whole)
        return self._store(self._flat.tree, self._tree_content(), attachments)

    def _offload_subtrees(self, roots: list[Tokens]) -> None:
        attachments = self._flat.attachments
        inside: dict[Tokens, dict[Tokens, Content | RefPayload]] = {root: {} for root in roots}
        for tokens in list(attachments):
            if root := next((above for above in _ancestors(tokens) if above in inside), None):
                inside[root][tokens[len(root) :]] = attachments.pop(tokens)
        for root in roots:
            if (attachment := attachments.get(root)) is not None:
                attachments[root] = self._upload(attachment) if isinstance(attachment, Content) else attachment
            else:
                node = pointers.find(self._flat.tree, root)
                self._replace(root, self._store(node, Content.of_member(node), inside[root]))
        self._tree_changed()

    def _store(self, tree: Any, content: Content, attachments: dict[Tokens, Content | RefPayload]) -> RefPayload:
        """One reference for a tree and its attachments: with any of those, to a whole payload object."""
        if not attachments:
            return self._upload(content)
        fields = self._fields(attachments, uploaded=_left_out(attachments))
        body: Payload = JsonPayload.model_construct(kind="json", content_type=content.content_type, data=tree)
        if len(content.data) > _SMALL_TREE:
            body = self._upload(content)
        stored = Content.of_payload_object(body.model_copy(update={"fields": fields}))
        if len(stored.data) > MAX_ENVELOPE_SIZE:
            raise TooLargeError(f"the list of the value's fields is over {MAX_ENVELOPE_SIZE // MIB} MiB")
        return self._upload(replace(stored, schema_hint=content.schema_hint))

    def _fields(
        self, attachments: dict[Tokens, Content | RefPayload], uploaded: Collection[Tokens]
    ) -> dict[str, Payload]:
        def field(tokens: Tokens, attachment: Content | RefPayload) -> Payload:
            if isinstance(attachment, RefPayload):
                return attachment
            return self._upload(attachment) if tokens in uploaded else attachment.as_bytes()

        return {pointers.join(tokens): field(tokens, attachment) for tokens, attachment in attachments.items()}

    def _json_payload(self, written: bytes) -> JsonPayload:
        flat = self._flat
        return JsonPayload(
            kind="json", content_type=flat.content_type, schema_hint=flat.schema_hint, data=flat.tree
        ).remember_json(written)

    def _tree_content(self) -> Content:
        return Content(self._written, "json", self._flat.content_type, self._flat.schema_hint)

    def _upload(self, content: Content) -> RefPayload:
        self.uploads.append(content)
        return content.as_reference()

    def _replace(self, tokens: Tokens, reference: RefPayload) -> None:
        pointers.place(self._flat.tree, tokens, None)
        self._flat.attachments[tokens] = reference

    def _tree_changed(self) -> None:
        self._written = jsontext.dump(self._flat.tree)
        self._flat.fragile = self._flat.fragile and flatten(self._flat.tree, Codecs()).fragile
        self._as_text = self._needs_text()

    def _needs_text(self) -> bool:
        # PostgreSQL's jsonb refuses a NUL, and JavaScript rounds large integers.
        return self._hashed or self._flat.fragile or b"\\u0000" in self._written

    def _check_choices(self, keep_inline: Collection[Tokens], offload: Collection[Tokens]) -> None:
        for tokens in (*keep_inline, *offload):
            pointers.find(self._flat.tree, tokens)
        if self._flat.content_type == ENVELOPE_TYPE and any((*keep_inline, *offload)):
            raise InvalidRequestError("a nested envelope is offloaded whole or not at all")
        kept, sent = set(keep_inline), set(offload)
        for tokens in (*keep_inline, *offload):
            for outer in (*_ancestors(tokens), tokens):
                for stays, goes in ((tokens, outer), (outer, tokens)):
                    if stays in kept and goes in sent:
                        raise InvalidRequestError(
                            f"{pointers.join(stays)!r} cannot stay inline while {pointers.join(goes)!r} is offloaded"
                        )


def _too_many_uploads(contents: Iterable[Content]) -> bool:
    """Equal bytes are uploaded once."""
    listed = list(contents)
    return len(listed) > _MOST_PIECES and len({each.digest for each in listed}) > _MOST_PIECES


def _left_out(attachments: dict[Tokens, Content | RefPayload]) -> set[Tokens]:
    """The attachments of a stored payload object that get uploads of their own."""
    contents = {tokens: each for tokens, each in attachments.items() if isinstance(each, Content)}
    sizes = {tokens: len(each.data) for tokens, each in contents.items()}
    # The service reads the object to find its references, so it is kept small unless that takes too many uploads.
    few_small = sum(size for size in sizes.values() if size <= _SMALL_ATTACHMENT) < MAX_ENVELOPE_SIZE // 4
    left_out = {tokens for tokens, size in sizes.items() if size > _SMALL_ATTACHMENT or not few_small}
    if not _too_many_uploads(contents[tokens] for tokens in left_out if sizes[tokens] <= _LARGE_ATTACHMENT):
        return left_out
    room = MAX_ENVELOPE_SIZE - _SMALL_TREE - 8 * KIB  # the tree, and the object's own description
    for tokens, each in attachments.items():
        room -= _entry_size(tokens, _reference_size(each) if isinstance(each, Content) else len(each.to_json()))
    left_out = set(contents)
    for tokens in sorted(contents, key=lambda tokens: (sizes[tokens], tokens)):
        room -= _inline_size(contents[tokens]) - _reference_size(contents[tokens])
        if room < 0 or sizes[tokens] > _LARGE_ATTACHMENT:
            break
        left_out.remove(tokens)
    return left_out


def _crowded_subtrees(pieces: list[_Piece], pinned: Collection[Tokens]) -> list[Tokens]:
    """The largest subtrees that have no pinned field and several of the pieces."""
    opened = {above for tokens in pinned for above in _ancestors(tokens)}
    roots = Counter(next((above for above in _ancestors(each.tokens) if above not in opened), ()) for each in pieces)
    return sorted(root for root, count in roots.items() if root and count > 1)


def _ancestors(tokens: Tokens) -> Iterator[Tokens]:
    return (tokens[:length] for length in range(len(tokens)))


def _splits(node: Any) -> bool:
    """Records are taken apart, and bulk data is not."""
    return isinstance(node, dict | list) and len(node) <= (10_000 if isinstance(node, dict) else _MOST_PIECES)


def _written_members(node: Any, written: bytes) -> dict[str, bytes]:
    """Each member's JSON. The likely bulk, the longest list or dict, is cut from `written` and not written again."""
    members = dict(pointers.members(node))
    containers = [key for key, member in members.items() if isinstance(member, dict | list)]
    if not containers:
        return {}
    bulk = max(containers, key=lambda key: len(members[key]))
    parts = {key: jsontext.dump(member) for key, member in members.items() if key != bulk}
    keys = sorted(members) if isinstance(node, dict) else list(members)

    def width(some: list[str]) -> int:
        """Of the node with only these members, and a 0 for the bulk."""
        outline = dict.fromkeys(some, 0) if isinstance(node, dict) else [0] * len(some)
        return len(jsontext.dump(outline)) + sum(len(parts[key]) - 1 for key in some if key != bulk)

    start = width(keys[: keys.index(bulk) + 1]) - len("0}")
    return parts | {bulk: written[start : start + len(written) - width(keys) + 1]}


def _outermost(paths: Collection[Tokens]) -> list[Tokens]:
    kept: list[Tokens] = []
    for tokens in sorted(paths):
        if not kept or tokens[: len(kept[-1])] != kept[-1]:
            kept.append(tokens)
    return kept


def _travels_as_text(content: Content) -> bool:
    if content.encoding not in ("text", "json") or b"\0" in content.data:
        return False
    return content.data.decode(errors="replace").encode() == content.data


def _entry_size(tokens: Tokens, payload_size: int) -> int:
    return len(write_tree(pointers.join(tokens))) + len(":") + payload_size + len(",")


def _reference_size(content: Content) -> int:
    """Without hashing the bytes, as all digests are equally long."""
    return (
        _empty_reference_size(content.encoding, content.content_type, content.schema_hint)
        + len(str(len(content.data)))
        - 1
    )


@lru_cache(maxsize=256)
def _empty_reference_size(encoding: Encoding, content_type: str | None, schema_hint: str | None) -> int:
    return len(Content(b"", encoding, content_type, schema_hint).as_reference().to_json())


def _inline_size(content: Content) -> int:
    base64_size = (len(content.data) + 2) // 3 * 4
    return _reference_size(content) + len("bytes") - len("ref") + len(',"data":""') + base64_size
