"""Claims as the cluster has them: their access modes, their sizes, and moves between them."""

import asyncio
import json
import subprocess
from dataclasses import replace

import pytest

from kubetron.controller.observe.diagnostics import survey_volumes
from kubetron.controller.policy.observation import Action, LaunchCheck, Observation
from kubetron.controller.storage import RunStorage
from kubetron.manifests import names
from kubetron.manifests.move import FROM_MOUNT, TO_MOUNT, move_job, move_name
from tests.support.recipes import OWNER, launch_of, tiny
from tests.unit.controller.claims import ClaimsApi, claim, storage_class
from tests.unit.controller.runs import Run

OWN, ONCE, ONE_POD, MANY, READ = (
    "first-checkpoints",
    "ReadWriteOnce",
    "ReadWriteOncePod",
    "ReadWriteMany",
    "ReadOnlyMany",
)
USES = {
    "left": (OWN, {}),
    "named": ("disk", {"storage": {"claimName": "disk"}}),
    "written": ("disk", {"volumes": [{"claimName": "disk", "mountPath": "/data"}]}),
    "read": ("disk", {"volumes": [{"claimName": "disk", "mountPath": "/data", "readOnly": True}]}),
}


def reconcile(storage, run, **facts):
    seen = Observation(run.resource, LaunchCheck(run.launch, run.launch), run.now, **facts)
    return run.see(workload=None, pods=(), storage=asyncio.run(storage.reconcile(seen, run.launch)))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mode", [ONCE, ONE_POD, MANY, READ])
def test_no_pod_is_made_for_a_claim_that_not_all_could_mount(mode, nodes, use):
    name, sections = USES[use]
    decision = reconcile(RunStorage(ClaimsApi(claim(name, mode, size="1Ti"))), Run(nodes, **sections))
    if {ONCE: nodes == 1, ONE_POD: nodes == 1, MANY: True, READ: use == "read"}[mode]:
        assert decision.action is Action.START
    else:
        assert (decision.action, decision.status.condition("Scheduled").reason) == (
            Action.NONE,
            "ClaimUnsuitable",
        )
        assert f"claim {name} is {mode}, so" in decision.status.message


@pytest.mark.parametrize(("recipe_uid", "is_blocking"), [(OWNER.uid, False), ("another", True)])
def test_a_claim_for_one_pod_is_not_for_a_run_while_another_pod_has_it(recipe_uid, is_blocking):
    metadata = {"name": "reader", "labels": {names.UID_LABEL: recipe_uid}}
    pod = {
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"volumes": [{"persistentVolumeClaim": {"claimName": OWN}}]},
    }
    found = asyncio.run(survey_volumes(ClaimsApi(claim(OWN, ONE_POD), pod), launch_of(tiny())))
    assert found.is_blocking == is_blocking


@pytest.mark.parametrize(
    ("made", "asked"),
    [
        ({"storageClassName": "imaginary"}, {"storageClassName": "late"}),
        ({"storageClassName": "imaginary"}, {}),
        ({"storageClassName": "late"}, {"accessMode": MANY}),
        ({"size": "100Pi"}, {"size": "100Gi"}),
    ],
)
def test_an_empty_claim_of_earlier_settings_is_to_be_deleted(made, asked):
    late = storage_class("late", volumeBindingMode="WaitForFirstConsumer")
    api = ClaimsApi(claim(OWN, ONCE, phase="Pending", **made), late)
    found = asyncio.run(survey_volumes(api, launch_of(tiny(storage=asked))))
    assert f"kubectl delete pvc {OWN} -n team" in found.blocker.message


def test_a_claim_is_expanded_once_and_then_not_read_again():
    disk = claim(OWN, ONCE, storageClassName="disks")
    api, run = (
        ClaimsApi(disk, storage_class("disks", allowVolumeExpansion=True)),
        Run(1, storage={"size": "20Gi"}),
    )
    storage = RunStorage(api)

    def resize():
        return asyncio.run(storage.resize(run.resource, run.launch))

    assert (resize(), resize(), api.patches) == ([], [], ["20Gi"])
    disk["status"]["conditions"] = [{"type": "ControllerResizeError", "message": "no space in the zone"}]
    assert "cannot grow to 20Gi: ControllerResizeError: no space in the zone" in resize()[0]
    disk["status"] = {"phase": "Bound", "capacity": {"storage": "20Gi"}}
    assert resize() == []
    api.reads = 0
    assert (resize(), api.reads) == ([], 0)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"size": "20Gi"}, "cannot grow to 20Gi: StorageClass disks does not allow volume expansion"),
        ({"size": "5Gi"}, "has 10Gi, and a claim cannot shrink to 5Gi"),
        ({"size": "10Gi", "accessMode": MANY}, "stays ReadWriteOnce"),
    ],
)
def test_what_a_claim_cannot_become_is_a_warning(asked, words):
    api = ClaimsApi(claim(OWN, ONCE, storageClassName="disks"), storage_class("disks"))
    decision = reconcile(RunStorage(api), Run(1, storage=asked))
    (warning,) = decision.status.warnings
    assert (words in warning, decision.action, api.patches) == (True, Action.START, [])


