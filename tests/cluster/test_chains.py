"""Chains as the API server and the webhook see them. No pod here ever starts."""

from tests.support.recipes import parked, resource

CHILD = {"initFrom": {"recipe": "base"}, "training": {"steps": 2}}


def apply(namespace, spec, name):
    return namespace.kubectl("apply", "-f", "-", stdin=resource(spec, name), check=False)


def test_a_child_is_admitted_before_its_parent_and_checked_once_that_appears(namespace):
    tune = namespace.submit(CHILD | {"model": {"layers": 2}}, "tune")
    assert "recipe base" in tune.wait_for_condition("Validated", "Unknown", "ParentNotFound")["message"]
    base = namespace.submit(parked(suspend=True), "base")
    assert "layers is 4 there and 2 here" in tune.wait_for_condition("Validated", "False")["message"]
    tune.edit(model=None)
    tune.wait_for_condition("Running", "False", "WaitingForParent")
    assert namespace.made_by_kubetron() == set()

    for spec, name, words in [
        (CHILD | {"resources": {"nodes": 2}}, "wide", "can be mounted on one node"),
        (parked(suspend=True, after="tune"), "base", "base waits for tune, which waits for base"),
        (parked(initFrom={"checkpoint": "team/gone"}), "lost", "which is new and empty"),
    ]:
        assert words in apply(namespace, spec, name).stderr
    namespace.kubectl("delete", "ktr", base.name)
    tune.wait_for_condition("Running", "False", "ParentNotFound", seconds=30)
