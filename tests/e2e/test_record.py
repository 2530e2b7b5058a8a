"""A finished run's folder, under an edit and under recipes that are applied in its place."""

from tests.support.cluster import TRAINING_SECONDS
from tests.support.metrics import read_log
from tests.support.recipes import resource, tiny
from tests.support.viewer import Viewer

NEW_RATE = {"optimizer": {"lr": 1e-4}}
CHANGE = "optimizer.lr was 0.0003 and is now 0.0001"


def test_a_finished_folder_never_passes_for_another_recipes_result(namespace, backend, tmp_path):
    folder = namespace.claim("runs") / namespace.name / "first"
    spec = tiny(scheduling={"backend": backend}, storage={"claimName": "runs"})

    def apply_anew(spec):
        namespace.kubectl("delete", "ktr", "first", "--ignore-not-found", "--cascade=foreground")
        return namespace.submit(spec)

    def outcome(run, kind):
        run.wait_for_condition(kind, seconds=TRAINING_SECONDS)
        return run.status["message"]

    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert outcome(apply_anew(spec), "Succeeded").startswith("trained 4 steps")
    edit = namespace.kubectl("apply", "-f", "-", stdin=resource(spec | NEW_RATE), check=False)
    assert (edit.returncode, CHANGE in edit.stderr) == (1, True)

    assert "no step was made" in outcome(apply_anew(spec), "Succeeded")

    before = files()
    run = apply_anew(spec | NEW_RATE | {"resources": {"device": "cpu", "nodes": 2}})
    assert CHANGE in outcome(run, "Failed")
    run.wait(lambda: not run.pods)  # a leader's key is in the folder while it lives
    assert (run.status["restarts"]["last"]["cause"], files()) == ("FolderMismatch", before)

    run.edit(training={"steps": 6}, resources={"nodes": 1})
    message, continuation = outcome(run, "Succeeded"), run.status["continuation"]
    assert ("step 4" in continuation, CHANGE in continuation) == (True, True)
    assert message.startswith(f"{continuation}; trained to step 6")
    assert continuation in Viewer(namespace, tmp_path).ask("status", "first").stdout.splitlines()[1]
    assert ("Warning", "Continued") in run.events
    assert [line["step"] for line in read_log(folder)] == [1, 2, 3, 4, 5, 6]
