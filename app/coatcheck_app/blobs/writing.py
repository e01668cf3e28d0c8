"""One new blob, from its reserved key to its commit or its removal."""

from concurrent.futures import Executor
from contextlib import nullcontext, suppress

from coatcheck.errors import CoatcheckError, UnavailableError
from coatcheck_app.blobs.cache import CacheFiller
from coatcheck_app.blobs.deleting import delete_claimed
from coatcheck_app.blobs.frames import FRAME_SIZE, FrameEncoder, FrameSplitter
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.leases import Leases
from coatcheck_app.blobs.sites import Site
from coatcheck_app.catalog import loose_keys, payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.payloads import Blob
from coatcheck_app.catalog.queries import Session
from coatcheck_stores import Writer


class BlobWriter:
    """`write` chunks of any size, `finish`, `end_lease` in the transaction that records it, and always `close`."""

    def __init__(
        self,
        database: Database,
        leases: Leases,
        keyring: Keyring,
        threads: Executor,
        site: Site,
        tenant: str,
        size: int | None,
        now: int,
    ) -> None:
        self._database, self._leases, self.site, self._size = database, leases, site, size
        self._data_key_id = keyring.key_id_of(tenant) if site.encrypt else None
        self.key = leases.take(site.id, now)
        self._encoder = FrameEncoder(site.compress, keyring.cipher(self._data_key_id, self.key))
        self._splitter = FrameSplitter()
        cache = site.cache
        self._filler = CacheFiller(cache, self.key, threads) if cache and (size or 0) <= cache.largest_blob else None
        self._writer: Writer | None = None

    def write(self, chunk: bytes) -> None:
        for frame in self._splitter.split(chunk):
            stored = self._encode(frame)
            with self.site.translating_errors():
                self._writer = self._writer or self.site.call(lambda: self.site.store.create(self.key, self._size))
                self._writer.write(stored)

    def finish(self, last_chunk: bytes) -> Blob:
        """When this returns, the blob is durable."""
        if self._splitter.buffered + len(last_chunk) > FRAME_SIZE:
            self.write(last_chunk)
            last_chunk = b""
        last_frame = self._splitter.flush(last_chunk)
        stored = self._encode(last_frame) if last_frame else b""
        with self._filler.finishing() if self._filler else nullcontext():
            if self._writer is None:  # all of it is at hand, so it can be tried again
                self.site.call(lambda: self._write_whole(stored))
            else:
                with self.site.translating_errors():
                    self._write_last(self._writer, stored)
        return Blob(self.site.id, self.key, self._data_key_id, self._encoder.stored_size, bytes(self._encoder.table))

    def end_lease(self, session: Session) -> None:
        if not loose_keys.end_leases(session, [self.key]):
            raise UnavailableError("the upload outlasted its lease, so nothing was stored: send it again")

    def close(self, committed: bool) -> None:
        """Remove the bytes, unless they are a payload's. Whatever fails here is left to the sweeper."""
        self._leases.let_go(self.key)
        if committed:
            return
        if self._writer is not None:
            self._writer.abort()
        with suppress(CoatcheckError):
            if self._database.write(self._abandon):
                delete_claimed(self._database, self.site, {self.key: loose_keys.ABANDONED})

    def _abandon(self, session: Session) -> bool:
        # A commit whose reply was lost may have happened. Locking the key waits for one still under way.
        if loose_keys.lock(session, self.key) is None and payloads.is_blob(session, self.site.id, self.key):
            return False
        loose_keys.queue(session, self.site.id, [self.key], loose_keys.ABANDONED, claimed=True)
        return True

    def _encode(self, frame: bytes) -> bytes:
        stored = self._encoder.encode(frame)
        if self._filler:
            self._filler.add(stored)
        return stored

    def _write_whole(self, stored: bytes) -> None:
        writer = self.site.store.create(self.key, len(stored))
        try:
            self._write_last(writer, stored)
        except BaseException:
            writer.abort()
            raise

    @staticmethod
    def _write_last(writer: Writer, stored: bytes) -> None:
        if stored:
            writer.write(stored)
        writer.commit()
