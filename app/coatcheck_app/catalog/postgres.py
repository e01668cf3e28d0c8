"""The catalog in PostgreSQL, shared by any number of replicas."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from sqlalchemy import URL, create_engine, event, inspect

from coatcheck_app.catalog.database import CatalogError, Database, Work
from coatcheck_app.catalog.queries import Session
from coatcheck_app.catalog.schema import identity
from coatcheck_stores.impatient_postgresql import ImpatientConnection, NoAnswerError

T = TypeVar("T")

_SETUP_LOCK = int.from_bytes(b"coatchec")
_DEADLOCK = "40P01"
_ATTEMPTS = 4
_CHECKED = "coatcheck.checked"
_STATUS_OF_COMMIT = f"""
    SELECT to_regclass('{identity.name}')::oid, pg_is_in_recovery(),
        CASE WHEN %(id)s::bigint >= txid_snapshot_xmax(txid_current_snapshot()) THEN 'unborn'
        ELSE txid_status(%(id)s::bigint) END
"""
# A server that vanishes without closing its sockets must become an error, not a hang.
_CONNECTION_DEFAULTS = {
    "application_name": "coatcheck",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}


class PostgresDatabase(Database):
    """Read committed, with row locks: a payload's row before its holds, and a tenant's usage last."""

    local = False

    def __init__(self, url: URL, patience: float | None) -> None:
        self._patience = patience
        self._table_id: int | None = None
        self._last_commit: int | None = None
        self.engine = create_engine(
            url.set(query={**_CONNECTION_DEFAULTS, **url.query}),
            isolation_level="AUTOCOMMIT",
            pool_size=10,
            max_overflow=0,
            pool_timeout=20,
            pool_use_lifo=True,
            pool_reset_on_return=None,
        )
        event.listen(self.engine, "do_connect", self._connect)
        event.listen(self.engine, "connect", _configure)

    def exists(self) -> bool:
        with self.translating_errors():
            return inspect(self.engine).has_table(identity.name)

    def read(self, work: Work[T]) -> T:
        return self._attempt(work, transaction=False)

    def write(self, work: Work[T]) -> T:
        return self._attempt(work, transaction=True)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self.translating_errors(), self.engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            driver.patience = None  # another replica's migration may take long
            connection.detach()  # closing it then frees the lock, come what may
            connection.exec_driver_sql(f"SELECT pg_advisory_lock({_SETUP_LOCK})")
            yield

    def _connect(self, _dialect: Any, _record: Any, arguments: Any, options: Any) -> ImpatientConnection:
        connection = ImpatientConnection.connect(*arguments, **options)
        connection.patience = self._patience
        return connection

    def _attempt(self, work: Work[T], transaction: bool, attempts: int = _ATTEMPTS) -> T:
        with self.translating_errors(), closing(self.engine.raw_connection()) as pooled:
            connection: Any = pooled.driver_connection
            committing = False
            try:
                session = Session(cursor := connection.cursor(), self.engine.dialect)
                if not pooled.info.get(_CHECKED):
                    pooled.info[_CHECKED] = self._check_last_commit(cursor)
                if not transaction:
                    return work(session)
                cursor.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                _ = session.now
                result = work(session)
                committing = True
                (committed,) = cursor.execute("SELECT txid_current_if_assigned(); COMMIT", prepare=False).fetchone()
                self._last_commit = committed or self._last_commit
                return result
            except BaseException as error:
                if lost := connection.closed:
                    pooled.invalidate()
                    self.engine.dispose()  # after a restart, the idle connections are dead too
                else:
                    _roll_back(pooled)
                passing = lost or getattr(error, "sqlstate", None) == _DEADLOCK
                if committing or attempts == 1 or not passing or isinstance(error, NoAnswerError):
                    raise
        return self._attempt(work, transaction, attempts - 1)

    def _check_last_commit(self, cursor: Any) -> bool:
        """On a new connection, which may lead to a promoted standby. False if it is not promoted yet."""
        last = self._last_commit
        table_id, standby, status = cursor.execute(_STATUS_OF_COMMIT, {"id": last}).fetchone()
        if table_id != self._table_id:  # a logical copy, whose transactions have other numbers
            self._table_id, self._last_commit = table_id, None
        elif not standby and status in ("unborn", "aborted", "in progress"):
            self.lost_commits, self._last_commit = True, None
        return not standby


def _roll_back(pooled: Any) -> None:
    try:
        pooled.rollback()
    except BaseException:
        pooled.invalidate()
        raise


def _configure(connection: Any, _: Any) -> None:
    # Acknowledged means durable, and a frozen replica must not keep its row locks.
    if connection.execute("SELECT current_setting('fsync') = 'off'").fetchone()[0]:
        connection.close()
        raise CatalogError("this PostgreSQL would lose the catalog in a power cut: set fsync = on")
    connection.execute(
        "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
    )
    connection.execute("SET idle_in_transaction_session_timeout = '60s'")
