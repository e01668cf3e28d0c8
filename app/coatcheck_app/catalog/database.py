"""Connections and transactions, on SQLite or PostgreSQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from sqlalchemy import Engine, exc

from coatcheck.errors import CoatcheckError, StorageFullError, UnavailableError
from coatcheck_app.catalog.queries import Session

T = TypeVar("T")
Work = Callable[[Session], T]


class CatalogError(UnavailableError):
    """In the driver's words, which name hosts and paths: for operators, and not for callers."""


class Database(ABC):
    engine: Engine
    local: bool
    """Whether a point read is quicker than handing it to a thread."""

    lost_commits = False
    """Set on finding that a commit which this process saw succeed is no longer there, as after a failover."""

    @abstractmethod
    def read(self, work: Work[T]) -> T:
        """Each statement sees the latest commit. `work` may be run again."""

    @abstractmethod
    def write(self, work: Work[T]) -> T:
        """One durable transaction, undone if `work` raises. `work` may be run again, and does no other I/O.

        After `UnavailableError` it may or may not have committed.
        """

    @abstractmethod
    def exclusively(self) -> AbstractContextManager[None]:
        """Keep out every other process that is migrating or starting up."""

    @abstractmethod
    def exists(self) -> bool: ...

    def close(self) -> None:
        self.engine.dispose()

    def __str__(self) -> str:
        return self.engine.url.set(drivername=self.engine.name, query={}).render_as_string(hide_password=True)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (exc.DBAPIError, exc.TimeoutError, self.engine.dialect.loaded_dbapi.Error) as error:
            raise self._translated(getattr(error, "orig", error)) from error

    def _translated(self, error: Exception) -> CoatcheckError:
        reason = " ".join(str(error).split())
        if (name := getattr(error, "sqlite_errorname", None)) in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            return CatalogError(
                f"the catalog {self} is damaged ({reason}): move it aside, with its -wal and -shm files, "
                "and restore it from a backup, or else run `coatcheck recover`"
            )
        if name == "SQLITE_FULL" or getattr(error, "sqlstate", None) == "53100":
            return StorageFullError("the catalog's disk is full")
        return CatalogError(f"the catalog failed: {reason}")
