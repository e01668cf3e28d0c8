"""The trailer that ends a sealed blob, from which a lost catalog row can be made again.

    frames | body | trailer key id (8), body length (4), version (1) | checksum (16) | tag (8)

The body is a line of JSON and then the frame table. It is encrypted if the frames are. The checksum and the tag are
keyed with the blob's key, which no user knows, so no payload can pass for a trailer.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from pydantic_core import from_json, to_json

from coatcheck.units import KIB, MIB
from coatcheck_app.blobs.frames import FrameTable
from coatcheck_app.blobs.keyring import WITNESS, Keyring
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.payloads import Blob

_VERSION = 1
_FIELDS = struct.Struct("<8sIB")
_CHECKSUM_SIZE, _TAG_SIZE = 16, 8
_FOOTER_SIZE = _FIELDS.size + _CHECKSUM_SIZE + _TAG_SIZE
_PLAIN = bytes(8)
_NONCE = b"\xff" * 12  # no frame has it
_USUAL_SIZE, _LARGEST_SIZE = 4 * KIB, 128 * MIB


class DamagedTrailerError(Exception):
    pass


class CheckIn(NamedTuple):
    """What a blob says of its payload."""

    tenant: str
    digest: str
    size: int
    at: int
    holds: Sequence[Term]


class Trailer(NamedTuple):
    check_in: CheckIn
    blob: Blob
    """Its `stored_size` includes the trailer."""
    keys: dict[str, tuple[str, bytes]]
    """The data keys that it needs, by id, each with its tenant."""


def encode(check_in: CheckIn, blob_key: str, table: bytes, data_key_id: str | None, keyring: Keyring) -> bytes:
    data_key = data_key_id and [data_key_id, keyring.data_key(data_key_id).hex()]
    holds = [term if term.consumer else term[:3] for term in check_in.holds]
    body, key_id = to_json([*check_in[:4], holds, data_key]) + b"\n" + table, _PLAIN
    if cipher := keyring.cipher(data_key_id and keyring.trailer_key_id(), blob_key):
        body, key_id = cipher.encrypt(_NONCE, body, None), bytes.fromhex(keyring.trailer_key_id())
    covered = body + _FIELDS.pack(key_id, len(body), _VERSION)
    return covered + _keyed_hash(blob_key, covered, _CHECKSUM_SIZE) + _keyed_hash(blob_key, b"", _TAG_SIZE)


def read(site: Site, blob_key: str, stored_size: int, keyring: Keyring) -> Trailer | None:
    """None if the object has no trailer. Raises `CorruptError` if none of our master keys opens it."""
    if (found := _read_checked(site, blob_key, stored_size)) is None:
        return None
    body, trailer_key_id, frames_end = found
    keys = {}
    if trailer_key_id and (cipher := keyring.cipher(trailer_key_id, blob_key)):
        keys[trailer_key_id] = (WITNESS, keyring.data_key(trailer_key_id))
        try:
            body = cipher.decrypt(_NONCE, body, None)
        except InvalidTag:
            raise DamagedTrailerError("its trailer does not decrypt") from None
    line, _, frames = body.partition(b"\n")
    tenant, digest, size, at, holds, data_key = from_json(line)
    if (table := FrameTable(frames)).offset(len(table)) != frames_end:
        raise DamagedTrailerError("it is not as long as its trailer says")
    if data_key:
        keys[data_key[0]] = (tenant, bytes.fromhex(data_key[1]))
    blob = Blob(site.id, blob_key, data_key and data_key[0], stored_size, frames)
    return Trailer(CheckIn(tenant, digest, size, at, [Term(*each) for each in holds]), blob, keys)


def is_intact(site: Site, blob: Blob) -> bool:
    """Whether the trailer that the catalog expects is there, if it expects one."""
    try:
        expected = (table := FrameTable(blob.frames)).offset(len(table)) < blob.stored_size
        return not expected or _read_checked(site, blob.blob_key, blob.stored_size) is not None
    except DamagedTrailerError:
        return False


def _read_checked(site: Site, blob_key: str, stored_size: int) -> tuple[bytes, str | None, int] | None:
    """The body, the id of the key that encrypts it, and where it starts."""

    def read_last(length: int) -> bytes:
        return site.call(lambda: site.store.read(blob_key, max(stored_size - length, 0), stored_size))

    if stored_size < _FOOTER_SIZE or len(tail := read_last(_USUAL_SIZE)) < _FOOTER_SIZE:
        return None
    key_id, body_size, version = _FIELDS.unpack_from(tail, len(tail) - _FOOTER_SIZE)
    tagged, length = tail.endswith(_keyed_hash(blob_key, b"", _TAG_SIZE)), body_size + _FOOTER_SIZE
    if tagged and len(tail) < length <= min(stored_size, _LARGEST_SIZE):
        tail = read_last(length)
    covered, checksum = tail[-length : -_CHECKSUM_SIZE - _TAG_SIZE], tail[-_CHECKSUM_SIZE - _TAG_SIZE : -_TAG_SIZE]
    sound = _keyed_hash(blob_key, covered, _CHECKSUM_SIZE) == checksum
    if not tagged and not sound:
        return None
    if not tagged or not sound:
        raise DamagedTrailerError("its trailer is damaged")
    if version != _VERSION:
        raise DamagedTrailerError(f"its trailer has version {version}, which a newer coatcheck wrote")
    return covered[:body_size], None if key_id == _PLAIN else key_id.hex(), stored_size - length


def _keyed_hash(blob_key: str, data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size, key=blob_key.encode()).digest()
