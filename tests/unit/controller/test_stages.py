"""The prepare and export stages, through the whole reconciler, over an API server that is a dictionary."""

import asyncio
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from itertools import count

import pytest

from kubetron.controller import reconciler
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.launches import LaunchStore
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.objects.pod import JOB_LABEL, Pod, StagePod
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.placement.cluster import Node, Taint
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_template import required_terms
from kubetron.report import Activity, Cause, Fault, Outcome, Progress, Report, SavedCheckpoint
from kubetron.stages import EXPORT_VARIABLE, PODS_VARIABLE, StageReport
from tests.support.recipes import OWNER, example_spec, resource, tiny
from tests.unit.controller.claims import claim, storage_class
from tests.unit.controller.runs import START

TEXT = {"format": "text", "sources": [{"path": "/runs/a.txt"}], "tokenizer": {"type": "bytes"}}
OTHER_TEXT = {"sources": [{"path": "/runs/b.txt"}]}
EXPORT = {"format": "huggingface"}
GPU, ZONE = "nvidia.com/gpu", "topology.kubernetes.io/zone"
ON_GPUS = {"resourceName": GPU}
BAD_DATA = Fault(cause=Cause.BAD_DATA, message="a.txt: line 3 is not JSON")


def node(name, gpus=0, zone="a"):
    room = {"cpu": 8000, "memory": 2**35 * 1000, "pods": 110_000} | ({GPU: gpus * 1000} if gpus else {})
    taints = (Taint(GPU, "", "NoSchedule"),) if gpus else ()
    return Node(name, {"kubernetes.io/hostname": name, ZONE: zone}, taints, room)


def variables(job):
    return {each["name"]: each.get("value") for each in pod_of(job)["containers"][0]["env"]}


def pod_of(job):
    return job["spec"]["template"]["spec"]


