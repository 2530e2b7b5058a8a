"""One run, edited again and again."""

import pytest

from kubetron.recipe.merge import merge
from tests.support.cluster import uids
from tests.support.endless_run import ENDLESS, PATIENCE_SECONDS, EndlessRun, train_unbroken
from tests.support.metrics import read_curve, read_log, read_metrics
from tests.support.waiting import wait_for

# Dropout draws by rank, so only without it does another layout give the same losses.
PLAIN = {"model": {"hiddenDropout": 0.0, "attentionDropout": 0.0}, "resources": {"nodes": 1}}


def relaunch(run, **edit):
    before = uids(run.pods)
    with run.restarting():
        run.edit(**edit)
    run.wait_for_condition("Running")
    assert not set(uids(run.pods)) & set(before)
    return run.status["plan"]["layout"], len(run.pods)


def test_a_run_goes_on_from_its_last_step_through_every_edit(namespace, backend):
    run = EndlessRun(namespace, scheduling={"backend": backend}, **PLAIN).start().advance(10)

    assert relaunch(run, resources={"nodes": 2}) == ("dp2", 2)
    image = run.pods[0]["status"]["containerStatuses"][0]["imageID"]  # another name for the only one at hand
    assert relaunch(run, parallelism={"pipeline": 2}, image=image) == ("pp2 dp1", 2)
    assert [pod["spec"]["containers"][0]["image"] for pod in run.pods] == [image] * 2

    run.edit(activeDeadlineSeconds=1)
    run.wait_for_condition("Failed", reason="DeadlineExceeded")
    run.wait(lambda: not run.live_pods)
    curve = run.curve
    run.wait(lambda: run.status["checkpoint"]["step"] == len(curve))
    reference = train_unbroken(namespace, len(curve), **PLAIN)
    assert [*zip(*curve, strict=True)] == [
        pytest.approx(column, rel=1e-3) for column in zip(*reference, strict=True)
    ]

    last = len(curve) + 3
    shrunk = {"resources": {"nodes": 1}, "parallelism": {"pipeline": 1}}
    run.edit(activeDeadlineSeconds=3600, optimizer={"lr": 1e-4}, training={"steps": last}, **shrunk)
    run.wait_for_condition("Succeeded")
    metrics = read_metrics(run.folder)
    assert metrics[len(curve) + 1]["lr"] == pytest.approx(metrics[len(curve)]["lr"] / 10, rel=0.01)
    assert (list(metrics), run.repeated_steps, run.restarts["count"]) == ([*range(1, last + 1)], 0, 0)


@pytest.mark.long
def test_a_run_trains_on_through_an_edit_with_a_wrong_image_or_a_missing_secret(namespace):
    run = EndlessRun(namespace, **PLAIN).start().advance()
    run.wait(lambda: run.status.get("progress"))
    before, image = uids(run.pods), run.pods[0]["spec"]["containers"][0]["image"]
    run.edit(image="localhost/no-such-image:1")
    run.wait_for_condition("EditPending", reason="ImagePullFailed")
    run.edit(image=image, huggingface={"tokenSecretRef": {"name": "hub"}})
    assert '"hub" not found' in run.wait_for_condition("EditPending", reason="ContainerFailed")["message"]
    run.edit(podTemplate={"spec": {"volumes": [{"name": "keys", "secret": {"secretName": "hub"}}]}})
    run.wait_for_condition("EditPending", reason="MountFailed")
    assert (uids(run.pods), run.status["phase"]) == (before, "Running")
    with run.restarting():
        namespace.kubectl("create", "secret", "generic", "hub", "--from-literal=token=none")
    assert not set(uids(run.pods)) & set(before)


def test_a_new_recipe_goes_on_in_an_old_folder_unless_it_is_of_another_model(namespace, backend):
    def create(**sections):
        namespace.kubectl("delete", "ktr", "first", "--ignore-not-found")
        wait_for(lambda: not namespace.list("pods"), PATIENCE_SECONDS)  # they save as they go
        return EndlessRun(
            namespace, scheduling={"backend": backend}, resources={"nodes": 1}, **sections
        ).start()

    def files(run):
        return {path: path.read_bytes() for path in run.folder.glob("checkpoints/*/*")}

    first = create().advance()
    # At once and unchanged, while its pod still saves.
    namespace.kubectl("delete", "ktr", "first")
    first.start().wait_for_condition("Running")
    assert first.status["message"].startswith("goes on from step")

    stranger = create(model={"layers": 4})
    saved, reached = files(stranger), stranger.step
    refusal = stranger.wait_for_condition("Failed", reason="FolderMismatch")
    assert "model.layers is 2 there and 4 here" in refusal["message"]
    assert files(stranger) == saved

    heir = create(training={"steps": reached + 3})
    heir.wait_for_condition("Succeeded")
    assert (heir.step, heir.repeated_steps) == (reached + 3, 0)


@pytest.mark.long
def test_a_one_node_run_grows_by_the_advice_of_its_refusal(namespace):
    spec = merge({key: value for key, value in ENDLESS.items() if key != "storage"}, PLAIN)
    run = namespace.submit(merge(spec, {"checkpoint": {"everySteps": 0}}))
    run.wait(lambda: run.status.get("progress", {}).get("step"), PATIENCE_SECONDS)
    patch = ("patch", "ktr", "first", "--type=merge", "--patch", '{"spec": {"resources": {"nodes": 2}}}')
    refusal = namespace.kubectl(*patch, check=False).stderr
    assert "make a ReadWriteMany claim, and set storage.claimName to it" in refusal

    old, new = run.folder, namespace.claim("shared") / namespace.name / "first"
    run.edit(storage={"claimName": "shared"}, resources={"nodes": 2})
    run.wait(new.exists, PATIENCE_SECONDS)
    moved_at = len(read_curve(old))
    run.wait(lambda: len(read_curve(new)) >= moved_at + 5, PATIENCE_SECONDS)
    assert (len(run.live_pods), run.status["restarts"]["count"]) == (2, 0)
    namespace.kubectl("delete", "ktr", "first")

    steps = [record["step"] for record in read_log(new)][: moved_at + 5]
    assert steps == [*range(1, moved_at + 6)]
    assert len(list(old.glob(f"checkpoints/step-{moved_at:08}-*/kubetron.json"))) == 1
    curve, reference = read_curve(new)[: len(steps)], train_unbroken(namespace, len(steps), **PLAIN)
    assert [*zip(*curve, strict=True)] == [
        pytest.approx(column, rel=1e-3) for column in zip(*reference, strict=True)
    ]
