# For `promtool test rules`. Each alert fires for one job and stays quiet for its healthy neighbours.
rule_files: [../../charts/stoker/files/alerts.yaml]
tests:
  - name: stalled
    interval: 1m
    input_series:
      # The stuck job's leader is replaced on the way.
      - series: stoker_progress_done{job_namespace="a", job_kind="TrainJob", job_name="stuck", pod="1"}
        values: 0+1x10 10x14 stale
      - series: stoker_progress_done{job_namespace="a", job_kind="TrainJob", job_name="stuck", pod="2"}
        values: _x25 10x35
      - series: stoker_job_status{job_namespace="a", job_kind="TrainJob", job_name="stuck", phase="Running"}
        values: 1x60
      - series: stoker_progress_done{job_namespace="a", job_kind="TrainJob", job_name="moving"}
        values: 0+1x60
      - series: stoker_job_status{job_namespace="a", job_kind="TrainJob", job_name="moving", phase="Running"}
        values: 1x60
      - series: stoker_progress_done{job_namespace="a", job_kind="TrainJob", job_name="paused"}
        values: 5x60
      - series: stoker_job_status{job_namespace="a", job_kind="TrainJob", job_name="paused", phase="Suspended"}
        values: 1x60
    alert_rule_test:
      - {eval_time: 30m, alertname: StokerJobStalled}
      - eval_time: 42m
        alertname: StokerJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_kind: TrainJob, job_name: stuck}
            exp_annotations:
              summary: TrainJob a/stuck is running but has made no progress for at least 20 minutes.

  - name: failing samples
    interval: 1m
    input_series:
      - series: stoker_samples{job_namespace="a", job_kind="EncodeJob", job_name="bad", outcome="failed"}
        values: 0+5x20
      - series: stoker_progress_done{job_namespace="a", job_kind="EncodeJob", job_name="bad"}
        values: 0+100x20
      - series: stoker_samples{job_namespace="a", job_kind="EncodeJob", job_name="large", outcome="failed"}
        values: 0+5x20
      - series: stoker_progress_done{job_namespace="a", job_kind="EncodeJob", job_name="large"}
        values: 0+1000x20
      - series: stoker_samples{job_namespace="a", job_kind="EncodeJob", job_name="small", outcome="failed"}
        values: 1x20
      - series: stoker_progress_done{job_namespace="a", job_kind="EncodeJob", job_name="small"}
        values: 1+1x20
    alert_rule_test:
      - eval_time: 10m
        alertname: StokerSamplesFailing
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_kind: EncodeJob, job_name: bad}
            exp_annotations:
              summary: 5% of the samples of a/bad have failed. Its logs name them.

  - name: restart loop
    interval: 1m
    input_series:
      - series: stoker_job_restarts_total{job_namespace="a", job_kind="TrainJob", job_name="loop", cause="Crashed"}
        values: 0x9 1x4 2x50
      # A cause's series begins with its first restart.
      - series: stoker_job_restarts_total{job_namespace="a", job_kind="TrainJob", job_name="loop", cause="Evicted"}
        values: _x18 1x46
      # A new leader takes over old restarts.
      - series: stoker_job_restarts_total{job_namespace="a", job_kind="TrainJob", job_name="old", cause="Crashed", pod="1"}
        values: 9x12
      - series: stoker_job_restarts_total{job_namespace="a", job_kind="TrainJob", job_name="old", cause="Crashed", pod="2"}
        values: _x10 9x54
      - series: stoker_job_restarts_total{job_namespace="a", job_kind="TrainJob", job_name="over", cause="Crashed"}
        values: 0+1x4 4x60
      - series: stoker_job_status{job_namespace="a", job_kind="TrainJob", job_name="over", phase="Failed"}
        values: _x5 1x60
    alert_rule_test:
      - eval_time: 20m
        alertname: StokerRestartLoop
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_kind: TrainJob, job_name: loop}
            exp_annotations:
              summary: TrainJob a/loop restarted 3 times in 30 minutes.
      - {eval_time: 60m, alertname: StokerRestartLoop}

  - name: old checkpoint
    interval: 1m
    input_series:
      - series: stoker_checkpoint_age_seconds{job_namespace="a", job_kind="TrainJob", job_name="unsaved"}
        values: 0+60x90
      - series: stoker_checkpoint_age_seconds{job_namespace="a", job_kind="TrainJob", job_name="saved"}
        values: 0+60x30 0+60x30 0+60x30
    alert_rule_test:
      - {eval_time: 60m, alertname: StokerCheckpointOld}
      - eval_time: 70m
        alertname: StokerCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_kind: TrainJob, job_name: unsaved}
            exp_annotations:
              summary: a/unsaved has saved no checkpoint for 1h 10m 0s. A crash would lose that work.

  - name: slow rank
    interval: 1m
    input_series:
      - series: stoker_stage_seconds_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="0", rank="0", stage="encode"}
        values: 0+50x30
      - series: stoker_work_items_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="0", rank="0"}
        values: 0+50x30
      - series: stoker_stage_seconds_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="1", rank="1", stage="encode"}
        values: 0+50x30
      - series: stoker_work_items_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="1", rank="1"}
        values: 0+10x30
      # A rank without work is not slow.
      - series: stoker_stage_seconds_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="1", rank="2", stage="encode"}
        values: 0+1x30
      - series: stoker_work_items_total{job_namespace="a", job_kind="EncodeJob", job_name="pair", node="1", rank="2"}
        values: 7x30
    alert_rule_test:
      - {eval_time: 10m, alertname: StokerRankSlow}
      - eval_time: 25m
        alertname: StokerRankSlow
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_kind: EncodeJob, job_name: pair, node: "1", rank: "1"}
            exp_annotations:
              summary: Rank 1 of a/pair, on node 1, takes 2.5 times the job's lower quartile.

  - name: operator down
    interval: 1m
    input_series:
      - series: stoker_operator_leader{pod="leader"}
        values: 1x10 stale
      - series: stoker_operator_leader{pod="standby"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 12m, alertname: StokerOperatorDown}
      - eval_time: 20m
        alertname: StokerOperatorDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Stoker operator is leading. Running jobs go on, but nothing starts or recovers.
