"""One object on its way to S3: a single PUT, or parts sent in parallel."""

import math
from typing import TYPE_CHECKING

import obstore

from coatcheck.units import GIB, KIB, MIB
from coatcheck_stores.errors import StoreFullError, StoreUnavailableError
from coatcheck_stores.interface import Writer
from coatcheck_stores.s3_clients import S3Clients
from coatcheck_stores.s3_errors import classified

if TYPE_CHECKING:
    from obstore import WritableFile

_MOST_PARTS = 10_000
_SMALLEST_PART = 8 * MIB + 64 * KIB  # with room for a trailer, so that it costs no further request
_SIZE_IF_UNKNOWN = 100 * GIB
_MEMORY = 48 * MIB


def part_size_for(size: int | None) -> int:
    """Parts are equal, as some servers require, with room for a blob a tenth larger than announced."""
    expected = _SIZE_IF_UNKNOWN if size is None else size
    return max(_SMALLEST_PART, math.ceil(1.1 * expected / _MOST_PARTS))


class S3Writer(Writer):
    def __init__(self, clients: S3Clients, name: str, size: int | None) -> None:
        self._clients, self._name = clients, name
        self._part_size = part_size_for(size)
        self._pieces: list[bytes] = []
        self._upload: WritableFile | None = None
        self._offered = self._accepted = 0

    def write(self, data: bytes) -> None:
        self._offered += len(data)
        if self._offered > self._part_size * _MOST_PARTS:
            raise StoreFullError(f"the blob needs more than S3's {_MOST_PARTS} parts: give its size in advance")
        if self._offered <= _SMALLEST_PART:
            self._pieces.append(data)
        else:
            with classified():
                (self._upload or self._start_upload()).write(data)
        self._accepted += len(data)

    def commit(self) -> None:
        if self._accepted != self._offered:
            raise StoreUnavailableError("an earlier write of this blob failed")
        with classified():
            if self._upload is None:
                client = self._clients.patient if len(self._pieces) > 1 else self._clients.quick
                obstore.put(client, self._name, b"".join(self._pieces), use_multipart=False)
            else:
                self._upload.close()

    def abort(self) -> None:
        # Dropping the upload cancels its requests. Closing it would complete the object.
        self._upload, self._pieces, self._accepted = None, [], -1

    def _start_upload(self) -> "WritableFile":
        in_flight = max(1, _MEMORY // self._part_size - 1)  # one more is being filled
        self._upload = obstore.open_writer(
            self._clients.patient, self._name, buffer_size=self._part_size, max_concurrency=in_flight
        )
        while self._pieces:
            self._upload.write(self._pieces.pop(0))
        return self._upload
