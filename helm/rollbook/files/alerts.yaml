# A plain Prometheus rule file. Compose mounts it, and the chart makes a PrometheusRule of it, with its own job in place
# of job='rollbook': keep that spelling in every selector. docs/monitoring.md explains each alert.
#
# The writers of one run may be on several replicas, so the rules for runs leave out `instance`.
groups:
  - name: rollbook-runs
    rules:
      # A replica that heard the run much later and has no series for it now saw it resumed to its end.
      - alert: RollbookRunSilent
        expr: |
          time() - max by (namespace, job, project, run) (rollbook_run_last_seen_timestamp_seconds{job='rollbook'}) > 120
          unless
            max by (namespace, job, project, run) (max_over_time(rollbook_run_last_seen_timestamp_seconds{job='rollbook'}[1h]))
            > max by (namespace, job, project, run) (rollbook_run_last_seen_timestamp_seconds{job='rollbook'}) + 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.project }}/{{ $labels.run }} went silent
          description: >-
            Nothing was heard for {{ $value | humanizeDuration }}, and it did not end. Its trainer was killed or cannot
            reach the service. Check the job; rollbook sync on its host sends what is in the spool.

      # Heartbeats come from a thread of their own, so they go on while the training loop hangs.
      - alert: RollbookRunStalled
        expr: |
          sum by (namespace, job, project, run) (
            changes(rollbook_run_steps_total{job='rollbook'}[10m]) + changes(rollbook_run_episodes_total{job='rollbook'}[10m])
          ) == 0
          and on (namespace, job, project, run)
            rollbook_run_steps_total{job='rollbook'} + rollbook_run_episodes_total{job='rollbook'} > 0
          and on (namespace, job, project, run)
            time() - rollbook_run_last_seen_timestamp_seconds{job='rollbook'} < 120
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.project }}/{{ $labels.run }} has stopped stepping
          description: Its process lives, and has recorded no step or episode for half an hour. Look for a hung environment.

      - alert: RollbookRunFailed
        expr: |
          time() - max by (namespace, job, project, run) (rollbook_incident_timestamp_seconds{job='rollbook', kind=~'failed|lost'}) < 600
          unless
            max by (namespace, job, project, run) (max_over_time(rollbook_run_last_seen_timestamp_seconds{job='rollbook'}[10m]))
            > max by (namespace, job, project, run) (rollbook_incident_timestamp_seconds{job='rollbook', kind=~'failed|lost'})
        labels: {severity: info}
        annotations:
          summary: Run {{ $labels.project }}/{{ $labels.run }} failed
          description: It ended by an exception or a signal, or was found killed, and has not been resumed. See its job's log.

      # Not increase() of the counter, which misses what came before the first scrape or after the last.
      - alert: RollbookRunNotFinite
        expr: |
          time() - max by (namespace, job, project, run) (rollbook_incident_timestamp_seconds{job='rollbook', kind='nonfinite'}) < 600
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.project }}/{{ $labels.run }} has values that are not finite
          description: A reward or a logged value was NaN or infinite. It is stored as it came, so its step can be looked up.

      - alert: RollbookRunDropping
        expr: |
          time() - max by (namespace, job, project, run) (rollbook_incident_timestamp_seconds{job='rollbook', kind='dropped'}) < 600
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.project }}/{{ $labels.run }} is dropping data
          description: Its trainer could not record some steps or values, as when its spool is full, or a worker vanished. rollbook show gives the reasons.

      # Only from replicas that hear the run now, and that have seen enough episodes to give a deviation.
      - record: run:rollbook_score:avg
        expr: |
          avg by (namespace, job, project, run) (
            rollbook_run_score{job='rollbook'}
            and rollbook_run_score_stddev{job='rollbook'}
            and time() - rollbook_run_last_seen_timestamp_seconds{job='rollbook'} < 120
          )

      # Each of these three builds on its own last value. So it covers a run of any length at the cost of an hour's
      # samples, and outlasts a restart of the service.
      - record: run:rollbook_score:highest
        expr: |
          last_over_time(run:rollbook_score:highest{job='rollbook'}[1h]) > run:rollbook_score:avg{job='rollbook'}
          or run:rollbook_score:avg{job='rollbook'}
      - record: run:rollbook_score:lowest
        expr: |
          last_over_time(run:rollbook_score:lowest{job='rollbook'}[1h]) < run:rollbook_score:avg{job='rollbook'}
          or run:rollbook_score:avg{job='rollbook'}
      - record: run:rollbook_score_stddev:highest
        expr: |
          last_over_time(run:rollbook_score_stddev:highest{job='rollbook'}[1h])
            > max by (namespace, job, project, run) (rollbook_run_score_stddev{job='rollbook'})
          or max by (namespace, job, project, run) (rollbook_run_score_stddev{job='rollbook'})

      # Differences alone, so that neither the sign nor the scale of the rewards matters. The second condition keeps a
      # run that never learned from firing on its noise.
      - alert: RollbookScoreCollapsed
        expr: |
          run:rollbook_score:avg{job='rollbook'}
            < (run:rollbook_score:highest{job='rollbook'} + run:rollbook_score:lowest{job='rollbook'}) / 2
          and
            run:rollbook_score:highest{job='rollbook'} - run:rollbook_score:avg{job='rollbook'}
            > run:rollbook_score_stddev:highest{job='rollbook'}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The score of run {{ $labels.project }}/{{ $labels.run }} collapsed
          description: >-
            At {{ $value | printf "%.4g" }} it is nearer to its worst than to its best, by more than its episodes vary.
            Consider going back to a checkpoint.

  - name: rollbook-service
    rules:
      - alert: RollbookDown
        expr: up{job='rollbook'} == 0 or absent(up{job='rollbook'})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rollbook {{ or $labels.instance $labels.job }} does not answer
          description: Its trainers are spooling, and their runs raise no alerts. See its log.

      # A replica that was scaled away before it had drained is no target any more, so only the others can tell.
      - alert: RollbookWritersWaiting
        expr: sum by (namespace, job, journal) (increase(rollbook_forward_failures_total{job='rollbook'}[2m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Writers wait for the Rollbook replica with the journal {{ $labels.journal }}
          description: >-
            The other replicas cannot reach it, so its trainers are spooling. rollbook replicas gives its address and the
            cause. Start it again on its volume, or abandon the journal if that is lost for good.

      - alert: RollbookFlushesFailing
        expr: increase(rollbook_flush_failures_total{job='rollbook'}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Rollbook {{ $labels.instance }} cannot write Parquet
          description: Batches are safe in its journal while that has room. Its log has the cause; check the store.

      # Not rollbook_journal_bytes, which grows between flushes by design.
      - alert: RollbookBacklogGrowing
        expr: |
          rollbook_backlog_bytes{job='rollbook'} > 64 * 2^20 and deriv(rollbook_backlog_bytes{job='rollbook'}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rollbook {{ $labels.instance }} takes batches faster than it flushes them
          description: "{{ $value | humanize1024 }}B wait in its journal. Check the store, or add CPU or replicas."

      # The forecast counts only below 40%, because a new journal grows fast until its first flushes.
      - alert: RollbookDiskFilling
        expr: |
          rollbook_disk_free_bytes{job='rollbook'} / rollbook_disk_size_bytes{job='rollbook'} < 0.1
          or
            rollbook_disk_free_bytes{job='rollbook'} / rollbook_disk_size_bytes{job='rollbook'} < 0.4
            and predict_linear(rollbook_disk_free_bytes{job='rollbook'}[1h], 4 * 3600) < 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of Rollbook {{ $labels.instance }} is filling
          description: >-
            {{ $value | humanizePercentage }} is free. When it is full, trainers spool and in the end drop steps. Delete
            old steps, or grow the volume.

      - alert: RollbookBatchesFailing
        expr: increase(rollbook_batches_total{job='rollbook', result='failed'}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rollbook {{ $labels.instance }} cannot write its journal
          description: It does not acknowledge batches, so trainers are spooling. Its disk is full or broken.

      - alert: RollbookBatchesRefused
        expr: increase(rollbook_batches_total{job='rollbook', result='refused'}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Rollbook {{ $labels.instance }} refused batches
          description: They were malformed or beyond a limit, and are not stored. rollbook verify names the runs and the causes.

      - alert: RollbookRunsUnwatched
        expr: count by (namespace, job, instance) (rollbook_run_last_seen_timestamp_seconds{job='rollbook'}) >= 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Rollbook {{ $labels.instance }} watches as many runs as it can
          description: Runs beyond its first 1,000 are recorded, and have no metrics or alerts. Add replicas.
