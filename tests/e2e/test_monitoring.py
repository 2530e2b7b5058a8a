"""A real Prometheus scrapes the operator while a run trains, restarts, fails and is deleted."""

import json

import pytest
import yaml

from tests.support.cluster import OPERATOR_NAMESPACE, Namespace, command
from tests.support.endless_run import EndlessRun
from tests.support.metrics import read_metrics
from tests.support.monitoring import FILES, argo_health, panel_queries
from tests.support.prometheus import Prometheus

# A run on the CPU has no MFU, and this one does not evaluate.
EMPTY_PANELS = {("MFU", "A"), ("Runs", "F"), ("Loss", "B")}


@pytest.fixture
def prometheus(chart, tmp_path):
    options = ["--set=monitoring.podMonitor.enabled=true", "--show-only=templates/pod-monitor.yaml"]
    rendered = command("helm", "template", "kubetron", FILES.parent, "-n", OPERATOR_NAMESPACE, *options)
    with Prometheus.following(yaml.safe_load(rendered.stdout), tmp_path) as server:
        yield server


def test_prometheus_the_log_and_argo_cd_follow_a_run(namespace, prometheus):
    operator, ours = Namespace(OPERATOR_NAMESPACE), f'recipe_namespace="{namespace.name}"'
    run = EndlessRun(namespace, resources={"nodes": 1}, scheduling={"backend": "job"}).start().advance(10)
    with run.restarting():
        run.inject("rank-0", "exit 137")
    run.advance(8)
    prometheus.wait_for(f'kubetron_run_faults_total{{{ours}, cause="WorkerKilled"}} == 1')
    prometheus.wait_for(f"kubetron_run_tokens_per_second{{{ours}}} > 0")

    samples = prometheus.query(f'{{__name__=~"kubetron_run_.+", {ours}}}')
    figures = {labels["__name__"].removeprefix("kubetron_run_"): value for labels, value in samples}
    logged = read_metrics(run.folder)[int(figures["step"])]
    assert figures["loss"] == pytest.approx(logged["loss"], abs=1e-4)
    assert (figures["restarts_total"], figures["devices"], figures["checkpoint_step"] % 7) == (1, 1, 0)
    assert 0 < figures["goodput_ratio"] < 1
    assert figures["unsaved_seconds"] <= figures["checkpoint_age_seconds"] < figures["held_seconds_total"]
    leaders = {labels["pod"]: value for labels, value in prometheus.query("kubetron_leader")}
    assert sorted(leaders.values()) == [0, 1]
    leader = max(leaders, key=leaders.get)
    assert {(labels["namespace"], labels["pod"]) for labels, _ in samples} == {(OPERATOR_NAMESPACE, leader)}
    queries = panel_queries(namespace.name)
    assert {panel for panel, query in queries.items() if not prometheus.query(query)} == EMPTY_PANELS
    assert argo_health(run.body)[0] == "Progressing"

    run.inject("rank-0", "out of memory")
    prometheus.wait_for(f'ALERTS{{{ours}, alertstate="firing"}}')
    firing = [alert for alert in prometheus.get("alerts")["alerts"] if alert["state"] == "firing"]
    (alert,) = (alert for alert in firing if alert["labels"].get("namespace") == namespace.name)
    assert alert["annotations"]["summary"] == f"{namespace.name}/first has failed with OutOfMemory"
    assert {rule["health"] for group in prometheus.get("rules")["groups"] for rule in group["rules"]} == {
        "ok"
    }
    assert argo_health(run.body) == ("Degraded", run.status["message"])

    namespace.kubectl("delete", "ktr", run.name, "--wait=false")
    prometheus.wait_for(f'absent({{__name__=~"kubetron_run_.+", {ours}}})')
    lines = [json.loads(line) for line in operator.kubectl("logs", leader).stdout.splitlines()]
    told = [line["message"] for line in lines if line.get("recipe_namespace") == namespace.name]
    assert any("OutOfMemory" in message for message in told)
