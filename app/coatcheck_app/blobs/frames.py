"""A blob is frames of 1 MiB, each compressed and encrypted on its own, so that ranges stay cheap.

The catalog keeps a table with 16 bytes a frame, as two little-endian 64-bit numbers: the xxh3 of the stored
bytes, and twice their end offset, plus one if they are compressed.
"""

import struct
from collections.abc import Iterator

import xxhash
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from coatcheck.units import KIB, MIB

FRAME_SIZE = MIB

_ENTRY = struct.Struct("<QQ")
_SAMPLE_SIZE = 8 * KIB
_SMALLEST_WORTH_COMPRESSING = KIB
_RATIO_THAT_PAYS = 0.8


class DamagedFrameError(Exception):
    pass


class FrameSplitter:
    """Cuts chunks of any size into whole frames, so that only a blob's last frame can be short."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self.buffered = 0

    def split(self, chunk: bytes) -> Iterator[bytes]:
        rest: bytes | memoryview = chunk if len(chunk) <= FRAME_SIZE - self.buffered else memoryview(chunk)
        while len(rest) >= (room := FRAME_SIZE - self.buffered):
            yield self.flush(rest[:room])
            rest = rest[room:]
        if rest:
            self._pieces.append(rest)
            self.buffered += len(rest)

    def flush(self, ending: bytes | memoryview) -> bytes:
        pieces, self._pieces, self.buffered = self._pieces, [], 0
        return b"".join([*pieces, ending])


class FrameEncoder:
    def __init__(self, compress: bool, cipher: AESGCM | None) -> None:
        self._compressor = zstandard.ZstdCompressor(level=1) if compress else None
        self._cipher = cipher
        self.table = bytearray()
        self.stored_size = 0

    def encode(self, frame: bytes) -> bytes:
        compressed = self._compressed(frame)
        stored = compressed or frame
        if self._cipher is not None:
            stored = self._cipher.encrypt(_nonce(len(self.table) // _ENTRY.size, bool(compressed)), stored, None)
        self.stored_size += len(stored)
        self.table += _ENTRY.pack(xxhash.xxh3_64_intdigest(stored), 2 * self.stored_size + bool(compressed))
        return stored

    def _compressed(self, frame: bytes) -> bytes | None:
        if self._compressor is None or len(frame) < _SMALLEST_WORTH_COMPRESSING:
            return None
        if len(frame) > 4 * _SAMPLE_SIZE:
            sample = frame[len(frame) // 2 : len(frame) // 2 + _SAMPLE_SIZE]
            if len(self._compressor.compress(sample)) > _RATIO_THAT_PAYS * _SAMPLE_SIZE:
                return None
        compressed = self._compressor.compress(frame)
        return compressed if len(compressed) <= _RATIO_THAT_PAYS * len(frame) else None


class FrameTable:
    def __init__(self, table: bytes) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table) // _ENTRY.size

    def offset(self, index: int) -> int:
        """Where a frame starts in the blob. One past the last gives the blob's end."""
        return self._entry(index - 1)[1] // 2 if index else 0

    def split(self, frames: range, stored: bytes) -> list[bytes]:
        """Each of these frames' stored bytes, up to the first that fails its checksum."""
        base, pieces = self.offset(frames.start), []
        for index in frames:
            piece = stored[self.offset(index) - base : self.offset(index + 1) - base]
            if xxhash.xxh3_64_intdigest(piece) != self._entry(index)[0]:
                break
            pieces.append(piece)
        return pieces

    def decode(self, index: int, stored: bytes, cipher: AESGCM | None) -> bytes:
        compressed = bool(self._entry(index)[1] % 2)
        try:
            frame = stored if cipher is None else cipher.decrypt(_nonce(index, compressed), stored, None)
            if compressed and not 0 <= zstandard.frame_content_size(frame) <= FRAME_SIZE:
                raise DamagedFrameError(f"frame {index} would decompress past the size of a frame")
            return zstandard.decompress(frame) if compressed else frame
        except (InvalidTag, zstandard.ZstdError) as error:
            raise DamagedFrameError(f"frame {index} does not decode") from error

    def _entry(self, index: int) -> tuple[int, ...]:
        return _ENTRY.unpack_from(self._table, index * _ENTRY.size)


def _nonce(index: int, compressed: bool) -> bytes:
    # Unique, as every blob has a key of its own. It also pins the frame to its place and form.
    return struct.pack("<QI", index, compressed)