class Staged:
    """One recipe's cluster. It is the API server, the launchers and the queue of a real reconciler."""

    def __init__(self, monkeypatch, modes=("ReadWriteMany",), **sections):
        self.now, self.cache, self.uids, self.report = START, Cache(), count(), None
        self.objects = {("PersistentVolumeClaim", "disk"): claim("disk", *modes)}
        self.profile, self.admit, self.events = {}, lambda body: body, []
        monkeypatch.setattr(reconciler, "now", lambda: self.now)
        fixed = {"scheduling": {"placer": "scheduler"}, "storage": {"claimName": "disk"}}
        self.body = resource(merge(tiny(model=example_spec()["model"], data=TEXT, **fixed), sections))
        self.body["metadata"] |= OWNER.to_json() | {"generation": 1, "creationTimestamp": START.isoformat()}
        self.body["metadata"]["resourceVersion"] = "1"
        self.cache.set_node("n0", node("n0"))
        self.cache.workloads["Job"].is_current = self.cache.workloads["Job"].is_served = True

    def settle(self, after=0):
        """Reconciles with an operator that remembers nothing, until nothing changes."""
        self.now += timedelta(seconds=after)
        self.cache.profiles.set("", "default", self.profile)
        for _ in range(10):
            before = deepcopy((self.body, self.objects))
            self.cache.put_recipe(RecipeResource.of(self.body))
            fresh = reconciler.Reconciler(self, self.cache, LaunchStore(self, self.cache), self, self, 30)
            asyncio.run(fresh(OWNER.uid))
            if before == (self.body, self.objects):
                return self
        raise AssertionError("it does not come to rest")

    def edit(self, **sections):
        self.body["spec"] = merge(self.body["spec"], sections)
        self.body["metadata"]["generation"] += 1
        return self.settle()

    @property
    def status(self):
        return RecipeResource.of(self.body).status

    @property
    def state(self):
        return self.status.phase, self.status.condition("Running").reason

    def job(self, stage):
        """The one Job of that stage, or of training for None."""
        jobs = [body for (kind, _), body in self.objects.items() if kind == "Job"]
        found = [body for body in jobs if body["metadata"]["labels"].get(names.STAGE_LABEL) == stage]
        assert len(found) <= 1
        return found[0] if found else None

    def pod(self, stage, state=None, index=0, status=None, node="n0", limits=None):
        """Has a Job make a pod, whose trainer is in that state."""
        job = self.job(stage)
        body, name = deepcopy(job["spec"]["template"]), f"{job['metadata']['name']}-{next(self.uids)}"
        body["metadata"] |= {"name": name, "uid": name, "creationTimestamp": self.now.isoformat()}
        body["metadata"]["labels"] |= {INDEX_LABEL: str(index), JOB_LABEL: job["metadata"]["name"]}
        body["spec"]["nodeName"] = node
        body["spec"]["containers"][0]["resources"]["limits"] = limits or {}
        state = {"running": {"startedAt": self.now.isoformat()}} if state is None else state
        phase = "Failed" if "terminated" in state else "Running"
        body["status"] = {"phase": phase, "containerStatuses": [{"name": "trainer", "state": state}]}
        body["status"] |= status or {}
        self.now += timedelta(seconds=1)
        if stage:
            self.cache.stage_pods.set(OWNER.namespace, name, StagePod.of(body))
            self.cache.index_stage_object(kinds.POD, name, None, OWNER.uid)
        else:
            for old in self.cache.pods_of(OWNER.uid):
                self.cache.drop_pod(old)
            self.cache.put_pod(Pod.of(body))
        return self.settle()

    def exit(self, stage, code=0, message="", reason="Error", **facts):
        ended = {"exitCode": code, "message": message, "reason": reason, "finishedAt": self.now.isoformat()}
        return self.pod(stage, {"terminated": ended}, **facts)

    @property
    def identity(self):
        return {
            "uid": OWNER.uid,
            "hash": self.status.launch.hash,
            "attempt": self.body["spec"].get("attempt", 0),
        }

    def end(self, stage, outcome="Succeeded", code=0, **fields):
        report = StageReport(identity=self.identity, stage=stage, outcome=outcome, **fields)
        return self.exit(stage, code, report.model_dump_json())

    def train(self):
        progress = Progress(step=1, steps=4)
        self.report = Report(identity=self.identity, activity=Activity.TRAINING, progress=progress)
        return self.pod(None)

    def finish(self, **fields):
        saved = SavedCheckpoint(step=4, path="/runs/step-4", time=self.now + timedelta(seconds=1))
        result = {"progress": Progress(step=4, steps=4), "checkpoint": saved, "kept_seconds": 1} | fields
        report, self.report = Report(identity=self.identity, outcome=Outcome.SUCCEEDED, **result), None
        job = self.job(None)
        job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        self.cache.workloads["Job"].set(OWNER.namespace, job["metadata"]["name"], Workload.of(job))
        return self.exit(None, message=report.model_dump_json())

    # The API server.

    async def serves(self, kind):
        return kind == kinds.JOB

    async def get(self, kind, namespace, name):
        return self.body if kind == kinds.RECIPE else self.objects.get((kind.name, name))

    async def list(self, kind, namespace=None, **selectors):
        if kind == kinds.PROFILE:
            yield {"metadata": {"name": "default"}, "spec": self.profile}

    async def create(self, body, dry_run=False):
        body = self.admit(deepcopy(body))
        if body["kind"] == "Event":
            self.events.append(body["reason"])
        elif not dry_run:
            name = body["metadata"]["name"]
            body["metadata"] |= {"uid": f"uid-{next(self.uids)}", "creationTimestamp": self.now.isoformat()}
            self.objects[body["kind"], name] = body
            if body["kind"] == "Job":
                self.cache.workloads["Job"].set(OWNER.namespace, name, Workload.of(body))
                self.cache.index_stage_object(kinds.JOB, name, None, OWNER.uid)
        return body

    async def patch(self, kind, namespace, name, patch):
        kept = self.cache.stage_pods.get(namespace, name)
        self.cache.stage_pods.set(namespace, name, replace(kept, pod=replace(kept.pod, is_orphan=True)))

    async def delete(self, kind, namespace, name, uid):
        job = self.objects.pop((kind.name, name), None)
        self.cache.workloads["Job"].set(namespace, name, None)
        for each in list(self.cache.stage_pods):
            if each.pod.name == name or (each.job == name and not each.pod.is_orphan):
                self.cache.stage_pods.set(namespace, each.pod.name, None)
        if job and names.STAGE_LABEL not in job["metadata"]["labels"]:
            self.report = None
            for pod in self.cache.pods_of(OWNER.uid):
                self.cache.drop_pod(pod)

    async def replace_status(self, body):
        self.body["status"] = body["status"]
        return self.body

    # The pods' reports, and the queue.

    async def poll(self, pods):
        return self.report if isinstance(self.report, Report) else None, None

    async def ask(self, pod, kind):
        return self.report if isinstance(self.report, StageReport) else None

    async def nothing(self, *_):
        return None

    async def excluded_nodes(self, *_):
        return ()

    admit_edit = score = quota_refusal = nothing
    quota_allows = is_queued = leave_queue = staticmethod(lambda *_, **__: False)


