"""Master key wraps tenant's data key, which derives each blob's key. So rotation rewrites no blob.

A blob's trailer has its tenant's data key, encrypted with the trailer key. Each store's marker has that one, wrapped.
So the master key and the store are enough to read everything.
"""

import hmac
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from coatcheck.errors import ConfigurationError, CorruptError, UnavailableError
from coatcheck_app.catalog import data_keys
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.queries import Row, Session

_NONCE_SIZE = 12
WITNESS = ""
"""No tenant's name. Its data key is the trailer key, and shows which master key the catalog expects."""


class WrappedKey(NamedTuple):
    id: str
    master_key_id: str
    wrapped: bytes


class Keyring:
    def __init__(self, database: Database, master_keys: Sequence[bytes]) -> None:
        self._database = database
        self._masters = {hmac.digest(key, b"master key id", "sha256")[:8].hex(): AESGCM(key) for key in master_keys}
        self._current = next(iter(self._masters), "")
        self._keys: dict[str, bytes] = {}
        self._trailer_key_id: str | None = None

    def check(self) -> None:
        if missing := self._database.read(data_keys.masters_in_use) - self._masters.keys():
            fault = "is not the one given" if self._masters else "is missing: set COATCHECK_MASTER_KEY"
            raise ConfigurationError(f"this catalog's data is encrypted, and its master key ({missing.pop()}) {fault}")

    def key_id_of(self, tenant: str) -> str:
        # Asked every time: after a failover or a restore, a key that we remember may be in no catalog.
        row = self._database.read(lambda session: data_keys.by_tenant(session, tenant))
        row = row or self._database.write(
            lambda session: self._add(session, tenant, secrets.token_hex(8), secrets.token_bytes(32))
        )
        if row.id not in self._keys:
            self._keys[row.id] = self._unwrap(row)
        return str(row.id)

    def has(self, key_id: str | None) -> bool:
        """Whether `cipher` needs no catalog."""
        return key_id is None or key_id in self._keys

    def trailer_key_id(self) -> str:
        self._trailer_key_id = self._trailer_key_id or self.key_id_of(WITNESS)
        return self._trailer_key_id

    def data_key(self, key_id: str) -> bytes:
        if key_id not in self._keys:
            if (row := self._database.read(lambda session: data_keys.by_id(session, key_id))) is None:
                raise CorruptError(f"the data key {key_id} is missing from the catalog")
            self._keys[key_id] = self._unwrap(row)
        return self._keys[key_id]

    def cipher(self, key_id: str | None, blob_key: str) -> AESGCM | None:
        return None if key_id is None else AESGCM(hmac.digest(self.data_key(key_id), blob_key.encode(), "sha256"))

    def for_marker(self, marked: Sequence[WrappedKey]) -> tuple[WrappedKey, ...]:
        """The marker's trailer keys and ours, wrapped as the catalog now has them. None is ever dropped."""

        def read(session: Session) -> list[Row]:
            return [data_keys.by_tenant(session, WITNESS), *(data_keys.by_id(session, key.id) for key in marked)]

        rows = filter(None, self._database.read(read)) if self._masters else ()
        ours = [WrappedKey(row.id, row.master_key_id, row.wrapped) for row in rows]
        return tuple({key.id: key for key in (*marked, *ours)}.values())

    def learn(self, marked: Sequence[WrappedKey]) -> bool:
        """Open a marker's trailer keys, which the catalog may have lost. False if it has some, and none opens."""
        for key in marked:
            with suppress(UnavailableError, CorruptError):
                self._keys[key.id] = self._unwrap(key)
        return not marked or any(key.id in self._keys for key in marked)

    def remember(self, keys: Mapping[str, tuple[str, bytes]]) -> None:
        """A trailer's keys, so that its blob can be read before the catalog has them."""
        self._keys.update({key_id: key for key_id, (_, key) in keys.items()})

    def restore(self, session: Session, keys: Mapping[str, tuple[str, bytes]]) -> None:
        """Put a trailer's keys back in the catalog. If a tenant has a newer one, it is filed under no tenant."""
        for key_id, (tenant, key) in keys.items():
            if not data_keys.by_id(session, key_id) and self._add(session, tenant, key_id, key).id != key_id:
                self._add(session, f"/{key_id}", key_id, key)

    def rotate(self) -> int:
        """Wrap every data key with the current master key. Gives how many were not."""
        if not self._masters:
            raise ConfigurationError("there is no master key: set COATCHECK_MASTER_KEY")

        def rewrap_some(session: Session) -> int:
            rows = data_keys.lock_under_other_masters(session, self._current, 500)
            for row in rows:
                data_keys.rewrap(session, row.id, self._current, self._wrap(self._current, row.id, self._unwrap(row)))
            return len(rows)

        return sum(iter(lambda: self._database.write(rewrap_some), 0))

    def _add(self, session: Session, tenant: str, key_id: str, key: bytes) -> Row:
        # Under the catalog's master key, not ours: mid-rotation, other replicas may have only that one.
        witness = data_keys.lock_of_tenant(session, WITNESS)
        master_id = witness.master_key_id if witness else self._current
        return data_keys.add(session, key_id, tenant, master_id, self._wrap(master_id, key_id, key))

    def _master(self, master_id: str) -> AESGCM:
        if master_id not in self._masters:
            raise UnavailableError(f"this replica lacks the master key {master_id}: restart it with that key")
        return self._masters[master_id]

    def _wrap(self, master_id: str, key_id: str, key: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_SIZE)
        return nonce + self._master(master_id).encrypt(nonce, key, key_id.encode())

    def _unwrap(self, row: Row) -> bytes:
        nonce, sealed = row.wrapped[:_NONCE_SIZE], row.wrapped[_NONCE_SIZE:]
        try:
            return self._master(row.master_key_id).decrypt(nonce, sealed, row.id.encode())
        except InvalidTag:
            raise CorruptError(f"the data key {row.id} is damaged in the catalog") from None
