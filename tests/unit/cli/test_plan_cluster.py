"""`kubetron plan --cluster`."""

import json
import sys

import pytest

from kubetron.cli.app import main
from kubetron.manifests.names import RECIPE_ANNOTATION
from kubetron.recipe import yaml_io
from kubetron.recipe.schema.spec import API_VERSION
from tests.support.placement import GPU, TOPOLOGY, node_bodies, run_of
from tests.support.recipes import resource

NODES = node_bodies([[2, 1], [2]])
NAMES = [node["metadata"]["name"] for node in NODES]
PROFILE = {"apiVersion": API_VERSION, "kind": "TrainingProfile", "metadata": {"name": "default"}}
PROFILE |= {"spec": {"topology": TOPOLOGY}}
RECIPE = resource(run_of(4, pipeline=2, experts=16, expert=16))


def pod(node, phase="Running", gpus="1", **metadata):
    spec = {"nodeName": node, "containers": [{"resources": {"limits": {GPU: gpus}}}]}
    return {"kind": "Pod", "metadata": {"name": "p", **metadata}, "spec": spec, "status": {"phase": phase}}


def listing(*items):
    return json.dumps({"kind": "List", "items": items})


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    def call(dump, *words, documents=(RECIPE, PROFILE), encoding="utf-8"):
        (tmp_path / "run.yaml").write_text(yaml_io.dump_all(list(documents)))
        (tmp_path / "dump.json").write_text(dump, encoding)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["kubetron", "plan", "run.yaml", "--cluster", "dump.json", *words])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_has_a_node_for_each_pod_and_what_crosses_each_level(plan, encoding):
    code, printed, _ = plan(listing(*NODES), "-o", "json", encoding=encoding)
    placement = json.loads(printed)["placement"]
    assert (code, set(placement["nodes"])) == (0, set(NAMES) - {NAMES[2]})
    assert placement["dimensions"]["expert"] == {"widest": "leaf", "splitGroups": 0}
    assert placement["crossingBytes"]["leaf"]["expert"] == 0 < placement["crossingBytes"]["node"]["expert"]


def test_the_drawing_shows_stages_and_split_groups_by_domain(plan):
    lines = [" ".join(line.split()) for line in plan(listing(*NODES, pod(NAMES[0])))[1].splitlines()]
    first = lines.index("Domain Nodes Pods Stages Expert groups")
    assert lines[first + 1 : first + 6] == [
        "spine s0 2 in all",
        "leaf l0 ■· 0 0 0*",
        "leaf l1 ■ 1 0 0*",
        "spine s1 2 in all",
        "leaf l0 ■■ 2-3 1 1",
    ]
    assert any(line.startswith("expert spine 1 - ") for line in lines)


def test_a_run_that_would_wait_says_why_and_fails(plan):
    code, printed, _ = plan(listing(*NODES, pod(NAMES[0]), pod(NAMES[1], "Pending")), "-o", "json")
    assert code.startswith("first would wait in this cluster: needs 4 nodes with 8 free GPUs, 3 have them")
    assert json.loads(printed)["placement"].keys() == {"shortage"}


def test_finished_pods_and_the_recipes_own_take_no_room(plan):
    own = pod(NAMES[1], namespace="default", annotations={RECIPE_ANNOTATION: "first"})
    assert plan(listing(*NODES[:4], pod(NAMES[0], "Succeeded"), own, pod(None, "Pending")))[0] == 0


def test_a_pod_that_the_scheduler_has_nominated_takes_room_as_it_does_for_the_operator(plan):
    nominated = pod(None) | {"status": {"phase": "Pending", "nominatedNodeName": NAMES[0]}}
    assert plan(listing(*NODES[:4], nominated))[0] != 0


def test_the_profile_may_come_from_the_dump_and_is_missed_if_it_is_nowhere(plan):
    assert "spine s1" in plan(listing(*NODES, PROFILE), documents=[RECIPE])[1]
    assert "no topology is given" in plan(listing(*NODES), documents=[RECIPE])[2]


def test_a_level_whose_label_no_node_has_draws_a_warning(plan):
    profile = PROFILE | {"spec": {"topology": [{"name": "leaf", "nodeLabel": "net/laef"}]}}
    assert "no node has the label net/laef" in plan(listing(*NODES), documents=[RECIPE, profile])[2]


def test_kueues_label_brings_its_warnings(plan):
    recipe = RECIPE | {"metadata": {"name": "first", "labels": {"kueue.x-k8s.io/queue-name": "team"}}}
    limit = "scheduling.keepWithin.pipeline=leaf"
    _, _, warnings = plan(listing(*NODES), "--set", limit, documents=[recipe, PROFILE])
    assert "Kueue keeps only consecutive pods together" in warnings
    assert "kueue will make its own" in warnings


@pytest.mark.parametrize("labels", [{"queue": 1}, {"a b": "c"}, ["queue"]])
def test_a_bad_label_is_refused(plan, labels):
    recipe = RECIPE | {"metadata": {"name": "first", "labels": labels}}
    assert plan(listing(*NODES), documents=[recipe])[0].startswith("run.yaml: metadata.labels")


@pytest.mark.parametrize(
    ("dump", "words"),
    [
        ("", "it is not JSON"),
        (listing(*NODES)[:-9], "it is not JSON"),
        ("[1]", "it is not a list of Kubernetes objects"),
        (listing(pod("n0")), "there is no Node in it"),
        (listing(*NODES, pod("n0") | {"kind": None}), "item 5 (p): '' is not a kind"),
        (listing(*NODES, pod("n0") | {"kind": "POD"}), "item 5 (p): 'POD' is not a kind"),
        (listing(7), "item 0 has a field of the wrong type"),
        (listing({"kind": "Node", "metadata": {}}), "item 0 has no name"),
        (listing(NODES[0], NODES[0]), f"item 1 ({NAMES[0]}): its name"),
        (listing(NODES[0], pod("n0", gpus="many")), "item 1 (p): 'many' is not a quantity"),
    ],
    ids=range(10),
)
def test_a_bad_dump_is_refused_with_the_command_that_makes_a_good_one(plan, dump, words):
    code, printed, _ = plan(dump)
    assert (code.startswith(f"dump.json: {words}"), printed) == (True, "")
    assert code.endswith("-A -o json")


@pytest.mark.parametrize("template", ["overhead.cpu=lots", "resources=3"])
def test_a_malformed_pod_template_is_refused(plan, template):
    assert plan(listing(*NODES), "--set", f"podTemplate.spec.{template}")[0].startswith("spec.podTemplate")
