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

  # Every replica reports every pipe, so each rule takes the `max`.
  - name: lakerun-pipes
    rules:
      - alert: LakerunPipeHalted
        expr: max by (namespace, service, pipe) (lakerun_pipe_state{state="halted"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A pipe has halted, and takes no events until it is resumed.
          description: Run `lakerun pipe status` on it. That says why, and how to go on.

      - alert: LakerunPipeTableHalted
        expr: max by (namespace, service, pipe) (lakerun_pipe_halted_tables) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A mirrored table has halted. The pipe's other tables go on.
          description: Find it with `lakerun pipe status`. Mend the cause, and run `lakerun pipe recopy` on that table.

      - alert: LakerunSourceDisconnected
        expr: |
          max by (namespace, service, pipe) (lakerun_pipe_source_connected) == 0
            and max by (namespace, service, pipe) (lakerun_pipe_state{state="running"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No replica is reading the source of a running pipe.
          description: The last error is in `lakerun pipe status`. Run `lakerun check` in a pod to try the source.

      - alert: LakerunPipeLagging
        expr: max by (namespace, service, pipe) (lakerun_pipe_lag_seconds) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An event has waited over 15 minutes for its commit.
          description: See which table waits with `lakerun pipe status`, and compare with the pipe's upload policy.

      - alert: LakerunWalRetained
        expr: max by (namespace, service, pipe) (lakerun_pipe_retained_wal_bytes) > 10 * 2 ^ 30
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: PostgreSQL keeps over 10 GiB of WAL for a pipe, and its disk may fill.
          description: Get the pipe going. If it is no longer wanted, `lakerun pipe delete` drops its slot.

      # Retained WAL is measured only while the source is read, so the rule above misses a pipe that stands still.
      - alert: LakerunMirrorPaused
        expr: |
          max by (namespace, service, pipe) (lakerun_pipe_state{state=~"quiesced|stopped"}) == 1
            and max by (namespace, service, pipe) (lakerun_pipe_retained_wal_bytes)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A pipe that mirrors PostgreSQL is quiesced or stopped, and the database keeps all new WAL for it.
          description: Run `lakerun pipe resume`. If the pipe is no longer wanted, `lakerun pipe delete` drops its slot.

      - alert: LakerunDeadLetters
        expr: max by (namespace, service, pipe) (increase(lakerun_pipe_dead_letters_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pipe has set bad events aside.
          description: Each is a row of the pipe's dead-letter table, with its error.