@pytest.fixture
def staged(monkeypatch):
    return lambda **sections: Staged(monkeypatch, **sections)


def test_a_run_is_prepared_then_trained_then_exported(staged):
    run = staged(export=EXPORT).settle()
    assert (run.state, run.job(None), run.status.holds("Prepared")) == (
        ("Preparing", "Preparing"),
        None,
        False,
    )
    run.end("prepare", summary="9 tokens", warnings=["a.txt is short"])
    assert (run.status.condition("Prepared").message, run.status.holds("Prepared")) == ("9 tokens", True)
    assert "a.txt is short" in run.status.warnings
    assert variables(run.job(None))[EXPORT_VARIABLE] == "1"
    assert (run.train().state, run.job("export")) == (("Running", "Training"), None)
    held = run.finish().status.tenure
    assert (run.state, run.status.holds("Trained"), held.since) == (("Exporting", "Exporting"), True, None)
    run.settle(after=3600).end("export", export="/runs/export")
    status = run.status
    assert (status.phase, status.holds("Exported"), status.export.path) == ("Succeeded", True, "/runs/export")
    assert (
        status.message == "trained 4 steps; the last checkpoint is /runs/step-4, and the export /runs/export"
    )
    assert (status.tenure, status.restarts.count) == (held, 0)
    assert all(map(run.job, ("prepare", None, "export")))


def test_a_run_with_nothing_to_prepare_or_export_has_no_stages(staged):
    run = staged(data={"sources": [{"sample": "pydoc"}]}).settle()
    assert (run.status.stages, run.job("prepare")) == (None, None)
    assert EXPORT_VARIABLE not in variables(run.job(None))


def test_bad_data_fails_the_run_before_it_asks_for_devices_until_an_edit(staged):
    run = staged().settle().end("prepare", "Failed", fault=BAD_DATA).settle(after=3600)
    assert (run.state, run.status.message, run.job(None)) == (("Failed", "BadData"), BAD_DATA.message, None)
    assert (run.status.restarts.last.cause, run.status.restarts.count) == (Cause.BAD_DATA, 0)
    assert run.edit(attempt=1).state == ("Preparing", "Preparing")
    assert run.end("prepare").job(None)


def test_progress_is_written_at_intervals(staged):
    run = staged().settle()
    run.report = StageReport(identity=run.identity, stage="prepare", done_bytes=2**29, total_bytes=2**31)
    assert run.pod("prepare").status.message == "preparing the data: 25% of 2.0 GiB"
    run.report = run.report.model_copy(update={"done_bytes": 2**30})
    assert run.settle(after=10).status.stages.prepare.done_bytes == 2**29
    assert run.settle(after=30).status.stages.prepare.done_bytes == 2**30


@pytest.mark.parametrize(("most", "pods"), [(None, 12), (3, 3)])
def test_a_large_corpus_gets_the_pods_that_it_asks_for_and_their_job_goes_at_the_end(staged, most, pods):
    run = staged(stages={"prepare": {"maxPods": most}}).settle()
    assert PODS_VARIABLE not in variables(run.job("prepare"))
    job = run.end("prepare", "NeedsPods", pods=12).job("prepare")
    assert (job["spec"]["parallelism"], variables(job)[PODS_VARIABLE]) == (pods, str(pods))
    run.exit("prepare", 1, index=1).end("prepare")
    assert (run.job("prepare"), [each.pod.index for each in run.cache.stage_pods]) == (None, [0])
    assert not list(run.edit(suspend=True).cache.stage_pods)


def test_helpers_give_way_to_a_first_pod_that_has_no_node(staged):
    run = staged().settle().end("prepare", "NeedsPods", pods=12)
    run.pod("prepare", index=1).pod("prepare", index=2).pod("prepare", {}, node=None)
    assert run.settle(after=60).job("prepare")["spec"]["parallelism"] == 2


