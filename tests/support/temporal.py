"""Temporal's development server, on loopback."""

import platform
import sys
from pathlib import Path

from tests.support.server_process import MissingServerError, Server, find_program
from tests.support.service_process import clean_environment

# conda-forge builds it only for x86_64, so on other machines that build runs under qemu.
_CONDA_FOLDER = Path(sys.prefix, "temporal", "bin")


def _command():
    try:
        program = find_program("temporal", "", _CONDA_FOLDER)
    except MissingServerError:
        raise MissingServerError("temporal is missing: install conda-forge's temporalio-cli, as .ci/run does") from None
    if platform.machine() == "x86_64" or Path(program).parent != _CONDA_FOLDER:
        return [program]
    return [find_program("qemu-x86_64", "qemu-user"), "-L", "/usr/x86_64-linux-gnu", program]


class Temporal(Server):
    def __init__(self, folder):
        self._command = _command()
        super().__init__(folder)
        self.address = f"127.0.0.1:{self.port}"

    def _launch(self):
        options = ["--headless", "--ip", "127.0.0.1", "--port", self.port]
        options += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        env = {name: value for name, value in clean_environment().items() if not name.startswith("TEMPORAL_")}
        env |= {"HOME": str(self.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        self._spawn(*self._command, "server", "start-dev", *options, env=env)

    def _is_ready(self):
        return "Temporal Server:" in self._log.read_text()
