import errno
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from coatcheck.errors import LockedError, StorageFullError, UnavailableError
from coatcheck_app.catalog import identity, sqlite
from coatcheck_app.catalog.migrating import upgrade
from coatcheck_app.catalog.sqlite import SqliteDatabase
from tests.support.inspecting import wait_until


class WatchedDatabase(SqliteDatabase):
    commits = 0
    connection = None

    def _take(self):
        self.connection = super()._take()
        self.connection.set_trace_callback(self._note)
        return self.connection

    def _note(self, statement):
        self.commits += statement == "COMMIT"

    def wait_for_queue(self, length):
        wait_until(lambda: len(self._waiting) == length)


@pytest.fixture
def database(tmp_path):
    with closing(WatchedDatabase(tmp_path / "catalog.db")) as database:
        upgrade(database)
        yield database


def adding(name, then=lambda: None):
    def work(session):
        identity.register_store(session, name, name, False)
        then()
        return name

    return work


def names(database):
    return {row.name for row in database.read(identity.known_stores)}


@contextmanager
def during_a_commit(database):
    begun, finish = threading.Event(), threading.Event()
    with ThreadPoolExecutor(10) as pool:
        pool.submit(database.write, lambda _: (begun.set(), finish.wait(60)))
        begun.wait(60)
        try:
            yield pool
        finally:
            finish.set()


def together(database, *works):
    """Each one's result, or the type of its error."""
    with during_a_commit(database) as pool:
        writes = []
        for work in works:
            writes.append(pool.submit(database.write, work))
            database.wait_for_queue(len(writes))
    return [type(write.exception()) if write.exception() else write.result() for write in writes]


def test_writers_who_wait_share_one_commit_and_get_their_own_results(database):
    before = database.commits
    assert together(database, *map(adding, "abcdefgh")) == list("abcdefgh")
    assert (database.commits - before, names(database)) == (2, set("abcdefgh"))


def test_no_writer_is_answered_before_the_commit(database):
    with during_a_commit(database) as pool:
        writes = [pool.submit(lambda name: database.write(adding(name)) in names(database), name) for name in "abcd"]
        database.wait_for_queue(4)
    assert [write.result() for write in writes] == [True] * 4


@pytest.mark.parametrize("error", [LockedError, UnavailableError], ids=["a refusal", "a failed statement"])
def test_a_job_that_fails_is_undone_and_undoes_no_other(database, error):
    def fail():
        if error is LockedError:
            raise LockedError("refused")
        database.connection.execute("INSERT INTO coatcheck_stores SELECT * FROM coatcheck_stores")

    first, failure, last = together(database, adding("a"), adding("b", fail), adding("c"))
    assert (first, issubclass(failure, error), last) == ("a", True, "c")
    assert names(database) == {"a", "c"}


def test_when_sqlite_undoes_the_transaction_nobody_is_told_that_it_committed(database):
    def fill():
        database.connection.execute("PRAGMA max_page_count = 1")
        try:
            database.connection.execute("INSERT INTO coatcheck_sweep_tokens VALUES ('big', zeroblob(1000000))")
        finally:
            database.connection.rollback()  # whether SQLite does so by itself depends on the statement

    assert together(database, adding("a"), adding("b", fill), adding("c")) == [StorageFullError] * 3
    assert (database.write(adding("d")), names(database)) == ("d", {"d"})


def test_a_commit_that_fails_fails_every_job(database):
    def forbid_commit():
        database.connection.set_authorizer(lambda _, verb, *__: sqlite3.SQLITE_DENY * (verb == "COMMIT"))

    outcomes = together(database, adding("a"), adding("b", forbid_commit))
    assert [issubclass(outcome, UnavailableError) for outcome in outcomes] == [True, True]
    assert names(database) == set()


def test_running_out_of_file_handles_is_an_outage_that_passes(database, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        with pytest.raises(UnavailableError):
            database.write(adding("a"))
    assert (database.write(adding("b")), names(database)) == ("b", {"b"})


@pytest.mark.parametrize("has_turn", [False, True], ids=["while it waits", "as its turn comes"])
def test_a_writer_that_is_interrupted_in_the_queue_keeps_nobody_waiting(database, monkeypatch, has_turn):
    class InterruptedJob(sqlite._Job):
        def __init__(self, work):
            super().__init__(work)
            self.lock, self.turn = self.turn, self

        def acquire(self):
            queued.set()
            self.lock.acquire(blocking=has_turn)
            raise KeyboardInterrupt

        def release(self):
            self.lock.release()

    queued = threading.Event()
    with during_a_commit(database) as pool, monkeypatch.context() as patch:
        patch.setattr(sqlite, "_Job", InterruptedJob)
        write = pool.submit(database.write, adding("a"))
        wait_until(queued.is_set if has_turn else write.done)
    assert isinstance(write.exception(), KeyboardInterrupt)
    assert (database.write(adding("b")), names(database)) == ("b", {"b"})
