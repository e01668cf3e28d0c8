"""The service behind `coatcheck.testing`. It prints its URL, then advances its clock by each line of input."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

from coatcheck_app.catalog import identity, sweep_clocks
from coatcheck_app.logs import configure_logging
from coatcheck_app.server import running
from coatcheck_app.service import sweeping
from coatcheck_app.service.core import Service
from coatcheck_app.settings import load_settings


def pass_time(service: Service, seconds: float) -> None:
    """As if the service had run and swept for this long. The last two undelete windows get sweeps of their own."""
    window = service.settings.undelete_window + service.settings.sweep_clock_tick
    last = [window] * min(int(seconds // window), 2)
    for step in (seconds - sum(last), *last):
        service.database.write(partial(identity.advance_clock, seconds=step))
        service.database.write(partial(sweep_clocks.skip, seconds=step))
        sweeping.sweep(service)


def main(folder: Path) -> None:
    settings = load_settings(data_dir=folder, listen_port=0, fence_interval=0.2)

    def follow_input(url: str, _: Path | None) -> None:
        try:
            with Service(settings) as service:
                print(url, flush=True)
                # The input ends with the tests' process, so a killed run leaves no service behind.
                for line in iter(lambda: sys.stdin.readline().removeprefix("stop\n"), ""):
                    pass_time(service, float(line))
                    print("advanced", flush=True)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    configure_logging()
    running.serve(settings, follow_input)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
