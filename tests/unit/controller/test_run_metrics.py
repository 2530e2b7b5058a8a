import asyncio
import math
from dataclasses import replace
from datetime import timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import CollectorRegistry, generate_latest

from kubetron.controller import run_metrics
from kubetron.controller.kube.cache import Cache
from kubetron.controller.metrics import REGISTRY, serve_metrics
from kubetron.report import Outcome, Progress, Restarts, SavedCheckpoint
from tests.support.cluster import command
from tests.support.monitoring import ALERTS_FILE, DASHBOARD, RULES, metrics_named, program
from tests.support.recipes import ROOT
from tests.unit.controller.runs import FAULT, START, Run, ended

DAY = 86_400
PROGRESS = Progress(
    step=20,
    steps=100,
    loss=2.5,
    validation_loss=2.75,
    tokens_per_second=1e8,
    step_seconds=0.5,
    peak_memory_gib=2,
    gpu="NVIDIA H100 80GB HBM3",
    eta=START + timedelta(seconds=500),
)
CHECKPOINT = SavedCheckpoint(step=10, path="/runs/10", time=START + timedelta(seconds=60))


def tell(run, after, progress=PROGRESS, **fields):
    run.see(after, leader_report=run.report(**fields).model_copy(update={"progress": progress}))


def collector_of(run, cache=None):
    cache = cache or Cache()
    cache.put_recipe(run.resource)
    for pod in run.pods:
        cache.put_pod(pod)
    return run_metrics.RunCollector(cache, lambda _: run.launch)


@pytest.fixture
def scrape(monkeypatch):
    """Each sample's value, by its short name and its labels beyond the run's."""

    def values(run, after=0):
        monkeypatch.setattr(run_metrics, "now", lambda: run.now + timedelta(seconds=after))
        found = {}
        for sample in (sample for family in collector_of(run).collect() for sample in family.samples):
            namespace, name, *others = sample.labels.values()
            assert (namespace, name) == ("team", "first")
            found[" ".join([sample.name.removeprefix("kubetron_run_"), *others])] = sample.value
        return found

    return values


def test_a_run_that_trains_has_these_samples(scrape):
    run = Run(recovery={"stallSeconds": 300}).training()
    restarts = Restarts(count=3, by_cause={"Stalled": 2, "PodLost": 1}, lost_steps=7, last=FAULT)
    tell(run, 100, checkpoint=CHECKPOINT, restarts=restarts, kept_seconds=90)
    mfu = run.resource.status.progress.mfu
    assert 0 < mfu < 1
    assert scrape(run, after=5) == {
        "phase Running Training": 1,
        "step": 20,
        "target_steps": 100,
        "loss": 2.5,
        "validation_loss": 2.75,
        "tokens_per_second": 1e8,
        "mfu_ratio": mfu,
        "step_duration_seconds": 0.5,
        "peak_memory_bytes": 2 * 2**30,
        "eta_timestamp_seconds": START.timestamp() + 500,
        "goodput_ratio": 0.9,
        "devices": 2,
        "held_seconds_total": 105,
        "restarts_total": 3,
        "faults_total Stalled": 2,
        "faults_total PodLost": 1,
        "lost_steps_total": 7,
        "progress_age_seconds": 5,
        "stall_limit_seconds": 300,
        "checkpoint_step": 10,
        "checkpoint_age_seconds": 45,
        "checkpoint_interval_seconds": 900,
        "unsaved_seconds": 45,
    }


def test_a_recipe_with_no_status_has_a_phase_and_zeros(scrape):
    assert scrape(Run()).items() >= {"phase Pending ": 1, "restarts_total": 0}.items()


def test_a_run_that_has_ended_holds_nothing_and_has_no_speed(scrape):
    run = Run().training()
    run.pods = ended(
        run.pods, run.report(outcome=Outcome.SUCCEEDED).model_copy(update={"progress": PROGRESS})
    )
    run.see(100)
    samples = scrape(run, after=DAY)
    assert (samples["phase Succeeded Completed"], samples["loss"], samples["devices"]) == (1, 2.5, 0)
    assert samples["end_timestamp_seconds"] == START.timestamp() + 100
    assert not samples.keys() & {"tokens_per_second", "mfu_ratio", "unsaved_seconds", "progress_age_seconds"}


