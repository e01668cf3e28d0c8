"""The catalog in one SQLite file, shared by the workers of one machine."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, Generic, TypeVar

from sqlalchemy import URL, NullPool, create_engine

from coatcheck.durable import make_folder, sync_folder
from coatcheck.errors import UnavailableError
from coatcheck_app.catalog.database import Database, Work
from coatcheck_app.catalog.queries import Session

T = TypeVar("T")
_MOST_IDLE_CONNECTIONS = 16


class _Job(Generic[T]):
    result: T
    error: BaseException | None = None
    done = leads = False

    def __init__(self, work: Work[T]) -> None:
        self.work = work
        self.turn = threading.Lock()
        """Released when the job is done, or its thread is to commit for all who wait."""
        self.turn.acquire()


class SqliteDatabase(Database):
    """Writers that arrive during a commit share the next one, and so its sync."""

    local = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            paramstyle="qmark",  # Python 3.11 gives up the GIL for each named parameter
            poolclass=NullPool,
        )
        self._idle: list[sqlite3.Connection] = []  # SQLAlchemy's pool costs more than a point read
        self._waiting: list[_Job[Any]] = []
        self._committing = False
        self._queueing = threading.Lock()
        self._write_lock: FileIO | None = None

    def exists(self) -> bool:
        return self._path.exists()

    def read(self, work: Work[T]) -> T:
        try:
            connection = self._take()
            try:
                return work(Session(connection.cursor(), self.engine.dialect))
            finally:
                self._give_back(connection)
        except sqlite3.Error as error:
            raise self._translated(error) from error

    def write(self, work: Work[T]) -> T:
        job = _Job(work)
        with self._queueing:
            self._waiting.append(job)
            behind, self._committing = self._committing, True
        if behind:
            try:
                job.turn.acquire()
            except BaseException:  # Ctrl-C, in a command
                self._leave_queue(job)
                raise
        if not job.done:
            self._commit_waiting()
        if job.error is not None:
            raise job.error
        return job.result

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        make_folder(self._path.parent)
        with self._lock_file("setup") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.exists():
                self._path.touch(0o600)
                sync_folder(self._path.parent)
            with self.translating_errors(), self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            yield

    @contextmanager
    def as_snapshot_of(self, source: "SqliteDatabase") -> Iterator[None]:
        """Be a consistent copy for the length of the block, and then vanish. One process at a time may do so."""
        with self._lock_file("snapshot") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UnavailableError(f"another backup is writing to {self._path.parent}") from None
            self._remove()
            try:
                self.replace_with(source)
                yield
            finally:
                self._remove()

    def replace_with(self, source: "SqliteDatabase") -> None:
        """Atomically. It copies in one step, as SQLite starts a stepwise copy again after each write to the source."""
        self._path.touch(0o600)
        with self.translating_errors(), closing(source._connect()) as old, closing(self._connect()) as new:
            old.backup(new)
        sync_folder(self._path.parent)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        with self._queueing:
            if self._write_lock and not self._committing:
                self._write_lock.close()
                self._write_lock = None

    def _remove(self) -> None:
        self.close()
        for ending in ("", "-wal", "-shm", "-journal", "-write-lock"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def _commit_waiting(self) -> None:
        with self._queueing:
            jobs, self._waiting = self._waiting, []
        try:
            self._commit(jobs)
        except BaseException as error:
            failure = self._translated(error) if isinstance(error, sqlite3.Error | OSError) else error
            for job in jobs:
                job.error = failure
        with self._queueing:
            self._pass_turn()
        for job in jobs:
            job.done = True
            job.turn.release()

    def _pass_turn(self) -> None:
        if self._waiting:
            self._waiting[0].leads = True
            self._waiting[0].turn.release()
        else:
            self._committing = False

    def _leave_queue(self, job: _Job[Any]) -> None:
        with self._queueing:
            if job in self._waiting:
                self._waiting.remove(job)
                if job.leads:
                    self._pass_turn()

    def _commit(self, jobs: list[_Job[Any]]) -> None:
        connection = self._take()
        try:
            # Workers queue on a file lock, as SQLite's own busy handler polls and can starve one of them.
            self._write_lock = self._write_lock or self._lock_file("write")
            fcntl.flock(self._write_lock, fcntl.LOCK_EX)
            session = self._begin(cursor := connection.cursor())
            try:
                for job in jobs:
                    job.result = job.work(session)
            except Exception:
                if len(jobs) == 1:
                    raise
                connection.rollback()  # a savepoint for each job costs more than running them all again now and then
                session = self._begin(cursor)
                for job in jobs:
                    self._run_apart(job, session, cursor)
            cursor.execute("COMMIT")
        except BaseException:
            connection.rollback()
            raise
        finally:
            if self._write_lock:
                fcntl.flock(self._write_lock, fcntl.LOCK_UN)
            self._give_back(connection)

    def _begin(self, cursor: sqlite3.Cursor) -> Session:
        cursor.execute("BEGIN IMMEDIATE")
        session = Session(cursor, self.engine.dialect)
        _ = session.now
        return session

    def _run_apart(self, job: _Job[Any], session: Session, cursor: sqlite3.Cursor) -> None:
        """So that its failure undoes no other job."""
        cursor.execute("SAVEPOINT job")
        try:
            job.result = job.work(session)
        except Exception as error:
            if not cursor.connection.in_transaction:  # SQLite undid all of it, as it may on a full disk
                raise
            cursor.execute("ROLLBACK TO job")
            job.error = self._translated(error) if isinstance(error, sqlite3.Error) else error
        cursor.execute("RELEASE job")

    def _lock_file(self, purpose: str) -> FileIO:
        return FileIO(os.open(f"{self._path}-{purpose}-lock", os.O_RDONLY | os.O_CREAT, 0o600))

    def _take(self) -> sqlite3.Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def _give_back(self, connection: sqlite3.Connection) -> None:
        if len(self._idle) < _MOST_IDLE_CONNECTIONS and not connection.in_transaction:
            self._idle.append(connection)
        else:
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864"
        )
        return connection