def test_evictions_are_free_and_a_crash_loop_ends_with_its_log_kept(staged):
    run = staged().settle()
    evicted = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}
    for _ in range(5):
        run.exit("prepare", 143).exit("prepare", 137, status=evicted)
    for _ in range(4):
        assert run.state == ("Preparing", "Preparing")
        run.exit("prepare", 139, "Segmentation fault")
    assert (run.state, run.job("prepare")) == (("Failed", "ContainerCrashed"), None)
    assert run.status.message.endswith("exited with code 139: Segmentation fault")
    assert [each.pod.exit_code for each in run.cache.stage_pods] == [139]


def test_a_passing_error_that_lasts_fails_with_its_own_cause(staged):
    run, fault = staged().settle(), Fault(cause=Cause.DOWNLOAD_FAILED, message="the hub is down")
    for _ in range(3):
        assert run.end("prepare", None, code=75, fault=fault).status.message.endswith(": the hub is down")
        assert run.state == ("Preparing", "Preparing")
    run.end("prepare", None, code=75, fault=fault)
    assert (run.state, run.status.message) == (
        ("Failed", "DownloadFailed"),
        "the hub is down (tried 4 times)",
    )


def test_a_crash_beside_an_injected_sidecar_fails_the_stage_since_no_pod_would_follow(staged):
    run = staged().settle()
    exited = {"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": run.now.isoformat()}}
    containers = [{"name": "trainer", "state": exited}, {"name": "agent", "state": {"running": {}}}]
    run.pod("prepare", status={"containerStatuses": containers})
    assert run.state == ("Failed", "ContainerCrashed")
    assert run.settle(after=60).job("prepare") is None


def test_a_stage_that_hangs_fails_at_its_deadline(staged):
    run = staged(recovery={"deadlines": {"data": 600, "download": 60}}).settle().pod("prepare")
    assert run.settle(after=650).status.phase == "Preparing"
    assert (run.settle(after=20).state, run.job("prepare")) == (("Failed", "Stalled"), None)


def test_more_memory_retries_a_stage_that_outgrew_its_limit(staged):
    run = staged().settle().exit("prepare", 137, reason="OOMKilled", limits={"memory": "1Gi"})
    assert run.state == ("Failed", "OutOfMemory")
    assert run.status.message.endswith("limit of 1Gi; raise stages.prepare.memory")
    launch = run.status.launch
    job = run.edit(stages={"prepare": {"memory": "2Gi"}}).job("prepare")
    assert (run.status.phase, run.status.launch) == ("Preparing", launch)
    assert pod_of(job)["containers"][0]["resources"]["requests"]["memory"] == "2Gi"


@pytest.mark.parametrize("stage", ["prepare", "export"])
def test_a_suspended_run_has_no_stage_and_goes_on_with_it(staged, stage):
    run = staged(export=EXPORT).settle()
    if stage == "export":
        run.end("prepare").finish()
    run.pod(stage).edit(suspend=True)
    assert (run.status.phase, run.job(stage), getattr(run.status.stages, stage).state) == (
        "Suspended",
        None,
        "Waiting",
    )
    assert run.edit(suspend=False).job(stage)
    assert run.job(None) is None


def test_a_resume_and_an_edit_of_no_data_are_not_prepared_again(staged):
    run = staged().settle().end("prepare").train()
    for edit in ({"suspend": True}, {"suspend": False}, {"optimizer": {"lr": 0.5}}):
        assert run.edit(**edit).job("prepare") is None
    assert run.job(None)["metadata"]["labels"][names.LAUNCH_LABEL] == run.status.launch.hash


def test_an_edit_of_stages_leaves_a_live_run_alone(staged):
    run = staged(export=EXPORT).settle().end("prepare").train()
    job = run.job(None)
    run.profile = {"defaults": {"stages": {"nodeSelector": {"pool": "cpu"}}}}
    assert run.edit(stages={"export": {"cpu": 2}}).job(None) == job
    pod = pod_of(run.finish().job("export"))
    assert (pod["nodeSelector"], pod["containers"][0]["resources"]["requests"]["cpu"]) == (
        {"pool": "cpu"},
        "2",
    )


def test_no_launch_holds_stages_which_an_earlier_trainer_would_refuse(staged):
    run = staged(stages={"queue": "cpu"})
    run.profile = {"defaults": {"stages": {"queue": "cpu"}}}
    (frozen,) = [body for (kind, _), body in run.settle().objects.items() if kind == "ConfigMap"]
    assert '"stages"' not in frozen["data"]["launch.json"]


