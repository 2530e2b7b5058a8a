import pytest

from kubetron.manifests.render import pod_spec
from kubetron.placement.cluster import pod_requests
from kubetron.planning.host import host_memory, host_needs
from kubetron.planning.plan import make_plan
from kubetron.planning.storage import checkpoint_bytes
from kubetron.recipe import presets
from tests.support.recipes import launch_of, on, recipe_of, tiny

MIB, GIB = 2**20, 2**30


def with_resources(**resources):
    return tiny(podTemplate={"spec": {"containers": [{"name": "trainer", "resources": resources}]}})


def resources_of(spec):
    return pod_spec(launch_of(spec))["containers"][0]["resources"]


def test_a_pod_requests_what_its_plan_shows_and_has_no_limit():
    host = make_plan(recipe_of(tiny())).host
    assert resources_of(tiny()) == {"requests": {"cpu": host.cpu, "memory": host.memory}}


def test_eight_pods_of_eight_tiny_workers_fit_a_node_of_two_cores_and_eight_gib():
    needs = host_needs(recipe_of(on(8)))
    assert (8 * needs.millicores <= 1500, 8 * needs.bytes <= 8 * GIB) == (True, True)


@pytest.mark.parametrize("preset", presets.names())
def test_a_preset_leaves_half_of_a_small_machine_of_its_kind_to_other_pods(preset):
    """Eight A100s come with no less than 96 cores and 1 TiB in a DGX, a p4d or an a2-ultragpu."""
    recipe = recipe_of({"preset": preset})
    needs, share = host_needs(recipe), recipe.resources.devices_per_node / 8
    assert needs.millicores <= 48_000 * share
    assert checkpoint_bytes(recipe) / recipe.resources.nodes < needs.bytes <= 512 * GIB * share


def test_the_model_counts_on_the_cpu_alone_and_the_export_only_if_there_is_one():
    on_cpu = host_memory(recipe_of(tiny()))
    on_gpu = host_memory(recipe_of({"preset": "llama3_8b", "export": {"format": "huggingface"}}))
    assert (on_cpu["model"] > 0, on_cpu["export"]) == (True, 0)
    assert (on_gpu["model"], on_gpu["export"] > 8 * 2 * GIB) == (0, True)


@pytest.mark.parametrize("bound", ["requests", "limits"])
@pytest.mark.parametrize(
    ("name", "amount", "counted"), [("memory", "64Mi", 64 * MIB * 1000), ("cpu", "1m", 1)]
)
def test_the_pod_templates_own_amount_wins_and_the_other_resource_is_still_requested(
    bound, name, amount, counted
):
    pod = pod_spec(launch_of(with_resources(**{bound: {name: amount}})))
    assert pod_requests(pod) == pod_requests(pod_spec(launch_of(tiny()))) | {name: counted}


def test_a_limit_on_the_whole_pod_leaves_the_container_no_request_above_it():
    spec = tiny(podTemplate={"spec": {"resources": {"limits": {"memory": "300Mi"}}}})
    assert resources_of(spec)["requests"].keys() == {"cpu"}
    assert "podTemplate.spec.resources.limits.memory: a memory limit of 300Mi" in launch_of(spec).warnings[0]


def test_a_request_can_be_deleted():
    assert resources_of(with_resources(requests={"cpu": {"$patch": "delete"}}))["requests"].keys() == {
        "memory"
    }


def test_only_a_limit_below_the_needs_is_warned_of():
    needed = resources_of(tiny())["requests"]["memory"]
    assert not launch_of(with_resources(limits={"memory": needed}, requests={"memory": "1Mi"})).warnings
    (warning,) = launch_of(with_resources(limits={"memory": "256Mi"})).warnings
    assert f"a memory limit of 256Mi is below the {needed} that the trainer needs" in warning
