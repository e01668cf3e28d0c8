"""Throw-away PostgreSQL, Redis and S3 servers on loopback."""

import os
import secrets
import shutil
import signal
import stat
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import psycopg
import redis

from tests.support.ceph import S3
from tests.support.server_process import MissingServerError, Server, find_program

__all__ = ["S3", "MissingServerError", "Postgres", "Redis"]


class Postgres(Server):
    stop_signal = signal.SIGINT  # a fast shutdown, which also ends the backends

    def __init__(self, folder, env=None):
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._initdb = find_program("initdb", "postgresql", *versions)
        self._postgres = find_program("postgres", "postgresql", *versions)
        super().__init__(folder)
        self._password = secrets.token_hex(8)
        self._data = self.folder / "data"
        self._identity = {"cwd": "/", "env": os.environ | (env or {})}
        if os.geteuid() == 0:
            self._hand_over_to_postgres_user()

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        self.query(f"CREATE DATABASE {name}")
        return self._url(name)

    def add_standby(self, standby):
        """Start `standby` as an asynchronous replica of this server."""
        standby._password = self._password
        arguments = ["-d", self._url("postgres"), "-D", standby._data, "-R", "--checkpoint=fast", "--no-sync"]
        self._run(Path(self._initdb).with_name("pg_basebackup"), *arguments, **self._identity)
        standby.start()

    def fail_over_to(self, standby):
        """This server ends, and the promoted standby takes over its address."""
        self.stop()
        standby.query("SELECT pg_promote()")
        standby.stop()
        standby.port = self.port
        standby.start()

    def query(self, statement):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchone()[0]

    def _url(self, database):
        return f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/{database}"

    def _hand_over_to_postgres_user(self):
        """PostgreSQL will not run as root, and its own user cannot enter pytest's private folders."""
        if not all(parent.stat().st_mode & stat.S_IXOTH for parent in self._data.parents):
            self._data = Path(self._resources.enter_context(TemporaryDirectory(prefix="coatcheck-postgres-")))
        self._data.mkdir(mode=0o700, exist_ok=True)
        shutil.chown(self._data, "postgres", "postgres")
        self._identity |= {"user": "postgres", "group": "postgres", "extra_groups": []}

    def _launch(self):
        if not (self._data / "PG_VERSION").exists():
            self._create_cluster()
        options = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-N", 300]
        self._spawn(self._postgres, "-D", self._data, *options, **self._identity)

    def _create_cluster(self):
        options = ["--username=postgres", "--auth=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        with NamedTemporaryFile("w") as password_file:
            print(self._password, file=password_file, flush=True)
            os.chmod(password_file.name, 0o644)
            self._run(self._initdb, *options, "--pwfile", password_file.name, self._data, **self._identity)

    def _is_ready(self):
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(Server):
    """Durable unless `server_args`, such as `"--appendonly", "no"`, say otherwise."""

    def __init__(self, folder, *server_args):
        self._program = find_program("redis-server", "redis-server")
        super().__init__(folder)
        self._server_args = server_args
        self.url = f"redis://127.0.0.1:{self.port}"

    def _launch(self):
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder]
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self._spawn(self._program, *place, *durable, *self._server_args)

    def _is_ready(self):
        try:
            with redis.Redis.from_url(self.url) as client:
                return client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
