"""`sqlite:///path` and `postgresql://`: a blob is numbered rows of one table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import sqlalchemy as sa

from coatcheck.units import MIB
from coatcheck_stores.chunks import Chunks, ChunkWriter, chunk_numbers, join_chunks
from coatcheck_stores.errors import BlobMissingError, StoreUnavailableError
from coatcheck_stores.interface import Store, StoredObject, Writer
from coatcheck_stores.sql_postgresql import Postgresql
from coatcheck_stores.sql_sqlite import Sqlite
from coatcheck_stores.sql_tables import chunks, markers

_PAGE = 1000
_ROWS_PER_DELETE = 256

_OF_BLOB = chunks.c.key == sa.bindparam("key")
_COUNT = sa.select(sa.func.count()).where(_OF_BLOB)
_ANY_CHUNK = sa.select(chunks.c.number).where(_OF_BLOB).limit(1)
_READ = sa.select(chunks.c.number, chunks.c.data).where(
    _OF_BLOB, chunks.c.number.between(sa.bindparam("first"), sa.bindparam("last"))
)
_SCAN = (
    sa.select(chunks.c.key, sa.func.sum(sa.func.length(chunks.c.data)))
    .where(chunks.c.key > sa.bindparam("after"))
    .group_by(chunks.c.key)
    .order_by(chunks.c.key)
    .limit(_PAGE)
)
_SOME_CHUNKS = (
    sa.select(chunks.c.key, chunks.c.number)
    .where(chunks.c.key.in_(sa.bindparam("keys", expanding=True)))
    .limit(_ROWS_PER_DELETE)
)
_DELETE_SOME = chunks.delete().where(sa.tuple_(chunks.c.key, chunks.c.number).in_(_SOME_CHUNKS))


class SqlStore(Store):
    read_size = 2 * MIB

    def __init__(self, url: str) -> None:
        self._database = Sqlite(url) if url.lower().startswith("sqlite:") else Postgresql(url)
        self.remote = isinstance(self._database, Postgresql)
        self.read_parallelism = 2 if self.remote else 1
        self._save_chunk, self._save_marker = self._upsert(chunks), self._upsert(markers)

    def check(self) -> None:
        with self._classified():
            self._database.set_up()

    def create(self, key: str, size: int | None) -> Writer:
        return ChunkWriter(partial(self._save, key), partial(self._count, key))

    def read(self, key: str, start: int, end: int) -> bytes:
        numbers = chunk_numbers(start, end)
        with self._reading() as connection:
            rows = connection.execute(_READ, {"key": key, "first": numbers[0], "last": numbers[-1]}).all()
            if not rows and connection.scalar(_ANY_CHUNK, {"key": key}) is None:
                raise BlobMissingError(key)
        return join_chunks({row.number: row.data for row in rows}, start, end)

    def delete(self, keys: Sequence[str]) -> Collection[str]:
        # Short transactions, so that a huge blob does not keep other writers waiting.
        while True:
            with self._writing() as connection:
                connection.execute(_DELETE_SOME, {"keys": list(keys)})
                if connection.scalar(_SOME_CHUNKS.limit(1), {"keys": list(keys)}) is None:
                    return keys

    def scan(self) -> Iterator[StoredObject]:
        after = ""
        while True:
            with self._reading() as connection:
                page = [StoredObject(*row) for row in connection.execute(_SCAN, {"after": after})]
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1].key

    def read_marker(self) -> bytes | None:
        with self._reading() as connection:
            marker: bytes | None = connection.scalar(sa.select(markers.c.data))
        return marker

    def write_marker(self, marker: bytes) -> None:
        with self._writing() as connection:
            connection.execute(self._save_marker, {"id": 1, "data": marker})

    def swap_marker(self, expected: bytes, marker: bytes) -> bool:
        with self._writing() as connection:
            return (
                connection.execute(markers.update().where(markers.c.data == expected).values(data=marker)).rowcount > 0
            )

    def close(self) -> None:
        self._database.engine.dispose()

    def _save(self, key: str, batch: Chunks) -> None:
        rows = [{"key": key, "number": number, "data": data} for number, data in batch.items()]
        with self._writing() as connection:
            connection.execute(self._save_chunk, rows)

    def _count(self, key: str) -> int:
        with self._reading() as connection:
            return connection.execute(_COUNT, {"key": key}).scalar_one()

    def _upsert(self, table: sa.Table) -> sa.Insert:
        insert = self._database.insert(table)
        return insert.on_conflict_do_update(index_elements=table.primary_key, set_={"data": insert.excluded.data})

    @contextmanager
    def _reading(self) -> Iterator[sa.Connection]:
        with self._classified(), self._database.engine.connect() as connection:
            yield connection

    @contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        with self._classified(), self._database.durable_transaction() as connection:
            yield connection

    @contextmanager
    def _classified(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise self._database.classify(error.orig or error) from None
        except sa.exc.TimeoutError:
            raise StoreUnavailableError("every connection to the database is busy") from None
