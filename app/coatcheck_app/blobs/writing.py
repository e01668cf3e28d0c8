"""One new blob, from its reserved key to its commit or its removal."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

from coatcheck.errors import CoatcheckError, UnavailableError
from coatcheck_app.blobs import trailers
from coatcheck_app.blobs.cache import CacheFiller
from coatcheck_app.blobs.deleting import delete_claimed, make_room
from coatcheck_app.blobs.fencing import Fence
from coatcheck_app.blobs.frames import FRAME_SIZE, FrameEncoder, FrameSplitter
from coatcheck_app.blobs.keyring import Keyring
from coatcheck_app.blobs.leases import Leases
from coatcheck_app.blobs.sites import Site
from coatcheck_app.blobs.trailers import CheckIn
from coatcheck_app.catalog import loose_keys, payloads
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.payloads import Blob
from coatcheck_app.catalog.queries import Session
from coatcheck_stores import StoreFullError, Writer

T = TypeVar("T")
_TIME_TO_FREE = 0.05


class BlobWriter:
    """`write` chunks of any size, `finish`, `end_lease` in the transaction that records it, and always `close`."""

    def __init__(
        self,
        database: Database,
        leases: Leases,
        keyring: Keyring,
        threads: Executor,
        site: Site,
        fence: Fence,
        tenant: str,
        size: int | None,
        now: int,
    ) -> None:
        self._database, self._leases, self._keyring, self._fence = database, leases, keyring, fence
        self.site, self._tenant, self._size = site, tenant, size
        self._data_key_id = None
        if site.encrypt:
            fence.publish_trailer_keys()
            self._data_key_id = keyring.key_id_of(tenant)
        self.key = leases.take(site.id, now)
        self._encoder = FrameEncoder(site.compress, keyring.cipher(self._data_key_id, self.key))
        self._splitter = FrameSplitter()
        cache = site.cache
        self._filler = CacheFiller(cache, self.key, threads) if cache and (size or 0) <= cache.largest_blob else None
        self._writer: Writer | None = None

    def write(self, chunk: bytes) -> None:
        for frame in self._splitter.split(chunk):
            stored = self._encode(frame)
            if self._writer is None:
                create = partial(self.site.store.create, self.key, self._size)
                self._writer = self.site.call(partial(self._making_room, create, starts_over=True))
            with self.site.translating_errors():
                self._making_room(partial(self._writer.write, stored))

    def finish(self, last_chunk: bytes, check_in: CheckIn) -> Blob:
        """Seal the blob with its trailer. When this returns, it is durable."""
        if self._splitter.buffered + len(last_chunk) > FRAME_SIZE:
            self.write(last_chunk)
            last_chunk = b""
        last_frame = self._splitter.flush(last_chunk)
        stored = self._encode(last_frame) if last_frame else b""
        table = bytes(self._encoder.table)
        trailer = trailers.encode(check_in, self.key, table, self._data_key_id, self._keyring)
        ending = stored + trailer
        with self._filler.finishing() if self._filler else nullcontext():
            if self._writer is None:  # all of it is at hand, so it can be tried again
                self.site.call(partial(self._making_room, partial(self._write_whole, ending), starts_over=True))
            else:
                with self.site.translating_errors():
                    for start in range(0, len(ending), FRAME_SIZE):
                        self._making_room(partial(self._writer.write, ending[start : start + FRAME_SIZE]))
                    self._making_room(self._writer.commit)
        return Blob(self.site.id, self.key, self._data_key_id, self._encoder.stored_size + len(trailer), table)

    def end_lease(self, session: Session, digest: str) -> None:
        if loose_keys.end_leases(session, [self.key]):
            return
        payload = payloads.lock(session, self._tenant, digest)
        if not (payload and payload.blob and payload.blob.blob_key == self.key):  # or else it has been adopted
            self._leases.distrust_spares()
            raise UnavailableError("the upload outlasted its lease, so nothing was stored: send it again")

    def close(self, committed: bool) -> None:
        """Remove the bytes, unless they are a payload's. Whatever fails here is left to the sweeper."""
        self._leases.let_go(self.key)
        if committed:
            return
        if self._writer is not None:
            self._writer.abort()
        with suppress(CoatcheckError):  # no fence is needed: only this process knows what is under the key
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
            writer.write(stored)
            writer.commit()
        except BaseException:
            writer.abort()
            raise

    def _making_room(self, step: Callable[[], T], starts_over: bool = False) -> T:
        """Run a step of the write. A full store gives up its undelete window before it refuses."""
        guess = 0
        while True:
            try:
                return step()
            except StoreFullError as full:
                guess = 2 * guess or max(self._size or 0, self._encoder.stored_size, 1)
                wanted, exact = full.shortfall or guess, full.shortfall is not None
                if not make_room(self._database, self.site, self._fence, wanted, only_if_enough=exact):
                    raise
                if not (starts_over or full.repeatable):
                    raise UnavailableError("the store was full, and has room again: send it again") from full
                if not exact:
                    time.sleep(_TIME_TO_FREE)  # Redis frees memory in the background
