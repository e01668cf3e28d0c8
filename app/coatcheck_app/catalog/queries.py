"""Core statements, compiled once for each database and run on its driver's cursor.

Executing through SQLAlchemy costs several times as much as SQLite's own work on these point queries.
"""

from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import BigInteger, ClauseElement, ColumnElement, Table, bindparam, case, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from coatcheck.errors import UnavailableError
from coatcheck_app.catalog.schema import identity

BATCH = 256
"""Rows in one transaction: enough to be quick, and few enough not to keep check-ins waiting."""

Row = Any
Insert = Callable[[Table], postgresql.Insert | sqlite.Insert]


class _Compiled:
    """A statement as one driver takes it."""

    def __init__(self, sql: Any) -> None:
        self.text = str(sql)
        self._constants = {name: bind.value for bind, name in sql.bind_names.items() if not bind.required}
        self._order: list[str] | None = sql.positiontup
        self.row_type: Any = None

    def arguments(self, values: Mapping[str, Any]) -> Any:
        values = {**self._constants, **values} if self._constants else values
        return values if self._order is None else tuple(map(values.__getitem__, self._order))


class Query:
    def __init__(self, statement: ClauseElement | Callable[[Insert], ClauseElement]) -> None:
        """An upsert is given as a function of the dialect's `insert`."""
        self._statement = statement
        self._compiled: dict[str, _Compiled] = {}

    def compiled(self, dialect: Dialect) -> _Compiled:
        if (known := self._compiled.get(dialect.name)) is None:
            statement = self._statement
            if not isinstance(statement, ClauseElement):
                statement = statement(sqlite.insert if dialect.name == "sqlite" else postgresql.insert)
            known = self._compiled[dialect.name] = _Compiled(statement.compile(dialect=dialect))
        return known


class Session:
    """A connection, inside a transaction if it came from `Database.write`."""

    def __init__(self, cursor: Any, dialect: Dialect) -> None:
        self._cursor, self._dialect = cursor, dialect
        self._now: int | None = None

    @property  # in Python 3.11 all instances of a `cached_property` wait on one lock
    def now(self) -> int:
        """One time for the whole transaction, taken before it waits for any lock."""
        if self._now is None:
            self._now = self.read_clock()
        return self._now

    def read_clock(self) -> int:
        return checked_clock(self.one(_NOW))

    def run(self, query: Query, /, **parameters: Any) -> int:
        """The number of rows changed."""
        sql = query.compiled(self._dialect)
        changed: int = self._cursor.execute(sql.text, sql.arguments(parameters)).rowcount
        return changed

    def run_each(self, query: Query, rows: Iterable[Mapping[str, Any]], /, **shared: Any) -> int:
        sql = query.compiled(self._dialect)
        if not (batch := [sql.arguments({**shared, **row}) for row in rows]):
            return 0
        self._cursor.executemany(sql.text, batch)
        changed: int = self._cursor.rowcount
        return changed

    def rows(self, query: Query, /, **parameters: Any) -> list[Row]:
        return self._rows(query, parameters)

    def one(self, query: Query, /, **parameters: Any) -> Row:
        """The first row, or None."""
        rows = self._rows(query, parameters)
        return rows[0] if rows else None

    def _rows(self, query: Query, parameters: Mapping[str, Any]) -> list[Row]:
        sql = query.compiled(self._dialect)
        if not (rows := self._cursor.execute(sql.text, sql.arguments(parameters)).fetchall()):
            return []
        if sql.row_type is None:
            names = [column[0] for column in self._cursor.description]
            sql.row_type = namedtuple("Row", names, rename=True)  # type: ignore[misc]
        return list(map(sql.row_type._make, rows))


class _WallClock(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


@compiles(_WallClock, "sqlite")
def _sqlite_clock(*_: Any, **__: Any) -> str:
    return "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)"


@compiles(_WallClock, "postgresql")
def _postgresql_clock(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)"


CLOCK = ((_WallClock() + identity.c.clock_offset).label("now"), identity.c.retired)
"""Select these to learn the time in the same round trip, and pass the row to `checked_clock`."""
_NOW = Query(select(*CLOCK))


def checked_clock(row: Row) -> int:
    if row.retired:
        raise UnavailableError("this catalog has been copied to another database, and no longer serves")
    now: int = row.now
    return now


def number(name: str) -> ColumnElement[int]:
    return bindparam(name, type_=BigInteger())


def greater(left: ColumnElement[int], right: ColumnElement[int]) -> ColumnElement[int]:
    return case((left > right, left), else_=right)


def lesser(left: ColumnElement[int], right: ColumnElement[int]) -> ColumnElement[int]:
    return case((left < right, left), else_=right)


def matching(table: Table, *names: str) -> list[ColumnElement[bool]]:
    """Each of these columns equals the parameter of its name."""
    return [table.c[name] == bindparam(name) for name in names]


def among(column: ColumnElement[str]) -> ColumnElement[bool]:
    """The column is one of the values that were given to `candidates`."""
    return column.in_([bindparam(name) for name in candidates([])])


def candidates(values: Sequence[str]) -> dict[str, str]:
    """Up to `BATCH` values, padded so that one compiled statement takes any number."""
    return {f"candidate_{n}": values[n] if n < len(values) else "" for n in range(BATCH)}


def parameters(*names: str) -> dict[str, Any]:
    """Each of these columns takes the parameter of its name."""
    return {name: bindparam(name) for name in names}