@pytest.mark.parametrize("mode", ["ReadWriteMany", "ReadWriteOnce"])
def test_an_edit_of_the_data_is_prepared_while_the_run_trains(staged, mode):
    run = staged(modes=[mode]).settle().end("prepare").train()
    old = run.job(None)
    run.objects.pop(("Job", run.status.stages.prepare.job))
    run.edit(data=OTHER_TEXT)
    assert (run.state, run.status.condition("EditPending").reason) == (("Running", "Training"), "Preparing")
    assert ("n0" in str(required_terms(pod_of(run.job("prepare"))))) == (mode == "ReadWriteOnce")
    run.end("prepare", "Failed", fault=BAD_DATA)
    assert (run.job(None), run.state) == (old, ("Running", "Training"))
    assert BAD_DATA.message in run.status.condition("EditPending").message
    run.edit(data={"sources": [{"path": "/runs/c.txt"}]}).end("prepare")
    assert run.job(None) not in (old, None)
    assert (run.status.holds("Prepared"), run.status.stages.edit) == (True, None)


def test_an_edit_on_a_claim_for_one_pod_is_prepared_once_the_run_has_stopped(staged):
    run = staged(modes=["ReadWriteOncePod"]).settle().end("prepare").train().edit(data=OTHER_TEXT)
    assert (run.state, run.job(None)) == (("Preparing", "Preparing"), None)
    assert variables(run.job("prepare"))[PODS_VARIABLE] == "1"


def test_a_failed_export_is_tried_again_and_a_later_one_made_with_no_training_pod(staged):
    run = staged(export=EXPORT, ttlSecondsAfterFinished=3600).settle().end("prepare").finish()
    trained, full = run.job(None), Fault(cause=Cause.STORAGE_ERROR, message="the volume is full")
    assert run.settle(after=7200).end("export", "Failed", fault=full).state == ("Failed", "StorageError")
    assert (run.status.holds("Trained"), run.status.checkpoint.step) == (True, 4)
    for edit in ({"attempt": 1, "checkpoint": {"keepLast": 5}}, {"export": {"precision": "fp16"}}):
        assert (run.edit(**edit).status.phase, run.status.export) == ("Exporting", None)
        assert run.end("export", export="/runs/export").status.phase == "Succeeded"
        assert run.job(None) == trained
    assert run.edit(training={"steps": 8}).end("prepare").job(None) not in (trained, None)


def test_a_finished_run_that_is_extended_is_prepared_again(staged):
    run = staged().settle().end("prepare").finish()
    assert run.edit(training={"steps": 8}).state == ("Preparing", "Preparing")


@pytest.mark.parametrize("cause", [Cause.DAMAGED_CHECKPOINT, Cause.FOLDER_MISMATCH])
def test_a_raised_attempt_trains_the_last_steps_again_if_the_export_lacks_their_checkpoint(staged, cause):
    lost = Fault(cause=cause, message="no whole checkpoint of the run's last step")
    run = staged(export=EXPORT).settle().end("prepare").finish().end("export", "Failed", fault=lost)
    assert "no GPU" not in run.status.message
    run.edit(attempt=1).end("prepare")
    assert (run.status.holds("Trained"), run.job("export")) == (False, None)
    assert run.finish().end("export", export="/runs/export").status.phase == "Succeeded"


def test_an_export_whose_report_is_cut_short_is_no_success(staged):
    run = staged(export=EXPORT).settle().end("prepare").finish().exit("export", message='{"stage": "exp')
    assert (run.state, run.status.holds("Exported")) == (("Failed", "WorkerError"), False)


def test_a_run_whose_export_has_failed_succeeds_without_one(staged):
    run = staged(export=EXPORT).settle().end("prepare").finish().end("export", "Failed", fault=BAD_DATA)
    assert run.edit(export={"format": "none"}).state == ("Succeeded", "Completed")


def test_an_export_that_no_node_can_hold_says_how_to_go_on(staged):
    run = staged(export=EXPORT).settle().end("prepare").finish()
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no memory."}
    run.pod("export", {}, node=None, status={"conditions": [refused]})
    assert run.state == ("Exporting", "Unschedulable")
    assert run.status.message.endswith("set stages.export.separate to false and raise spec.attempt")
    run.edit(attempt=1, stages={"export": {"separate": False}, "prepare": {"separate": False}})
    assert EXPORT_VARIABLE not in variables(run.job(None))
    assert run.finish(export="/runs/export").status.holds("Exported")


