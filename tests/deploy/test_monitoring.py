import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.deploy import ALERTS, REPOSITORY, dashboards, needs, panel_queries

ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")
each_dashboard = pytest.mark.parametrize("dashboard", dashboards(), ids=lambda each: each["uid"])


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def alert_names():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    return {rule["alert"] for rule in group["rules"] if "alert" in rule}


@needs("promtool")
def test_every_alert_fires_when_it_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    tests = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alert_names()


@needs("promtool")
@each_dashboard
def test_every_query_is_valid_promql(dashboard, tmp_path):
    queries = panel_queries(dashboard, namespace="a", job="b")
    rules = [{"record": f"query{n}", "expr": query} for n, (_, query) in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.json")


@each_dashboard
def test_panels_use_the_chosen_data_source_and_do_not_overlap(dashboard):
    variables = [variable["name"] for variable in dashboard["templating"]["list"]]
    assert variables == ["datasource", "namespace", "job"]
    cells = []
    for panel in dashboard["panels"]:
        assert panel["type"] == "row" or panel["datasource"]["uid"] == "${datasource}"
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += [(x + right, y + down) for right in range(width) for down in range(height)]
    assert len(cells) == len(set(cells))


def test_the_manual_covers_each_alert_and_each_metric_in_use():
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    queries = ALERTS.read_text() + json.dumps(dashboards())
    metrics = re.findall(r"(?<!:)\b(stoker_\w+?)(?:_bucket|_sum|_count)?\b", queries)
    assert {name for name in alert_names() | set(metrics) if f"`{name}`" not in manual} == set()
