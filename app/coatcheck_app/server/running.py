"""Running the application on Granian."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import structlog
from granian.constants import Interfaces
from granian.http import HTTP1Settings, HTTP2Settings
from granian.log import LogLevels
from granian.server.mp import MPServer

from coatcheck.listening import free_address
from coatcheck.local import advertising
from coatcheck.units import MIB
from coatcheck_app.logs import GRANIAN_LOGGING, configure_logging
from coatcheck_app.server.listener import drop_deaf_clients
from coatcheck_app.server.stopping import prepare_to_stop
from coatcheck_app.service.starting import prepare
from coatcheck_app.settings import Settings

log = structlog.get_logger()
_LONGEST_SHUTDOWN = 600
_LARGEST_HEAD = MIB
# For the workers. By default glibc gives a frame's memory back to the kernel, and faults it in for the next.
ALLOCATOR = {"MALLOC_ARENA_MAX": 1, "MALLOC_MMAP_THRESHOLD_": 16 * MIB, "MALLOC_TRIM_THRESHOLD_": 32 * MIB}


class _Server(MPServer):
    @cached_property
    def while_listening(self) -> ExitStack:
        """Closed as the port is given up, which may be long before the last transfer ends."""
        return ExitStack()

    def shutdown(self, exit_code: int = 0) -> None:
        self.while_listening.close()
        log.info("stopping, once transfers in flight have finished")
        super().shutdown(exit_code)  # type: ignore[no-untyped-call]


def serve(settings: Settings, announce: Callable[[str, Path | None], None]) -> None:
    """Until SIGTERM or SIGINT, after which transfers in flight finish. `announce` gets the URL and key file."""
    family, address, port = free_address(settings.listen_host, settings.listen_port)
    key_file = prepare(settings)
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://[{local}]:{port}" if family == socket.AF_INET6 else f"http://{local}:{port}"

    def announce_when_listening() -> None:
        while not _is_listening(family, local, port):
            time.sleep(0.01)
        if key_file is not None:
            server.while_listening.enter_context(advertising(settings.data_dir, url))
        announce(url, key_file)

    server = _Server(
        "coatcheck",
        address=address,
        port=port,
        interface=Interfaces.ASGI,
        workers=settings.workers,
        websockets=False,
        backlog=4096,
        http1_settings=HTTP1Settings(max_buffer_size=_LARGEST_HEAD),
        http2_settings=HTTP2Settings(max_headers_size=_LARGEST_HEAD, keep_alive_interval=30_000),
        respawn_failed_workers=True,
        workers_kill_timeout=_LONGEST_SHUTDOWN,
        log_level=LogLevels.warning,
        log_dictconfig=GRANIAN_LOGGING,
    )
    server.on_startup(threading.Thread(target=announce_when_listening, daemon=True).start)
    for variable, value in ALLOCATOR.items():
        os.environ.setdefault(variable, str(value))
    with server.while_listening, ExitStack() as cleanup:
        if settings.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = cleanup.enter_context(
                TemporaryDirectory(prefix="coatcheck-metrics-")
            )
        server.serve(target_loader=partial(_load_worker, settings, port), wrap_loader=False)


def _load_worker(settings: Settings, port: int) -> Any:
    from coatcheck_app.server.application import create_app

    configure_logging()
    prepare_to_stop()
    threading.Thread(target=drop_deaf_clients, args=(port, 2 * settings.idle_timeout), daemon=True).start()
    return create_app(settings)


def _is_listening(family: socket.AddressFamily, host: str, port: int) -> bool:
    with socket.socket(family) as probe:
        return probe.connect_ex((host, port)) == 0