def test_an_image_without_stages_leaves_all_to_its_training_pods(staged):
    run = staged(export=EXPORT).settle().exit("prepare")
    assert run.status.condition("Prepared").reason == "Skipped"
    assert (run.finish(export="/runs/export").status.phase, run.job("export")) == ("Succeeded", None)
    trained = run.job(None)
    run.edit(export={"precision": "fp16"}).exit("export")
    assert run.job(None) not in (trained, None)
    assert run.finish(export="/runs/export").status.phase == "Succeeded"


def test_a_run_that_an_earlier_operator_launched_goes_on_as_it_did(staged):
    run = staged(export=EXPORT).settle().end("prepare").train()
    del run.body["status"]["stages"]
    job = run.job(None)
    assert (run.settle().job(None), run.status.stages) == (job, None)
    run.edit(suspend=True).edit(suspend=False)
    assert EXPORT_VARIABLE not in variables(run.job(None))
    assert run.train().edit(optimizer={"lr": 0.5}).job("prepare") is None
    assert run.job(None)


@pytest.mark.parametrize("has_cpu_node", [True, False])
def test_a_stage_tolerates_the_gpu_nodes_only_where_there_is_no_other(staged, has_cpu_node):
    run = staged(resources=ON_GPUS)
    run.cache.set_node("n0", node("n0") if has_cpu_node else None)
    run.cache.set_node("g0", node("g0", gpus=8))
    tolerated = [each["key"] for each in pod_of(run.settle().job("prepare"))["tolerations"]]
    assert (GPU in tolerated) != has_cpu_node


@pytest.mark.parametrize(("zones", "hosts"), [("abb", ["g1", "g2"]), ("", None)])
def test_a_claim_that_binds_at_its_first_pod_is_bound_where_the_run_can_train(staged, zones, hosts):
    run = staged(resources=ON_GPUS | {"nodes": 2})
    run.objects["PersistentVolumeClaim", "disk"] = claim(
        "disk", "ReadWriteMany", phase="Pending", storageClassName="late"
    )
    run.objects["StorageClass", "late"] = storage_class("late", volumeBindingMode="WaitForFirstConsumer")
    for at, zone in enumerate(zones):
        run.cache.set_node(f"g{at}", node(f"g{at}", gpus=8, zone=zone))
    if hosts:
        (term,) = required_terms(pod_of(run.settle().job("prepare")))
        assert term["matchExpressions"][-1]["values"] == hosts
    else:
        assert run.settle().status.stages.prepare.state == "Skipped"
        assert run.job(None)


@pytest.mark.parametrize("takes_every_job", [True, False])
def test_a_stage_joins_the_runs_queue_only_if_kueue_would_hold_it(staged, takes_every_job):
    run = staged(scheduling={"placer": "auto"})
    run.body["metadata"]["labels"] = {QUEUE_LABEL: "gpus"}
    if takes_every_job:
        run.admit = lambda body: merge(body, {"spec": {"suspend": True}}) if body["kind"] == "Job" else body
    labels = run.settle().job("prepare")["metadata"]["labels"]
    assert labels.get(QUEUE_LABEL) == ("gpus" if takes_every_job else None)
    assert run.state == (("Queued", "WaitingForKueue") if takes_every_job else ("Preparing", "Preparing"))


def test_a_quota_that_refuses_the_job_is_named(staged):
    def refuse(body):
        if names.STAGE_LABEL in body["metadata"].get("labels", {}):
            raise ApiError(403, "exceeded quota: few, requested: count/jobs.batch=1")
        return body

    run = staged()
    run.admit = refuse
    assert (run.settle().state, "quota: few" in run.status.message) == (("Queued", "OverQuota"), True)


def test_stages_may_not_set_what_the_profile_forbids_in_the_pod_template(staged):
    run = staged(stages={"tolerations": [{"operator": "Exists"}]})
    run.profile = {"allowed": {"podTemplate": ["spec.nodeSelector"]}}
    assert (run.settle().state, run.job("prepare")) == (("Pending", "NotAllowed"), None)
    run.body["spec"]["stages"] = {"nodeSelector": {"pool": "cpu"}}
    assert run.settle().job("prepare")
