"""Keys that this worker may write to. They are reserved in batches, so a check-in costs one commit."""

import threading
from collections import defaultdict
from functools import partial

from coatcheck_app.catalog import loose_keys
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.queries import Session

_SMALLEST_BATCH, _LARGEST_BATCH = 2, 64


class Leases:
    def __init__(self, database: Database, lease: float) -> None:
        self._database, self._lease = database, round(lease * 1000)
        self._lock = threading.Lock()
        self._spare: dict[str, list[str]] = defaultdict(list)
        self._in_use: set[str] = set()
        self._trusted_until = 0
        self._batch = _SMALLEST_BATCH

    def take(self, store_id: str, now: int) -> str:
        with self._lock:
            if now > self._trusted_until:  # the machine slept, or renewals failed
                self._return_spares()
            if not self._spare[store_id]:
                keys, now = self._database.write(partial(self._reserve, store_id=store_id))
                if not any(self._spare.values()):
                    self._trusted_until = now + self._lease // 2
                self._spare[store_id], self._batch = keys, min(2 * self._batch, _LARGEST_BATCH)
            self._in_use.add(key := self._spare[store_id].pop())
            return key

    def let_go(self, key: str) -> None:
        """Stop renewing a key. Unless it was committed, the sweeper gets it."""
        self._in_use.discard(key)

    def distrust_spares(self) -> None:
        """After a lease was lost, since those reserved with it are likely lost too."""
        self._trusted_until = 0

    def renew(self) -> None:
        """To be called well within half a lease."""
        with self._lock:
            spare, in_use = [key for keys in self._spare.values() for key in keys], self._in_use.copy()
            if not (spare or in_use):
                return

            def renew_all(session: Session) -> int:
                loose_keys.renew(session, in_use, self._lease)
                return session.now + self._lease // 2 if loose_keys.renew(session, spare, self._lease) else 0

            self._trusted_until = self._database.write(renew_all)

    def close(self) -> None:
        with self._lock:
            self._return_spares()

    def _reserve(self, session: Session, store_id: str) -> tuple[list[str], int]:
        return loose_keys.reserve(session, store_id, self._batch, self._lease), session.now

    def _return_spares(self) -> None:
        if spare := [key for keys in self._spare.values() for key in keys]:
            self._spare.clear()
            self._database.write(lambda session: loose_keys.end_leases(session, spare))
