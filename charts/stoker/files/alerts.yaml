# Plain Prometheus loads this file as it is; the chart wraps it in a PrometheusRule.
# Every rule drops the pod's labels first, so a replaced pod or a new leader resets no timer.
groups:
  - name: stoker
    rules:
      - alert: StokerJobStalled
        expr: |
          changes(max by (job_namespace, job_kind, job_name) (stoker_progress_done)[10m:1m]) == 0
          and on (job_namespace, job_kind, job_name) stoker_job_status{phase="Running"}
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }}
            is running but has made no progress for at least 20 minutes.

      - alert: StokerSamplesFailing
        expr: |
          (max by (job_namespace, job_kind, job_name) (stoker_samples{outcome="failed"}) >= 10)
          / max by (job_namespace, job_kind, job_name) (stoker_progress_done) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the samples of
            {{ $labels.job_namespace }}/{{ $labels.job_name }} have failed. Its logs name them.

      - alert: StokerRestartLoop
        expr: |
          sum by (job_namespace, job_kind, job_name) (
            max by (job_namespace, job_kind, job_name, cause) (stoker_job_restarts_total)
          )
          - min_over_time(
            sum by (job_namespace, job_kind, job_name) (
              max by (job_namespace, job_kind, job_name, cause) (stoker_job_restarts_total)
            )[30m:1m]
          ) >= 3
          unless on (job_namespace, job_kind, job_name) stoker_job_status{phase=~"Succeeded|Failed"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }}
            restarted {{ $value }} times in 30 minutes.

      - alert: StokerCheckpointOld
        expr: max by (job_namespace, job_kind, job_name) (stoker_checkpoint_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_namespace }}/{{ $labels.job_name }} has saved no checkpoint for
            {{ $value | humanizeDuration }}. A crash would lose that work.

      - record: rank:stoker_seconds_per_item:rate10m
        expr: |
          sum by (job_namespace, job_kind, job_name, node, rank) (
            rate(stoker_stage_seconds_total{stage=~"compute|encode"}[10m])
          )
          / (sum by (job_namespace, job_kind, job_name, node, rank) (rate(stoker_work_items_total[10m])) > 0)

      # Against the fastest quarter, not the median, so that one slow rank of two stands out too.
      - alert: StokerRankSlow
        expr: |
          rank:stoker_seconds_per_item:rate10m
          / on (job_namespace, job_kind, job_name) group_left
          quantile by (job_namespace, job_kind, job_name) (0.25, rank:stoker_seconds_per_item:rate10m)
          > 1.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ $labels.job_namespace }}/{{ $labels.job_name }}, on node
            {{ $labels.node }}, takes {{ $value | printf "%.1f" }} times the job's lower quartile.

      - alert: StokerOperatorDown
        expr: absent(stoker_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            No Stoker operator is leading. Running jobs go on, but nothing starts or recovers.
