import json

import pytest

from tests.chart.helm import RefusedError
from tests.support.cluster import command
from tests.support.monitoring import DASHBOARD, RULES, panel_queries, program

PARTS = ("podMonitor", "alerts", "dashboard")


def rules_of(prometheus_rule):
    return [rule for group in prometheus_rule["spec"]["groups"] for rule in group["rules"]]


def test_by_default_the_chart_needs_no_crd_of_prometheus(chart):
    assert not [body for body in chart.render() if body["apiVersion"].startswith("monitoring.")]


def test_each_object_carries_its_file_and_the_labels_that_select_it(chart):
    values = {"monitoring": {part: {"enabled": True, "labels": {"release": "2026"}} for part in PARTS}}
    objects = {body["kind"]: body for body in chart.render(values, namespace="2026")}
    monitor, rules, dashboard = (objects[kind] for kind in ("PodMonitor", "PrometheusRule", "ConfigMap"))

    for body in (monitor, rules, dashboard):
        assert body["metadata"]["namespace"] == body["metadata"]["labels"]["release"] == "2026"
    assert rules_of(rules) == RULES
    assert json.loads(dashboard["data"]["kubetron.json"]) == DASHBOARD
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    pod = objects["Deployment"]["spec"]["template"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


def test_an_alert_can_be_left_out_and_a_misspelt_one_is_refused(chart):
    def without(name):
        return chart.one("PrometheusRule", {"monitoring": {"alerts": {"enabled": True, "without": [name]}}})

    assert rules_of(without(RULES[-1]["alert"])) == RULES[:-1]
    with pytest.raises(RefusedError, match=r"no alert is named RunFailed; there are .*KubetronRunFailed"):
        without("RunFailed")


def test_the_logging_values_reach_the_operator(chart):
    arguments = chart.pod({"logging": {"format": "text", "level": "debug"}})["containers"][0]["args"]
    assert {"--log-format=text", "--log-level=debug"} <= set(arguments)


def test_the_time_between_writes_of_progress_reaches_the_operator(chart):
    assert "--progress-seconds=30" in chart.pod()["containers"][0]["args"]
    assert "--progress-seconds=5" in chart.pod({"progressSeconds": 5})["containers"][0]["args"]


def test_every_query_of_the_dashboard_parses(tmp_path):
    rules = [{"record": f"query_{number}", "expr": it} for number, it in enumerate(panel_queries().values())]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    checked = command(program("promtool"), "check", "rules", tmp_path / "rules.yaml")
    assert f"{len(rules)} rules" in checked.stdout
