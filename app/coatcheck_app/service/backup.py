"""Backing up a running service's SQLite catalog and its store, into a folder that can be served."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from coatcheck.durable import make_folder, replacing
from coatcheck.errors import ConfigurationError
from coatcheck.local import ADMIN_KEY_FILE
from coatcheck_app.blobs.frames import DamagedFrameError, FrameTable
from coatcheck_app.blobs.markers import Marker
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import fences, identity, payloads, usage
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.migrating import upgrade
from coatcheck_app.catalog.payloads import Blob, Payload
from coatcheck_app.catalog.queries import Session
from coatcheck_app.catalog.sqlite import SqliteDatabase
from coatcheck_app.service import reading, times
from coatcheck_app.service.core import Service
from coatcheck_app.service.walking import Progress, listing, stored_in, walk
from coatcheck_stores import BLOB_KEY, MARKER_NAME, BlobMissingError, open_store

_NEWEST_KEY_FILE = "coatcheck-backup.txt"
"""Marks a folder as a backup, and has the newest blob key that a backup put there."""


@dataclass
class BackupReport:
    payloads: int = 0
    copied: int = 0
    copied_bytes: int = 0
    removed: int = 0
    """Blobs of an earlier backup that the service has deleted since."""
    failures: list[str] = field(default_factory=list)


def back_up(service: Service, folder: Path, progress: Progress) -> BackupReport:
    """Add blobs, replace the catalog, and only then remove blobs, so that the folder is always a whole backup."""
    database, sites = service.database, list(service.sites)
    if not isinstance(database, SqliteDatabase) or len(sites) > 1:
        raise ConfigurationError(
            "this command backs up a SQLite catalog with one store: for others, see docs/backup.md"
        )
    marker = service.fences[sites[0].id].read_marker()
    if folder.resolve() == service.settings.data_dir.resolve():
        raise ConfigurationError(f"{folder} is the service's own data folder: give another")
    if store := next((each for each in folder.resolve().parents if (each / MARKER_NAME).exists()), None):
        raise ConfigurationError(f"{folder} is inside the store {store}: give a folder outside it")
    if not (folder / _NEWEST_KEY_FILE).exists():
        if folder.exists() and any(path.name != "lost+found" for path in folder.iterdir()):
            raise ConfigurationError(f"{folder} is not empty, and is no backup: give a new folder")
        make_folder(folder)
        _write(folder / _NEWEST_KEY_FILE, b"")
    with (
        closing(SqliteDatabase(folder / "draft.db")) as draft,
        draft.as_snapshot_of(database),
        closing(SqliteDatabase(folder / "catalog.db")) as former,
    ):
        if _is_earlier_backup(former, marker, folder):
            _require_nothing_forgotten(former, draft, marker, folder, service.settings.tombstone_ttl)
        backup = _Backup(service, sites[0], folder, draft)
        backup.target.call(backup.target.store.check)
        backup.target.call(partial(replace(marker, as_read=None).write, backup.target.store))
        backup.add_blobs(progress)
        draft.write(partial(fences.set_pause_of_all, reason="backup"))
        newest = (folder / _NEWEST_KEY_FILE).read_text()
        _write(folder / _NEWEST_KEY_FILE, max(newest, _newest_key(draft, marker)).encode())
        if (admin_key := service.settings.data_dir / ADMIN_KEY_FILE).exists():
            _write(folder / ADMIN_KEY_FILE, admin_key.read_bytes())
        former.replace_with(draft)
        backup.remove_other_blobs()
    return backup.report


class _Backup:
    def __init__(self, service: Service, source: Site, folder: Path, draft: Database) -> None:
        self._service, self._source, self._draft = service, source, draft
        self.target = Site(source.id, "backup", open_store((folder / "blobs").absolute().as_uri()), False, False, None)
        self.report = BackupReport()

    def add_blobs(self, progress: Progress) -> None:
        _, total, last_key = self._draft.read(partial(payloads.count_in_store, store_id=self._source.id))
        done = 0
        for payload, _, copied in walk(self._draft, self._source, last_key, self._add):
            self.report.copied += copied > 0
            self.report.copied_bytes += copied
            progress(min(done := done + payload.size, total), total)
        self.report.payloads = self._draft.read(usage.total).payloads

    def remove_other_blobs(self) -> None:
        for page in listing(self.target):
            keys = [key for key, _ in page if BLOB_KEY.fullmatch(key)]
            named = self._draft.read(partial(payloads.blob_keys_among, store_id=self._source.id, keys=keys))
            others = [key for key in keys if key not in named]
            self.report.removed += len(self.target.call(partial(self.target.store.delete, others)))

    def _add(self, payload: Payload, blob: Blob) -> int:
        """Gives the bytes copied. If the service has deleted or replaced the blob since, the draft follows it."""
        if self._has(blob):
            return 0
        find = partial(payloads.find, tenant=payload.tenant, digest=payload.digest)
        while (drafted := self._draft.read(find)) and drafted.blob:
            try:
                return self._copy(drafted.blob)
            except reading.BAD_BLOB:
                self.target.call(partial(self.target.store.delete, [drafted.blob.blob_key]))
            live = self._service.database.read(find)
            if live and live.blob == drafted.blob:
                if not self._source.store.volatile:
                    self.report.failures.append(
                        f"tenant {payload.tenant!r}: the payload {payload.digest} is damaged or missing"
                    )
                break
            self._draft.write(partial(_follow, drafted=drafted, live=live))
        return 0

    def _has(self, blob: Blob) -> bool:
        """Blobs never change, so one of the right length is done. An interrupted copy is shorter."""
        try:
            last = max(blob.stored_size - 1, 0)
            return (
                len(self.target.call(partial(self.target.store.read, blob.blob_key, last, last + 2)))
                == blob.stored_size - last
            )
        except BlobMissingError:
            return False

    def _copy(self, blob: Blob) -> int:
        with self.target.translating_errors():
            writer = self.target.store.create(blob.blob_key, blob.stored_size)
            try:
                for piece in _checked_bytes(self._source, blob):
                    writer.write(piece)
                writer.commit()
            finally:
                writer.abort()
        return blob.stored_size


def _checked_bytes(site: Site, blob: Blob) -> Iterator[bytes]:
    """The blob as it is stored, with each frame checked."""
    table = FrameTable(blob.frames)
    for index in range(len(table)):
        stored = site.call(partial(site.store.read, blob.blob_key, table.offset(index), table.offset(index + 1)))
        if not table.split(range(index, index + 1), stored):
            raise DamagedFrameError(f"frame {index} fails its checksum")
        yield stored
    if (start := table.offset(len(table))) < blob.stored_size:
        yield site.call(partial(site.store.read, blob.blob_key, start, blob.stored_size))


def _follow(session: Session, drafted: Payload, live: Payload | None) -> None:
    if live and live.blob:
        payloads.replace_blob(session, drafted, live.blob)
    else:
        if live:
            payloads.save_ends(session, [live])
        payloads.forget_blobs(session, [drafted])


def _is_earlier_backup(former: SqliteDatabase, marker: Marker, folder: Path) -> bool:
    """False if the folder has no catalog yet. Raises if it has one that must not be replaced."""
    if not former.exists():
        return False
    upgrade(former)
    if not (stores := former.read(identity.known_stores)):  # the first backup was interrupted
        return False
    if former.read(identity.read).id != marker.catalog_id:
        raise ConfigurationError(f"{folder} is the backup of another service: give a new folder")
    has_new_blobs = _newest_key(former, marker) > (folder / _NEWEST_KEY_FILE).read_text()
    if has_new_blobs or not any(row.pause_reason for row in stores):
        raise ConfigurationError(
            f"{folder} has been in service since it was a backup, so it may have newer data: give a new folder"
        )
    return True


def _require_nothing_forgotten(
    former: Database, draft: Database, marker: Marker, folder: Path, tombstone_ttl: float
) -> None:
    """A catalog that was rolled back or made again must not remove what may be a payload's last copy."""
    backed_up_at = times.milliseconds((folder / _NEWEST_KEY_FILE).stat().st_mtime)
    tombstones_since = draft.read(lambda session: session.now) - times.milliseconds(tombstone_ttl)
    for payload, _ in stored_in(former, marker.store_id, _newest_key(former, marker)):
        known = draft.read(partial(payloads.find, tenant=payload.tenant, digest=payload.digest))
        if known.end_reason == "deleted" if known else min(payload.ends_at, backed_up_at) > tombstones_since:
            raise ConfigurationError(
                f"{folder} has payloads that this catalog has lost, such as {payload.digest}: "
                "keep it, or restore from it, and give a new folder"
            )


def _newest_key(database: Database, marker: Marker) -> str:
    return database.read(partial(payloads.count_in_store, store_id=marker.store_id))[2]


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
