"""The CRDs and the rendered objects, as a real API server sees them."""

import pytest

from kubetron.manifests.render import render
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Owner
from tests.support.cluster import WORKLOAD_CRDS, WORKLOAD_KINDS, WORKLOAD_RESOURCES, kubectl
from tests.support.markers import exclusive
from tests.support.recipes import ROOT, launch_of, recipe_of, resource, tiny


def test_crds_pass_a_plain_apply(chart):
    applied = kubectl("apply", "--dry-run=server", "-f", ROOT / "crds").stdout
    assert len(applied.splitlines()) == 2


def test_kubectl_explains_a_field(chart):
    assert "Ranks that share each sequence" in kubectl("explain", "ktr.spec.parallelism.context").stdout


def test_the_api_server_fills_in_nothing_over_a_preset(namespace):
    spec = {"preset": "llama3_8b", "suspend": True, "training": {"steps": 5000}}
    assert namespace.submit(spec).body["spec"] == spec


def test_a_resolved_recipe_survives_the_api_server_whole(namespace):
    spec = recipe_of({"preset": "llama31_405b", "checkpoint": {"keepLast": "all"}}).to_json() | {
        "suspend": True
    }
    assert namespace.submit(spec).body["spec"] == spec


def test_a_misspelt_field_is_refused_by_apply(namespace):
    refused = namespace.kubectl("apply", "-f", "-", stdin=resource(tiny(trainning={})), check=False)
    assert 'unknown field "spec.trainning"' in refused.stderr


@pytest.mark.parametrize("backend", WORKLOAD_KINDS)
@exclusive
def test_the_405b_preset_renders_to_objects_that_are_accepted(namespace, upstream_crds, backend):
    upstream_crds(*WORKLOAD_CRDS)
    owner = Owner(name="405b." + "x" * 200, namespace=namespace.name, uid="")
    spec = {"preset": "llama31_405b", "scheduling": {"backend": backend}, "resources": {"device": "H100"}}
    objects = render(launch_of(spec, owner=owner))
    if backend == "trainjob":  # Trainer's webhook looks for it
        namespace.apply(objects.pop(-2))
    flags = [
        "--dry-run=server",
        "--validate=strict",
        "--warnings-as-errors",
    ]  # Pod Security only warns of a Job
    created = namespace.kubectl("create", *flags, "-f", "-", stdin=yaml_io.dump_all(objects)).stdout
    assert len(created.splitlines()) == len(objects) == 5


@pytest.mark.parametrize(("asked", "made"), [("auto", "jobset"), *((name, name) for name in WORKLOAD_KINDS)])
@exclusive
def test_the_operator_makes_each_kind_of_workload(namespace, upstream_crds, asked, made):
    upstream_crds(*WORKLOAD_CRDS)
    run = namespace.submit(
        {
            "preset": "llama3_8b",
            "resources": {"devicesPerNode": 16},
            "scheduling": {"backend": asked, "placer": "scheduler"},
        }
    )
    (workload,) = run.wait(lambda: namespace.list(WORKLOAD_RESOURCES[made]))
    assert workload["metadata"]["ownerReferences"][0]["uid"] == run.body["metadata"]["uid"]
    assert run.status["workload"] == {"kind": WORKLOAD_KINDS[made], "name": "first"}
