# A Prometheus rule file. Replicas are scraped as the job `lakerun`; `namespace` and `service` tell deployments apart.
# A reason's series begins with its first error, which increase() misses: hence the `unless ... offset`.
groups:
  - name: lakerun
    rules:
      - alert: LakerunDown
        expr: max by (namespace, service) (up{job="lakerun"}) == 0 or absent(up{job="lakerun"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica answers.
          description: Read the pods' events and logs. A replica does not start without its ledger.

      # A replica reports the ledger's gauges only while the ledger answers it.
      - alert: LakerunLedgerUnreachable
        expr: count by (namespace, service) (lakerun_memory_budget_bytes unless lakerun_open_runs)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The ledger does not answer a replica, which is therefore unready.
          description: Check the database, its limit on connections, and its password.

      - alert: LakerunRunUnsettled
        expr: max by (namespace, service) (lakerun_oldest_unsettled_run_age_seconds) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A run has been committing for over ten minutes.
          description: Find it with `lakerun run list --state committing`. `lakerun run show` says why.

      - alert: LakerunStorageFull
        expr: |
          sum by (namespace, service) (
            increase(lakerun_errors_total{reason="STORAGE_FULL"}[15m]) > 0
            or (lakerun_errors_total{reason="STORAGE_FULL"} > 0 unless lakerun_errors_total offset 15m)
          )
        labels: {severity: critical}
        annotations:
          summary: A call failed on a full disk.
          description: The log says whether it is the spill volume or a table's storage.

      - alert: LakerunInternalError
        expr: |
          sum by (namespace, service) (
            increase(lakerun_errors_total{reason="INTERNAL"}[15m]) > 0
            or (lakerun_errors_total{reason="INTERNAL"} > 0 unless lakerun_errors_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: A call failed on a bug in lakerun.
          description: Report it with the replica's log.

      - alert: LakerunBackendFailing
        expr: |
          sum by (namespace, service) (
            rate(lakerun_errors_total{reason=~"UNAVAILABLE|OUTCOME_UNKNOWN|ACCESS_DENIED"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep failing on storage, a catalog or the ledger.
          description: Run `lakerun check` in a pod, and see whether the pods are ready.

      - alert: LakerunAttemptsFailing
        expr: |
          sum by (namespace, service) (rate(lakerun_attempts_total{outcome="failed"}[10m]))
            / sum by (namespace, service) (rate(lakerun_attempts_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of attempts fail.
          description: The dashboard's errors by reason tell bad input from an outage.

      - alert: LakerunCommitsSlow
        expr: |
          histogram_quantile(
            0.9, sum by (namespace, service, le) (rate(lakerun_commit_duration_seconds_bucket[10m]))
          ) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of commits take more than 30 seconds.
          description: With many retries, writers are racing for a table. With few, storage or a catalog is slow.

      - alert: LakerunMemoryBudgetFull
        expr: avg_over_time(lakerun_memory_used_bytes[10m]) / lakerun_memory_budget_bytes > 0.9
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: A replica's memory budget stays full, so its streams wait or spill.
          description: Raise the budget or add replicas.

      - alert: LakerunRunsExpiring
        expr: sum by (namespace, service) (increase(lakerun_runs_total{outcome="expired"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: A run expired, and its rows were dropped.
          description: Its writer stopped without a commit or an abort. See `lakerun run list --state aborted`.
