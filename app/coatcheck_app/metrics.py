"""Every Prometheus metric. Labels take values only from the code and the settings, never from a request."""

from prometheus_client import Counter, Gauge, Histogram

CALLS = Histogram(
    "coatcheck_call_seconds",
    "Calls, from the request's headers to the last byte of the reply.",
    ["call", "status"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600),
)
RECEIVED = Counter("coatcheck_received_bytes", "Bytes of request bodies.")
SENT = Counter("coatcheck_sent_bytes", "Bytes of reply bodies.")
STORE_ERRORS = Counter("coatcheck_store_errors", "Store calls that failed, after any retries.", ["store", "kind"])
DAMAGED = Counter("coatcheck_damaged_reads", "Reads that found a payload's blob missing or changed.", ["store"])
SWEEPS = Counter("coatcheck_sweeps", "Sweeps, by how they ended.", ["outcome"])
SWEPT = Counter("coatcheck_swept_payloads", "Payloads whose undelete window a sweep began.")
SWEPT_BYTES = Counter("coatcheck_swept_bytes", "Bytes that sweeps freed.")
LAST_SWEEP = Gauge(
    "coatcheck_last_successful_sweep_timestamp_seconds",
    "When a sweep last ended with no failure, or 0.",
    multiprocess_mode="max",
)


def _of_catalog(name: str, meaning: str) -> Gauge:
    """Every worker measures the same thing, so the latest reading counts, and a dead worker's is soon outdated."""
    return Gauge(name, meaning, multiprocess_mode="mostrecent")


CATALOG_UP = _of_catalog("coatcheck_catalog_up", "Whether the catalog answered when it was last measured.")
STORED = _of_catalog("coatcheck_stored_payloads", "Payloads of all tenants.")
STORED_BYTES = _of_catalog("coatcheck_stored_bytes", "Their bytes, before compression.")
IN_WINDOW = _of_catalog("coatcheck_undelete_window_payloads", "Payloads that have ended, and can be undeleted.")
IN_WINDOW_BYTES = _of_catalog("coatcheck_undelete_window_bytes", "Their bytes, before compression.")
BACKLOG = _of_catalog("coatcheck_sweep_backlog_payloads", "Payloads that nothing holds, and that are not yet swept.")
BACKLOG_AGE = _of_catalog("coatcheck_sweep_backlog_age_seconds", "How long the first of them has waited.")
EXPIRING_HOLDS = _of_catalog("coatcheck_expiring_consumer_holds", "Consumers' holds that will soon end unreleased.")
DELETION_PAUSED = _of_catalog("coatcheck_deletion_paused", "Whether a fence or an operator has paused deletion.")
