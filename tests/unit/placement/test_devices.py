"""GPUs that a DRA driver offers."""

import json

import pytest

from kubetron.cli.inputs.cluster_dump import read_dump
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.devices import EXTENDED_CLAIM, DeviceIndex
from kubetron.placement.solver import place
from tests.support.devices import DRIVER, allocated_claim, device_class, gpu, resource_slice
from tests.support.placement import GPU, demand_of, node_body, run_of
from tests.support.recipes import OWNER

BARE = Node.of(node_body("a", gpus=0))


def index_of(*slices, **options):
    index = DeviceIndex()
    index.set_class("gpus", device_class(**options))
    for body in slices:
        index.set_slice(body["metadata"]["name"], body)
    return index


def gpus_on(index, node=BARE):
    return index.with_devices(node).allocatable[GPU] // 1000


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        (f'device.driver=="{DRIVER}"', 3),
        (f"device.driver == '{DRIVER}' &&\n device.attributes['{DRIVER}'].type == 'gpu'", 2),
        (f"(device.attributes['{DRIVER}']['type'] != 'gpu')", 1),
        (f"device.attributes['{DRIVER}'].absent != 1", 0),
        ("device.driver == 'another'", 0),
        (f"device.driver == 'another' || device.driver == '{DRIVER}'", 0),
        (f"!(device.driver == 'another' && device.driver == '{DRIVER}')", 0),
    ],
)
def test_the_devices_that_a_class_selects_are_counted_and_never_guessed(expression, count):
    broken = gpu("d") | {"taints": [{"key": "broken", "effect": "NoSchedule"}]}
    devices = [gpu("a"), gpu("b"), gpu("c", kind="mig"), broken]
    assert gpus_on(index_of(resource_slice("a", devices), expression=expression)) == count


def test_a_device_plugin_comes_first():
    assert gpus_on(index_of(resource_slice("a")), Node.of(node_body("a", gpus=4))) == 4


def test_only_the_newest_generation_of_a_pool_counts():
    index = index_of(resource_slice("a"), resource_slice("a", [gpu("x")], "new", generation=2))
    assert gpus_on(index) == 1
    assert index.set_slice("new", None) == {"a"}
    assert gpus_on(index) == 8
    assert index.set_class("gpus", None) == {"a"}
    assert gpus_on(index) == 0


def test_claims_take_devices_unless_a_request_stands_for_them():
    index = index_of(resource_slice("a"))
    assert index.set_claim("own", allocated_claim("a", "gpu-0", "gpu-1")) == {"a"}
    index.set_claim("made", allocated_claim("a", "gpu-2", annotations={EXTENDED_CLAIM: "true"}))
    index.set_claim("monitor", allocated_claim("a", "gpu-3", adminAccess=True))
    assert index.claimed_on(BARE) == {GPU: 2000}
    assert index.set_claim("own", None) == {"a"}
    assert index.claimed_on(BARE) == {}


def test_a_class_with_no_resource_name_is_named_as_the_cause():
    node = index_of(resource_slice("a"), resource=None).with_devices(BARE)
    message = place(demand_of(run_of(1)), Cluster([node], {})).message
    assert f"in no DeviceClass with extendedResourceName {GPU}" in message


def test_a_dump_of_such_a_cluster_gives_a_named_model_only_its_free_nodes(tmp_path):
    l4 = [gpu(f"gpu-{number}", "NVIDIA L4") for number in range(8)]
    slices = [resource_slice("a", l4), resource_slice("b"), resource_slice("c")]
    items = [
        *(node_body(name, gpus=0) for name in "abc"),
        allocated_claim("b", "gpu-0"),
        *slices,
        device_class(),
    ]
    (path := tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": items}))
    cluster, spec = read_dump(str(path)).cluster_for(OWNER), run_of(1)
    spec["resources"]["device"] = "H100"
    assert place(demand_of(spec), cluster).nodes == ["c"]
