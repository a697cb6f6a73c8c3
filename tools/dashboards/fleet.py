"""The dashboard of all jobs, and of the operator."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from tools.dashboards.parts import JOB_LABELS, figure, graph, job_table, page, stacked, words

CHOSEN = 'job_namespace=~"$namespace", job_name=~"$job"'
STATUS = f"max by ({JOB_LABELS}, phase, reason) (stoker_job_status{{{CHOSEN}}})"
RESTARTS = f"max by ({JOB_LABELS}, cause) (stoker_job_restarts_total{{{CHOSEN}}})"


def per_job(metric: str) -> str:
    """One series for each job, also while two pods report it during a handover."""
    return f"max by ({JOB_LABELS}) ({metric}{{{CHOSEN}}})"


def fleet() -> Dashboard:
    dashboard = page("stoker-fleet", "Fleet")
    for panel in _headlines():
        dashboard.with_panel(panel)
    dashboard.with_panel(
        job_table(
            "Jobs",
            STATUS,
            {
                "Progress": (per_job("stoker_job_progress_ratio"), "percentunit"),
                "Rate": (per_job("stoker_progress_rate"), "suffix:/s"),
                "Time left": (per_job("stoker_progress_eta_seconds"), "dtdurations"),
                "Nodes": (per_job("stoker_job_nodes"), "short"),
                "GPUs": (per_job("stoker_job_gpus"), "short"),
                "Restarts": (f"sum by ({JOB_LABELS}) ({RESTARTS})", "short"),
                "Goodput": (per_job("stoker_job_goodput_ratio"), "percentunit"),
            },
        )
    )
    for title, panels in [("Use", _use()), ("Recovery and the operator", _operator())]:
        dashboard.with_row(Row(title))
        for panel in panels:
            dashboard.with_panel(panel)
    return dashboard


def _headlines() -> list:
    productive = per_job("stoker_job_productive_seconds_total")
    return [
        figure(
            "Moving",
            "Jobs whose progress changed in the last five minutes.",
            f"sum(max by ({JOB_LABELS}) (changes(stoker_progress_done{{{CHOSEN}}}[5m])) > bool 0)",
        ),
        figure(
            "Last to finish in",
            "The longest time left among the running jobs.",
            f"max({per_job('stoker_progress_eta_seconds')})",
            "dtdurations",
        ),
        words(
            "Running, or waiting on",
            "Unfinished jobs by their status's reason.",
            f"count by (reason) (max by ({JOB_LABELS}, reason) "
            f'(stoker_job_status{{{CHOSEN}, phase!~"Succeeded|Failed"}}))',
            "{{reason}}",
            counted=True,
        ).span(8),
        figure("GPUs held", "GPUs in the jobs' pods.", f"sum({per_job('stoker_job_gpus')})"),
        figure(
            "Goodput",
            "The share of held GPU time that made lasting progress.",
            f"sum({productive}) / sum({per_job('stoker_job_held_seconds_total')})",
            "percentunit",
        ),
    ]


def _use() -> list:
    return [
        stacked("Jobs by phase", "", {"{{phase}}": f"count by (phase) ({STATUS})"}),
        stacked(
            "GPUs held, by namespace",
            "",
            {"{{job_namespace}}": f"sum by (job_namespace) ({per_job('stoker_job_gpus')})"},
        ),
        graph(
            "GPU utilisation",
            "The mean over each job's GPUs.",
            {
                "{{job_namespace}}/{{job_name}}": f"avg by ({JOB_LABELS}) "
                f"(stoker_gpu_utilization_ratio{{{CHOSEN}}})"
            },
            "percentunit",
        ),
    ]


def _operator() -> list:
    reconciles = "sum by (le) (rate(stoker_reconcile_seconds_bucket[$__rate_interval]))"
    panels = [
        stacked("Restarts by cause", "", {"{{cause}}": f"sum by (cause) ({RESTARTS})"}),
        graph(
            "Recovery time",
            "From a fault to the next progress: the mean of the last hour, over all jobs.",
            {
                "{{job_kind}}": "sum by (job_kind) (rate(stoker_recovery_seconds_sum[1h])) "
                "/ sum by (job_kind) (rate(stoker_recovery_seconds_count[1h]))"
            },
            "s",
        ),
        graph(
            "Reconcile latency",
            "",
            {
                "median": f"histogram_quantile(0.5, {reconciles})",
                "99th percentile": f"histogram_quantile(0.99, {reconciles})",
            },
            "s",
        ),
        graph(
            "Operator health",
            "Each release has one leader.",
            {
                "leaders": "sum(stoker_operator_leader)",
                "errors a second": "sum(rate(stoker_reconcile_errors_total[$__rate_interval]))",
            },
        ),
    ]
    return [panel.span(6) for panel in panels]
