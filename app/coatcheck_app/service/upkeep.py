"""The work that goes on beside the calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict

import structlog

from coatcheck.errors import CoatcheckError
from coatcheck_app.blobs.fencing import explain_pause
from coatcheck_app.service import measuring, sweeping
from coatcheck_app.service.core import Service
from coatcheck_app.service.undelete_window import Timekeeper

log = structlog.get_logger()
_MEASURING_INTERVAL = 15


@contextmanager
def keeping_leases(service: Service) -> Iterator[None]:
    """Needed around anything that writes blobs for long."""
    with _every(service.settings.upload_lease / 5, "lease renewal", service.leases.renew):
        yield


@contextmanager
def sweeping_regularly(service: Service) -> Iterator[None]:
    stop = threading.Event()

    def sweep() -> None:
        report = None
        try:
            sweeping.prune_read_cache(service)
            service.leases.renew()  # or a jump of the date would make them lapse
            report = sweeping.sweep(service, stop.is_set)
        finally:
            measuring.count_sweep(report)
        if report.paused:
            log.warning(f"deletion is paused: {explain_pause(service.database)}")
        if report.expired or report.deleted or report.abandoned or report.adopted or report.failures:
            log.info("swept", **asdict(report))

    interval = service.settings.sweep_interval
    measuring.declare(service)
    with suppress(CoatcheckError):
        measuring.measure_catalog(service)
    with (
        _watching_stores(service),
        _every(interval, "sweep", sweep, stop),
        _every(min(interval, _MEASURING_INTERVAL), "measuring", lambda: measuring.measure_catalog(service)),
    ):
        yield


@contextmanager
def _watching_stores(service: Service) -> Iterator[None]:
    """In threads of their own, so that neither a long sweep nor another store's outage keeps a rival waiting."""
    settings = service.settings
    with ExitStack() as running:
        for site in service.sites:
            fence, timekeeper = service.fences[site.id], Timekeeper(service, site)
            running.enter_context(_every(settings.marker_check_interval, "fence check", fence.check))
            running.enter_context(_every(settings.sweep_clock_tick, "sweep clock", timekeeper.tick))
        yield
    for fence in service.fences.values():  # so that any backup from before now is known as older
        with suppress(CoatcheckError):
            fence.check(leave_token=True)


@contextmanager
def _every(
    seconds: float, name: str, task: Callable[[], object], stop: threading.Event | None = None
) -> Iterator[None]:
    """`stop` is set when the block ends, for a task that can end early."""
    stop = stop or threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                task()
            except CoatcheckError as error:
                log.warning(f"{name} failed", error=str(error))
            except Exception:
                log.exception(f"{name} failed")

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
