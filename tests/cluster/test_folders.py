"""Whose a folder is. No pod here ever starts."""

from tests.support.cluster import restart_operator
from tests.support.markers import exclusive
from tests.support.recipes import parked, resource


@exclusive
def test_a_folder_is_a_suspended_recipes_through_a_restart_until_it_is_deleted(namespace):
    one = namespace.submit(parked(suspend=True), "one")
    inside = parked(storage={"claimName": "one-checkpoints", "path": f"{namespace.name}/one/two/"})
    refused = namespace.kubectl("apply", "-f", "-", stdin=resource(inside, "two"), check=False)
    assert f"lies in {namespace.name}/one, the folder of recipe one; use" in refused.stderr
    one.wait_for_condition("Suspended")

    namespace.bypass_webhook()
    restart_operator()
    two = namespace.submit(inside, "two")
    assert two.wait_for_condition("Validated", "False", "FolderInUse")["message"] in refused.stderr
    assert (two.status["folder"]["owner"], namespace.made_by_kubetron()) == ("one", set())

    namespace.kubectl("delete", "ktr", "one")
    two.wait(lambda: two.pods, seconds=50)  # sooner than the next list of the cluster
    assert two.status["folder"]["owner"] == "two"