def test_a_run_that_resumes_after_a_day_is_neither_stalled_nor_at_risk(scrape):
    run = Run()
    tell(run, 60, checkpoint=CHECKPOINT)
    run.see(pods=run.pods[:1])
    tell(run, DAY, checkpoint=CHECKPOINT)
    samples = scrape(run, after=10)
    assert samples["checkpoint_age_seconds"] == DAY + 10
    assert samples["unsaved_seconds"] == samples["progress_age_seconds"] == 10


def test_a_run_that_never_saves_has_all_its_training_at_risk(scrape):
    samples = scrape(Run(checkpoint={"everyMinutes": 0}).training(), after=DAY)
    assert samples["unsaved_seconds"] == DAY
    assert not samples.keys() & {"checkpoint_age_seconds", "checkpoint_interval_seconds"}


def test_a_step_with_no_finite_loss_is_nan_and_no_step_is_no_sample(scrape):
    run = Run()
    tell(run, 0, Progress(step=0, steps=100))
    assert "loss" not in scrape(run)
    tell(run, 60, Progress(step=5, steps=100))
    assert math.isnan(scrape(run)["loss"])


def test_causes_that_an_image_makes_up_share_one_series(scrape):
    run = Run()
    tell(run, 0, restarts=Restarts(count=50, by_cause={f"cause-{n}": 1 for n in range(50)}, last=FAULT))
    assert {key: value for key, value in scrape(run).items() if "faults" in key} == {"faults_total Other": 50}


def test_of_two_recipes_with_one_name_the_newer_is_exported_and_a_deleted_one_never():
    cache, run = Cache(), Run().training()
    owner = run.resource.owner.model_copy(update={"uid": "later"})
    cache.put_recipe(replace(Run().resource, owner=owner, created=START + timedelta(seconds=1)))
    collector = collector_of(run, cache)
    assert [sample.labels["phase"] for sample in next(collector.collect()).samples] == ["Pending"]
    for uid in list(cache.recipes):
        cache.drop_recipe(uid)
    assert not [sample for family in collector.collect() for sample in family.samples]


def test_a_scrape_is_compressed_on_request_and_passes_promtools_lint():
    async def fetch(encoding):
        app = web.Application()
        app.router.add_get("/metrics", serve_metrics)
        async with TestClient(TestServer(app)) as client:
            response = await client.get("/metrics", headers={"Accept-Encoding": encoding})
            return response.headers.get("Content-Encoding"), await response.text()

    REGISTRY.register(collector := collector_of(Run().training()))
    try:
        (packing, text), (no_packing, _) = (asyncio.run(fetch(it)) for it in ("gzip", "identity"))
    finally:
        REGISTRY.unregister(collector)
    assert (packing, no_packing) == ("gzip", None)
    assert 'kubetron_run_step{recipe="first",recipe_namespace="team"} 1.0' in text
    command(program("promtool"), "check", "metrics", stdin=text)


def test_the_alerts_the_dashboard_and_the_manual_agree_with_what_is_exported():
    registry = CollectorRegistry()
    registry.register(collector_of(Run()))
    exported = (generate_latest(REGISTRY) + generate_latest(registry)).decode()
    assert metrics_named(ALERTS_FILE.read_text() + str(DASHBOARD)) <= metrics_named(exported)

    page = (ROOT / "docs" / "monitoring.md").read_text()
    families = {line.split()[2] for line in exported.splitlines() if line.startswith("# TYPE kubetron_")}
    assert {name for name in metrics_named(page) if name.startswith("kubetron_")} == families
    assert [rule["alert"] for rule in RULES if f"`{rule['alert']}`" not in page] == []
