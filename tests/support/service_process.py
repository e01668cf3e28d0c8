"""A real `coatcheck serve`, on a loopback port of its own."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from coatcheck import Client
from coatcheck_app.catalog import identity, sweep_clocks
from coatcheck_app.catalog.urls import open_database
from tests.support.server_process import Server

COATCHECK = str(Path(sys.executable).with_name("coatcheck"))


def clean_environment():
    """Without whatever would point a test at the developer's own service or cloud account."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("COATCHECK_", "AWS_"))}
    return kept | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}


class ServiceProcess(Server):
    """`settings` become `COATCHECK_*` variables, `config` is a TOML file's text, and `env` is passed as it is."""

    stop_signal = signal.SIGTERM

    def __init__(self, folder, *, config=None, env=None, **settings):
        super().__init__(folder)
        self.data_dir = self.folder / "data"
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = clean_environment() | (env or {})
        self.configure(config, **{"data_dir": self.data_dir, "fence_interval": 0.2, **settings})

    def configure(self, config=None, **settings):
        """Takes effect at the next start or command."""
        if config is not None:
            (path := self.folder / "coatcheck.toml").write_text(config)
            settings["config"] = path
        self.env |= {f"COATCHECK_{name.upper()}": str(value) for name, value in settings.items()}

    @property
    def key(self):
        return self.env.get("COATCHECK_ADMIN_KEY") or (self.data_dir / "admin.key").read_text().strip()

    @property
    def log(self):
        return self._log.read_text()

    def client(self, kind=Client, **options):
        return kind(self.url, **{"key": self.key, **options})

    def cli(self, *arguments, check=True, env=None, **options):
        """Run a command with the service's own environment."""
        command = [COATCHECK, *map(str, arguments)]
        if "input" not in options:  # or it would ask its questions at the developer's terminal
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run(command, env=self.env | (env or {}), capture_output=True, **options)
        assert not check or result.returncode == 0, result.stderr.decode()
        return result

    def cli_at_terminal(self, *arguments, answer):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as typed, open(terminal, "rb") as stdin:
            typed.write(f"{answer}\n".encode())
            return self.cli(*arguments, check=False, stdin=stdin, timeout=60)

    @property
    def catalog_url(self):
        return self.env.get("COATCHECK_DATABASE_URL") or f"sqlite:///{self.data_dir}/catalog.db"

    def catalog(self):
        return closing(open_database(self.catalog_url))

    def advance(self, seconds):
        with self.catalog() as database:
            database.write(partial(identity.advance_clock, seconds=seconds))

    def run_sweepers_for(self, seconds):
        """Use up the undelete window, which a later date does not."""
        with self.catalog() as database:
            database.write(partial(sweep_clocks.skip, seconds=seconds))

    def blob_files(self):
        return sorted((self.data_dir / "blobs").glob("??/*"))

    def kill(self):
        for process in self.processes:
            process.kill()
        self._processes.pop().wait()

    def _launch(self):
        self._greetings = self._log.read_text().count("is listening") if self._log.exists() else 0
        self._spawn(COATCHECK, "serve", "--port", self.port, env=self.env)

    def _is_ready(self):
        return self.log.count("is listening") > self._greetings
