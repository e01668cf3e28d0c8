"""The servers that only the benchmarks need."""

import os
import subprocess
import sys

from coatcheck_app.server.running import ALLOCATOR
from tests.support.nginx import Nginx
from tests.support.server_process import Server, find_program

_SLOW_SYNC = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int file) { usleep(2000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(2000); return syscall(SYS_fdatasync, file); }
"""


class Bare(Server):
    def _launch(self):
        options = ("--interface", "asginl", "--no-ws", "--port", self.port)
        settings = {name: str(value) for name, value in {**ALLOCATOR, "BARE_FOLDER": self.folder}.items()}
        self._spawn(sys.executable, "-m", "granian", *options, "bench.racing.bare:app", env=os.environ | settings)

    def _is_ready(self):
        return "Started worker" in self._log.read_text()


def webdav(folder):
    return Nginx(
        folder,
        f"listen 127.0.0.1:$PORT; root {folder}; client_max_body_size 0; client_body_buffer_size 1m; dav_methods PUT;",
    )


def slow_sync(folder):
    """An environment in which each sync takes 2 ms more, as on a cloud disk."""
    library = folder / "slow_sync.so"
    compiler = find_program("cc", "gcc")
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-o", library, "-"], input=_SLOW_SYNC, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