class Move:
    """A run that has trained on its own claim, and has just been given another."""

    def __init__(self):
        self.run, self.api = (
            Run(2, storage={"claimName": "shared"}).training(),
            ClaimsApi(claim(OWN, ONCE), claim("shared", MANY)),
        )
        status = self.run.resource.status.model_copy(update={"moving_from": OWN})
        self.run.resource = replace(self.run.resource, status=status)

    @property
    def job(self):
        return self.api.objects.get(("Job", move_name(OWNER)))

    def step(self, job_is=None):
        if job_is:
            self.job["status"] = {"conditions": [{"type": job_is, "status": "True", "message": "it broke"}]}
        decision = reconcile(RunStorage(self.api), self.run)
        return decision.status.condition("Running").reason, decision.status.moving_from, decision.action


def test_no_pod_starts_until_the_status_says_that_the_folder_has_moved():
    move = Move()
    assert move.step() == move.step() == ("MovingFolder", OWN, Action.NONE)
    pod = move.job["spec"]["template"]
    assert names.UID_LABEL not in pod["metadata"]["labels"]
    assert move.step(job_is="Complete") == ("MovingFolder", None, Action.NONE)
    assert move.step() == ("WaitingForPods", None, Action.START)


def test_a_move_that_fails_is_undone_by_undoing_the_edit():
    move = Move()
    move.step()
    assert move.step(job_is="Failed") == ("MoveFailed", OWN, Action.NONE)
    move.run.launch = launch_of(tiny(scheduling={"placer": "scheduler"}))
    assert [move.step()[1:] for _ in range(3)] == [
        (OWN, Action.NONE),
        (None, Action.NONE),
        (None, Action.START),
    ]
    assert move.job is None


def test_a_run_does_not_start_afresh_when_its_old_claim_is_gone():
    move = Move()
    del move.api.objects["PersistentVolumeClaim", OWN]
    assert move.step() == ("MoveFailed", OWN, Action.NONE)


FOLDER = "team/my run $HOME [1]"
RUN = {
    f"{FOLDER}/run.json": json.dumps({"uid": OWNER.uid}, indent=2),
    f"{FOLDER}/checkpoints/step-7/kubetron.json": "seven",
    f"{FOLDER}/.lock": "",
}


def write(root, files):
    root.mkdir(exist_ok=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def copy(tmp_path, old, new, *, is_required=True, **sections):
    """Runs the Job's command. Returns its error, and the files of the new claim."""
    mounts = {FROM_MOUNT: tmp_path / "old", TO_MOUNT: tmp_path / "new"}
    write(mounts[FROM_MOUNT], old)
    write(mounts[TO_MOUNT], new)
    launch = launch_of(tiny(storage={"claimName": "shared", "path": FOLDER}, **sections))
    (container,) = move_job(launch, OWN, {}, is_required=is_required)["spec"]["template"]["spec"][
        "containers"
    ]
    words = [mounts.get(word, word.replace("$$", "$")) for word in container["command"]]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (read(mounts[FROM_MOUNT]), bool(done.returncode)) == (old, bool(done.stderr))
    return done.stderr, read(mounts[TO_MOUNT])


def test_the_folder_and_the_data_that_it_reads_are_copied_with_their_times(tmp_path):
    data = {"text/a.jsonl": "a", "text/deep/b.jsonl": "b", "more/c.jsonl": "c"}
    sources = [{"path": "/runs/text/**/*.jsonl"}, {"path": "/runs/more"}]
    sections = {"data": {"format": "text", "sources": sources, "tokenizer": {"type": "bytes"}}}
    cut_short = {f"team/.moving-{OWNER.uid}/run.json": "{"}
    assert copy(tmp_path, RUN | data | {"unread.txt": "x"}, cut_short, **sections) == ("", RUN | data)
    old, new = ((tmp_path / side / "text/a.jsonl").stat().st_mtime_ns for side in ("old", "new"))
    assert old == new


def test_another_runs_folder_is_never_replaced(tmp_path):
    theirs = {f"{FOLDER}/run.json": json.dumps({"uid": "another"}, indent=2)}
    error, files = copy(tmp_path, RUN, theirs)
    assert ("already has other files" in error, files) == (True, theirs)


def test_a_run_that_comes_back_sets_its_older_folder_aside(tmp_path):
    older = RUN | {f"{FOLDER}/checkpoints/step-7/kubetron.json": "older"}
    error, files = copy(tmp_path, RUN, older)
    assert (error, RUN.items() <= files.items(), len(files)) == ("", True, 6)
    assert "older" in files.values()


def test_only_a_run_with_no_step_may_have_nothing_to_copy(tmp_path):
    assert copy(tmp_path, {}, {}, is_required=False) == ("", {})
    assert "has no run" in copy(tmp_path, {}, {})[0]
    assert copy(tmp_path, RUN, {}, is_required=False) == ("", RUN)
