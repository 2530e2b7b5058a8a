"""`kubetron logs`, against the pods that each kind of workload would make."""

from datetime import timedelta

import pytest

from kubetron.manifests import names
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.pod import pod_template
from kubetron.objects.pod import JOB_LABEL
from kubetron.recipe.launch import LAUNCH_FILE
from kubetron.report import Cause, Fault, Outcome, Restarts
from tests.support.recipes import launch_of, tiny
from tests.unit.cli.cluster import stories
from tests.unit.cli.cluster.api_server import CORE, GONE, RECIPES, Answer, body_of, refusal
from tests.unit.cli.cluster.stories import CRASH, ONE_RESTART
from tests.unit.controller.runs import START, Run, ended

RUN = f"{RECIPES}/first"
TWO_BY_TWO = {"resources": {"nodes": 2, "devicesPerNode": 2}}


def stamped(*numbers):
    return b"".join(b"2026-01-01T00:00:00.%09dZ line %d\n" % (number, number) for number in numbers)


class Scene:
    """Two pods of two ranks. A pod's log is its name, if it is asked for by its container's."""

    def __init__(self, api, backend="job"):
        self.api, self.run, self.kind, self.pods = api, Run(), BACKENDS[backend], []
        self.run.launch = launch = launch_of(tiny(scheduling={"backend": backend}, **TWO_BY_TWO))
        frozen = f"{CORE}/configmaps/{names.config_map_name(launch.owner, launch.hash)}"
        api.answers = {frozen: [{"data": {LAUNCH_FILE: launch.serialize()}}], f"{CORE}/pods": [self._select]}
        self.run.see(leader_report=self.run.report())
        for index in (0, 1):
            self.add_pod(f"p{index}", index)

    def add_pod(self, name, index, after=0, **container):
        template = pod_template(self.run.launch, self.kind.index_label)
        metadata = {"name": name, "uid": name, "creationTimestamp": str(START + timedelta(seconds=after))}
        metadata["labels"] = template["metadata"]["labels"] | {self.kind.index_label: str(index)}
        container = {"name": self.kind.container, "containerID": "c"} | container
        spec, status = {"nodeName": f"n{index}"}, {"containerStatuses": [container]}
        self.pods.append({"metadata": metadata, "spec": spec, "status": status})
        log = Answer(f"2026-01-01T00:00:00.000000000Z {name}\n".encode())
        self.logs(name, lambda query: log if query["container"] == container["name"] else refusal(400))

    def logs(self, pod, *answers):
        self.api.answers[f"{CORE}/pods/{pod}/log"] = list(answers)

    def fail(self, fault):
        last_words = self.run.report(outcome=Outcome.FAILED, restarts=Restarts(last=fault))
        self.run.see(pods=ended(self.run.pods, last_words))

    def ask(self, ask, *words, before=()):
        self.api.answers[RUN] = [*before, body_of(self.run)]
        return ask("logs", "first", *words)

    def _select(self, query):
        labels = dict(pair.split("=") for pair in query["labelSelector"].split(","))
        pods = [pod for pod in self.pods if labels.items() <= pod["metadata"]["labels"].items()]
        node = query.get("fieldSelector", "").removeprefix("spec.nodeName=")
        return {"items": [pod for pod in pods if node in ("", pod["spec"]["nodeName"])]}


@pytest.mark.parametrize("kind", BACKENDS)
def test_it_takes_the_rank_that_failed_else_the_one_that_logs_the_loss(api, ask, kind):
    scene = Scene(api, kind)
    assert [scene.ask(ask, "--rank", rank).stdout for rank in range(4)] == ["p0\n", "p0\n", "p1\n", "p1\n"]
    scene.run.see(leader_report=scene.run.report(restarts=ONE_RESTART))
    assert scene.ask(ask).stdout == "p0\n"
    scene.fail(CRASH)
    done = scene.ask(ask)
    assert (done.stdout, done.stderr) == (
        "p1\n",
        "kubetron: rank 3, which failed (WorkerError): pod p1 on n1\n",
    )


