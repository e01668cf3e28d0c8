"""`s3://bucket/prefix` and `minio://host:port/bucket/prefix`: one plain object a blob."""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import obstore

from coatcheck.units import MIB
from coatcheck_stores.errors import BlobMissingError
from coatcheck_stores.interface import MARKER_NAME, Store, StoredObject, Writer
from coatcheck_stores.s3_checks import check_bucket, has_versions_to_delete
from coatcheck_stores.s3_clients import S3Clients, connect
from coatcheck_stores.s3_errors import classified
from coatcheck_stores.s3_url import parse_s3_url
from coatcheck_stores.s3_writer import S3Writer

# S3 allows 1,000, which a busy server does not finish within our timeout.
_DELETES_PER_REQUEST = 250
_ALREADY_GONE = ("NoSuchKey", "NoSuchVersion")
_CONDITION_FAILED = ("NoSuchKey", "PreconditionFailed", "ConditionalRequestConflict", "NotImplemented")


class S3Store(Store):
    read_size = 4 * MIB
    read_parallelism = 4

    def __init__(self, url: str) -> None:
        self._url = parse_s3_url(url)
        self._bucket, self._prefix = self._url.bucket, self._url.prefix
        self._connected: S3Clients | None = None
        self._connecting = threading.Lock()

    def check(self) -> None:
        check_bucket(self._clients.boto, self._url)

    def create(self, key: str, size: int | None) -> Writer:
        return S3Writer(self._clients, self._prefix + key, size)

    def read(self, key: str, start: int, end: int) -> bytes:
        with classified(harmless={"InvalidRange"}, NoSuchKey=BlobMissingError(key)):
            return obstore.get_range(self._clients.quick, self._prefix + key, start=start, end=end).to_bytes()
        return b""

    def delete(self, keys: Sequence[str]) -> Collection[str]:
        # Asked every time, as versioning can be switched on while we run.
        is_versioned = has_versions_to_delete(self._clients.boto, self._url)
        names = [self._prefix + key for key in keys]
        with classified():
            if is_versioned:
                targets = [version for name in names for version in self._versions_of(name)]
            else:
                targets = [{"Key": name} for name in names]
            left = set()
            for first in range(0, len(targets), _DELETES_PER_REQUEST):
                left |= self._delete_batch(targets[first : first + _DELETES_PER_REQUEST])
        return [key for key, name in zip(keys, names, strict=True) if name not in left]

    def discard_unfinished(self, keys: Sequence[str]) -> None:
        for key in keys:
            with classified():
                # Key by key: MinIO lists uploads by exact name only.
                uploads = list(self._exact_matches("list_multipart_uploads", self._prefix + key, "Uploads"))
            for upload in uploads:
                with classified(harmless={"NoSuchUpload"}):
                    self._clients.boto.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def scan(self) -> Iterator[StoredObject]:
        with classified():
            for entry in self._listing("list_objects_v2", self._prefix, "Contents"):
                key = entry["Key"].removeprefix(self._prefix)
                if key not in (MARKER_NAME, ""):  # consoles make a folder as an object named like it
                    yield StoredObject(key, entry["Size"])

    def read_marker(self) -> bytes | None:
        with classified(harmless={"NoSuchKey"}):
            return obstore.get(self._clients.quick, self._prefix + MARKER_NAME).bytes().to_bytes()
        return None

    def write_marker(self, marker: bytes) -> None:
        with classified():
            obstore.put(self._clients.quick, self._prefix + MARKER_NAME, marker)

    def swap_marker(self, expected: bytes, marker: bytes) -> bool:
        client, name = self._clients.quick, self._prefix + MARKER_NAME
        with classified(harmless=_CONDITION_FAILED):
            found = obstore.get(client, name)
            tag = (found.meta["e_tag"] or "").strip('"')  # older Ceph takes it only without quotes
            if found.bytes() != expected:
                return False
            obstore.put(client, name, marker, mode={"e_tag": tag})
            return True
        # Either the marker has changed, or this server has no conditional writes.
        return super().swap_marker(expected, marker)

    def close(self) -> None:
        clients, self._connected = self._connected, None
        if clients is not None:
            clients.boto.close()

    @property
    def _clients(self) -> S3Clients:
        """Made on first use, as finding credentials can take a request."""
        with self._connecting:
            if self._connected is None:
                with classified():
                    self._connected = connect(self._url)
            return self._connected

    def _versions_of(self, name: str) -> list[dict[str, str]]:
        entries = self._exact_matches("list_object_versions", name, "Versions", "DeleteMarkers")
        return [{"Key": name, "VersionId": entry["VersionId"]} for entry in entries]

    def _delete_batch(self, targets: list[dict[str, str]]) -> set[str]:
        """The names whose removal the server did not confirm."""
        reply = self._clients.boto.delete_objects(Bucket=self._bucket, Delete={"Objects": targets})
        errors = reply.get("Errors", [])
        answered = {entry.get("Key") for entry in reply.get("Deleted", []) + errors}
        refused = {entry.get("Key") for entry in errors if entry.get("Code") not in _ALREADY_GONE}
        return {target["Key"] for target in targets} - (answered - refused)

    def _exact_matches(self, operation: str, name: str, *fields: str) -> Iterator[Any]:
        return (entry for entry in self._listing(operation, name, *fields) if entry["Key"] == name)

    def _listing(self, operation: str, prefix: str, *fields: str) -> Iterator[Any]:
        for page in self._clients.boto.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=prefix):
            for field in fields:
                yield from page.get(field, [])
