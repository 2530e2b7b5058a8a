"""`status.copy`, and the stages that check and finish a copy, through the whole reconciler."""

from datetime import timedelta

import pytest

from kubetron.cli.views.status import change_lines
from kubetron.controller.run_metrics import RunCollector
from kubetron.objects.recipe import RecipeResource
from kubetron.recipe.problems import RecipeError
from kubetron.report import Cause, CopyStatus, Fault, Outcome, Report, Restarts, SavedCheckpoint, now
from tests.support.recipes import OWNER, launch_of, tiny
from tests.unit.controller.test_stages import EXPORT, Staged

URL = "s3://runs/first"
DOWN = "cannot write: it is busy (HTTP 503)"


def copied(step, **fields):
    return {"copy_status": CopyStatus(url=URL, step=step, **fields)}


@pytest.fixture
def run(monkeypatch):
    mock = {"format": "mock", "sources": None, "tokenizer": None}
    staged = Staged(monkeypatch, checkpoint={"copyTo": f"{URL}/"}, data=mock, export=EXPORT).settle()
    assert staged.status.phase == "Preparing"
    return staged.end("prepare").train()


def tell(run, **fields):
    run.report = run.report.model_copy(update=fields)
    return run.settle(after=31)


def saved(run, step):
    return SavedCheckpoint(step=step, path=f"/runs/step-{step}", time=run.now)


def test_a_failing_copy_shows_and_training_goes_on(run):
    tell(run, **copied(2, error=DOWN))
    assert (run.status.phase, run.body["status"]["copy"]) == (
        "Running",
        {"url": URL, "step": 2, "error": DOWN},
    )
    assert {f"Copy fails: {DOWN}", "copied step 2"} <= {*change_lines(RecipeResource.of(run.body))}
    tell(run, **copied(3))
    assert [reason for reason in run.events if reason.startswith("Copy")] == ["CopyFailing", "CopyRecovered"]


def test_a_run_succeeds_once_its_export_stage_has_finished_the_copy(run):
    assert run.finish(**copied(2)).status.phase == "Exporting"
    run.end("export", export="/runs/export", **copied(4, export=f"{URL}/export")).settle(after=60)
    assert (run.status.phase, run.status.copy_status.step) == ("Succeeded", 4)
    assert run.status.message.endswith(f"; it is copied to {URL}")


def test_a_run_whose_store_is_down_says_what_it_lacks_and_tries_again_with_no_training_pod(run):
    run.finish(**copied(2)).end("export", export="/runs/export", **copied(2, error=DOWN))
    assert run.status.phase == "Succeeded"
    assert f"step 4 and the export did NOT reach {URL}, which ends at step 2: {DOWN}" in run.status.message
    assert "CopyIncomplete" in run.events
    for edit in ({"attempt": 1}, {"checkpoint": {"copyTo": "s3://other/first"}}):
        assert run.edit(**edit).status.phase == "Exporting", run.status.message
        assert run.status.stages.train
    assert run.status.copy_status == CopyStatus(url="s3://other/first")


@pytest.mark.parametrize("phase", ["Suspended", "Failed"])
def test_a_run_at_rest_gets_a_pod_for_its_last_checkpoint(run, phase):
    tell(run, checkpoint=saved(run, 3), **copied(2))
    last, run.report = run.report, None
    if phase == "Failed":
        restarts = Restarts(last=Fault(cause=Cause.BAD_DATA, message="line 3"))
        result = Report.model_validate(dict(last) | {"outcome": Outcome.FAILED, "restarts": restarts})
        run.exit(None, message=result.model_dump_json())
    else:
        run.edit(suspend=True)
        for pod in run.cache.pods_of(OWNER.uid):
            run.cache.drop_pod(pod)
        run.settle()
    assert (run.status.phase, "step 3 did NOT reach" in run.status.message) == (phase, True)
    run.end("upload", **copied(3)).settle(after=60)
    assert (run.status.phase, run.status.message.endswith(f"it is copied to {URL}")) == (phase, True)
    if phase == "Suspended":
        assert (run.edit(suspend=False).status.stages.upload, run.job("upload")) == (None, None)


def test_the_ttl_of_a_failed_run_waits_for_its_last_checkpoint_to_be_copied(run):
    expired = []

    async def delete(kind, *names, version=None):
        return expired.append(kind) if version else await Staged.delete(run, kind, *names)

    run.delete = delete
    run.edit(ttlSecondsAfterFinished=0)
    last, run.report = tell(run, checkpoint=saved(run, 3), **copied(2)).report, None
    restarts = Restarts(last=Fault(cause=Cause.BAD_DATA, message="line 3"))
    result = Report.model_validate(dict(last) | {"outcome": Outcome.FAILED, "restarts": restarts})
    run.exit(None, message=result.model_dump_json()).settle(after=60)
    assert (run.status.phase, bool(run.job("upload")), expired) == ("Failed", True, [])
    run.end("upload", **copied(3))
    assert expired


def test_the_metrics_have_the_copys_step_its_lag_and_its_failure(run):
    tell(run, **copied(2, error=DOWN, pending_since=now() - timedelta(hours=1)))
    families = RunCollector(run.cache, lambda uid: None).collect()
    values = {each.name: each.samples[0].value for each in families if "copy" in each.name}
    assert values == {
        "kubetron_run_copy_step": 2,
        "kubetron_run_copy_lag_seconds": pytest.approx(3600, abs=300),
        "kubetron_run_copy_failing": 1,
    }


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("/runs/copies", "not the URL of a folder"),
        ("hf://datasets/a/b", "cannot be used here"),
        ("s3://key:made-up@runs/first", "a user, a password"),
        ("s3://runs/base/", "the copy that initFrom.checkpoint names"),
    ],
)
def test_a_url_that_cannot_hold_the_copy_is_refused(url, words):
    with pytest.raises(RecipeError, match=f"checkpoint.copyTo.*{words}") as caught:
        launch_of(tiny(checkpoint={"copyTo": url}, initFrom={"checkpoint": "s3://runs/base"}))
    assert "made-up" not in str(caught.value)
