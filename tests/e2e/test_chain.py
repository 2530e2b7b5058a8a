"""Two stages in one `kubectl apply`."""

import json

from kubetron.recipe.launch import spec_in
from tests.support.cluster import TRAINING_SECONDS, Run
from tests.support.recipes import resource, tiny


def losses(run):
    lines = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if line.get("loss")]


def test_a_child_that_is_applied_first_starts_from_its_parents_weights_on_another_claim(namespace):
    data = {"format": "text", "sources": [{"sample": "pydoc"}]}
    base = tiny(
        model={"layers": 1},
        training={"steps": 30, "microBatchSize": 8},
        optimizer={"lr": 1e-2},
        data=data | {"tokenizer": {"type": "bytes"}},
    )
    tune = {"initFrom": {"recipe": "base"}, "training": {"steps": 1}, "data": data}
    namespace.apply(
        {"apiVersion": "v1", "kind": "List", "items": [resource(tune, "tune"), resource(base, "base")]}
    )
    parent, child = Run(namespace, "base"), Run(namespace, "tune")
    child.wait_for_condition("Validated")
    assert child.status["message"] == "waiting for recipe base to succeed"

    child.wait_for_condition("Succeeded", seconds=2 * TRAINING_SECONDS)
    # Both runs begin with the same samples, so only the weights can make the difference.
    assert losses(child)[0] < losses(parent)[0] - 1.5
    origin = spec_in(child.folder)["initFrom"]
    assert (origin["checkpoint"], origin["step"]) == (f"/claims/base-checkpoints/{namespace.name}/base", 30)
