# Example Prometheus rules. They expect the service's replicas in a job named coatcheck.
groups:
  - name: coatcheck
    rules:
      - alert: CoatcheckDown
        expr: up{job="coatcheck"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A replica does not answer.
      - alert: CoatcheckCatalogDown
        expr: coatcheck_catalog_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A replica cannot reach the catalog.
      - alert: CoatcheckCallsFailing
        expr: |
          sum by (job) (rate(coatcheck_call_seconds_count{status=~"5..", call!~"liveness|readiness|metrics"}[5m]))
            / sum by (job) (rate(coatcheck_call_seconds_count{call!~"liveness|readiness|metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 5% of calls fail. Look for "call failed" in the log.
      - alert: CoatcheckPayloadDamaged
        expr: sum by (job, store) (increase(coatcheck_damaged_reads_total[1h])) > 0
        labels: {severity: page}
        annotations:
          summary: A blob is missing or changed. Run `coatcheck verify --read-data`.
      - alert: CoatcheckStoreFailing
        expr: sum by (job, store, kind) (increase(coatcheck_store_errors_total[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: A store keeps failing. Look for "store failed" in the log.
      - alert: CoatcheckConsumerHoldsExpiring
        expr: max by (job) (coatcheck_expiring_consumer_holds) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Messages that a consumer has not finished lose their payloads within 5 days. `coatcheck stats` says whose.
      - alert: CoatcheckDeletionPaused
        expr: max by (job) (coatcheck_deletion_paused) == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Deletion is paused, so the stores only grow. `coatcheck stats` says why, and what to do.
      - alert: CoatcheckNotSweeping
        expr: time() - max by (job) (coatcheck_last_successful_sweep_timestamp_seconds) > 1800
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: No sweep has succeeded lately. Run `coatcheck sweep` to see why.
      - alert: CoatcheckSweeperBehind
        expr: max by (job) (coatcheck_sweep_backlog_age_seconds) > 3600
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Payloads that nothing holds have waited over an hour to be deleted.
