"""The dashboards of one EncodeJob and of one TrainJob."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from tools.dashboards.parts import figure, graph, page, stacked, words


def encode_job() -> Dashboard:
    job = _selector("EncodeJob")
    panels = [
        stacked(
            "Samples by outcome",
            "report.jsonl in the output lists each skipped or failed sample with its cause.",
            {"{{outcome}}": f"max by (outcome) (stoker_samples{{{job}}})"},
        ).span(12),
        graph("Samples a second", "", {"rate": f"max(stoker_progress_rate{{{job}}})"}).span(12),
    ]
    return _dashboard("EncodeJob", "samples", "encode", {"Encoding": panels})


def train_job() -> Dashboard:
    job = _selector("TrainJob")

    def line(title: str, metric: str, unit: str = "short", description: str = ""):
        return graph(title, description, {title.lower(): f"max({metric}{{{job}}})"}, unit)

    training = [
        line("Loss", "stoker_train_loss", description="history.jsonl has every step."),
        line("Gradient norm", "stoker_train_gradient_norm", description="Before clipping."),
        line("Learning rate", "stoker_train_learning_rate", "sci"),
        graph(
            "Evaluation",
            "The latest scores.",
            {"{{metric}}": f"max by (metric) (stoker_evaluation_score{{{job}}})"},
        ),
        line("Steps a second", "stoker_progress_rate"),
        line(
            "Checkpoint age",
            "stoker_checkpoint_age_seconds",
            "s",
            "The work that a crash would lose now.",
        ),
    ]
    return _dashboard("TrainJob", "steps", "compute", {"Training": training})


def _selector(kind: str) -> str:
    return f'job_namespace="$namespace", job_kind="{kind}", job_name="$job"'


def _dashboard(kind: str, unit: str, main_stage: str, rows: dict[str, list]) -> Dashboard:
    job = _selector(kind)
    dashboard = page(f"stoker-{kind}", kind, kind)
    for panel in _headlines(job, unit):
        dashboard.with_panel(panel)
    rows = rows | {"Where the time goes": _time(job, main_stage), "Machines": _machines(job)}
    for title, panels in rows.items():
        dashboard.with_row(Row(title))
        for panel in panels:
            dashboard.with_panel(panel)
    return dashboard


def _headlines(job: str, unit: str) -> list:
    return [
        words(
            "Status",
            "`kubectl get stoker -o wide` gives the whole message.",
            f"max by (phase, reason) (stoker_job_status{{{job}}})",
            "{{phase}}: {{reason}}",
        ),
        figure("Progress", "", f"max(stoker_job_progress_ratio{{{job}}})", "percentunit"),
        figure("Rate", "", f"max(stoker_progress_rate{{{job}}})", f"suffix: {unit}/s"),
        figure("Time left", "", f"max(stoker_progress_eta_seconds{{{job}}})", "dtdurations"),
        words(
            "Ranks are in",
            "How many processes are in each phase: download, load, step, save and so on.",
            f"sum by (phase) (stoker_rank_phase{{{job}}})",
            "{{phase}}",
            counted=True,
        ),
        figure(
            "Goodput",
            "The share of held GPU time that made lasting progress.",
            f"max(stoker_job_goodput_ratio{{{job}}})",
            "percentunit",
        ),
    ]


def _time(job: str, main_stage: str) -> list:
    def by_rank(series: str) -> str:
        return f"sum by (rank) (rate({series}[$__rate_interval]))"

    computing = by_rank(f'stoker_stage_seconds_total{{{job}, stage="{main_stage}"}}')
    items = by_rank(f"stoker_work_items_total{{{job}}}")
    stages = f"rate(stoker_stage_seconds_total{{{job}}}[$__rate_interval])"
    return [
        stacked(
            "Time by stage",
            "The mean over the ranks. Stages that overlap can add up to more than 100%.",
            {"{{stage}}": f"avg by (stage) ({stages})"},
            "percentunit",
        ),
        graph(
            "Slowest ranks",
            f"Seconds of {main_stage} for each item.",
            {"rank {{rank}}": f"topk(8, {computing} / ({items} > 0))"},
            "s",
        ),
        graph(
            "Longest silence",
            "The time since a rank last showed a sign of life.",
            {"silence": f"max(stoker_heartbeat_age_seconds{{{job}}})"},
            "s",
        ),
    ]


def _machines(job: str) -> list:
    used = f"stoker_gpu_memory_used_bytes{{{job}}} / stoker_gpu_memory_capacity_bytes{{{job}}}"
    panels = [
        graph(
            "GPU utilisation",
            "The mean over each node's GPUs.",
            {"node {{node}}": f"avg by (node) (stoker_gpu_utilization_ratio{{{job}}})"},
            "percentunit",
        ),
        graph(
            "GPU memory",
            "The fullest GPU of each node.",
            {"node {{node}}": f"max by (node) ({used})"},
            "percentunit",
        ),
        graph("Nodes", "", {"nodes": f"max(stoker_job_nodes{{{job}}})"}).min(0),
        stacked(
            "Restarts by cause",
            "",
            {"{{cause}}": f"max by (cause) (stoker_job_restarts_total{{{job}}})"},
        ),
    ]
    return [panel.span(6) for panel in panels]
