"""Metrics of the catalog and its sweeps. They are measured beside the calls, so a scrape costs no query."""

from functools import partial

from coatcheck.errors import CoatcheckError
from coatcheck_app import metrics
from coatcheck_app.catalog import fences, statistics, usage
from coatcheck_app.service.core import Service
from coatcheck_app.service.sweeping import SweepReport

_MOST_COUNTED = 100_000


def declare(service: Service) -> None:
    """Start each counter at zero, or `increase()` would miss its first rise."""
    for outcome in ("done", "failed", "paused"):
        metrics.SWEEPS.labels(outcome)
    for site in service.sites:
        metrics.DAMAGED.labels(site.name)
        for kind in ("unavailable", "denied", "full"):
            metrics.STORE_ERRORS.labels(site.name, kind)


def measure_catalog(service: Service) -> None:
    read = service.database.read
    try:
        stored = read(usage.total)
        overdue = [read(partial(statistics.overdue, store_id=site.id, limit=_MOST_COUNTED)) for site in service.sites]
        expiring = read(partial(statistics.count_expiring_holds, limit=_MOST_COUNTED))
        paused = read(fences.pause_reason)
    except CoatcheckError:
        metrics.CATALOG_UP.set(0)
        raise
    metrics.STORED.set(stored.payloads)
    metrics.STORED_BYTES.set(stored.bytes)
    metrics.IN_WINDOW.set(stored.soft_deleted_payloads)
    metrics.IN_WINDOW_BYTES.set(stored.soft_deleted_bytes)
    metrics.BACKLOG.set(sum(waiting for waiting, _ in overdue))
    metrics.BACKLOG_AGE.set(max(wait for _, wait in overdue) / 1000)
    metrics.EXPIRING_HOLDS.set(expiring)
    metrics.DELETION_PAUSED.set(bool(paused))
    metrics.CATALOG_UP.set(1)


def count_sweep(report: SweepReport | None) -> None:
    """None for a sweep that raised."""
    if report is not None:
        metrics.SWEPT.inc(report.expired)
        metrics.SWEPT_BYTES.inc(report.freed_bytes)
    outcome = "failed" if report is None or report.failures else "paused" if report.paused else "done"
    if outcome == "done":
        metrics.LAST_SWEEP.set_to_current_time()
    metrics.SWEEPS.labels(outcome).inc()