def test_the_pod_that_failed_matters_more_than_its_replacement(api, ask):
    scene = Scene(api)
    scene.add_pod("later", 1, after=5)
    scene.add_pod("unstarted", 1, after=9, containerID=None)
    scene.fail(CRASH)
    assert (scene.ask(ask).stdout, scene.ask(ask, "--rank=3").stdout) == ("p1\n", "later\n")


def test_a_container_that_died_names_no_rank_and_is_found_by_its_node(api, ask):
    scene, death = Scene(api), {"exitCode": 137, "reason": "OOMKilled", "finishedAt": str(START)}
    scene.add_pod("dead", 1, after=1, state={"terminated": death})
    scene.add_pod("later", 1, after=2)
    scene.fail(Fault(cause=Cause.OUT_OF_MEMORY, message="", node="n1"))
    assert scene.ask(ask).stdout == "dead\n"


def test_a_rank_that_does_not_exist_gets_the_range(api, ask):
    assert "2 x 2 = 4 ranks; use 0 to 3" in Scene(api).ask(ask, "--rank=4").stderr


@pytest.mark.parametrize("flags", [[], ["-f"]])
def test_once_the_pods_are_gone_it_says_what_is_left(api, ask, flags):
    scene = Scene(api)
    scene.fail(CRASH)
    scene.pods.clear()
    done = scene.ask(ask, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("traceback in generations/\nfirst is Failed: rank 3 on n1: it broke")


def test_it_shows_the_stage_that_runs_or_is_asked_for_and_follows_all_in_turn(api, ask):
    scene = Scene(api)
    for stage in ("prepare", "export"):
        scene.add_pod(stage, 0)
        labels = {names.STAGE_OF_LABEL: scene.run.resource.owner.uid, JOB_LABEL: stage}
        scene.pods[-1]["metadata"]["labels"] = labels | {scene.kind.index_label: "0"}
    preparing = body_of(stories.preparing(scene.run))
    assert scene.ask(ask).stdout == "prepare\n"
    stories.exporting(scene.run)
    asked = [(), ("--stage=prepare", "-f"), ("--stage=train",), ("--rank=3",)]
    assert [scene.ask(ask, *words).stdout for words in asked] == ["export\n", "prepare\n", "p0\n", "p1\n"]
    assert "leave out one of the two" in scene.ask(ask, "--stage=export", "--rank=1").stderr
    stories.in_stages(scene.run, **{name: stories.stage(name) for name in ("prepare", "train", "export")})
    assert scene.ask(ask, "-f", before=[preparing] * 2).stdout == "prepare\np0\nexport\n"


def test_following_repeats_and_loses_no_line_through_drops_and_a_new_pod(api, ask):
    def replaced(_):
        scene.add_pod("later", 0, after=5)
        return GONE

    scene = Scene(api)
    drops = [Answer(stamped(1, 2, 3)[:-3], then="cut"), refusal(502), Answer(stamped(1, 2, 3), then="hang")]
    scene.logs("p0", *drops, Answer(stamped(2, 3, 4)), replaced)
    training = body_of(scene.run)
    scene.fail(CRASH)
    done = scene.ask(ask, "--follow", "--tail=2", before=[training] * 7)
    assert (done.returncode, done.stdout) == (0, "line 1\nline 2\nline 3\nline 4\nlater\n")
    assert [query.get("tailLines") for path, query in api.requests if path.endswith("/log")] == [
        "2",
        *[None] * 6,
    ]


def test_following_waits_for_a_pod_and_ends_when_the_run_is_deleted(api, ask):
    scene = Scene(api)
    scene.pods.clear()
    done = scene.ask(ask, "-f", before=[*[body_of(scene.run)] * 3, GONE])
    assert (done.returncode, done.stderr.count("waiting for the pod of rank 0")) == (3, 1)
