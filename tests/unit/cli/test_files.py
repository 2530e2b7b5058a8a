import re

import pytest

from kubetron.cli.inputs import files
from kubetron.cli.inputs.check import check_all
from kubetron.cli.options import UsageError
from kubetron.recipe import yaml_io
from kubetron.recipe.limits import MAX_FILE_BYTES
from tests.support.recipes import resource

HEAD = "apiVersion: kubetron.dev/v1alpha1\nkind: TrainingRecipe\n"
RECIPE = HEAD + "metadata: {name: first}\nspec:\n  preset: llama3_8b\n"


@pytest.fixture
def check(tmp_path):
    def call(text, *overrides):
        (tmp_path / "a.yaml").write_text(text)
        return check_all(files.read([str(tmp_path / "a.yaml")], list(overrides)))

    return call


def test_objects_saved_from_a_cluster_are_read_with_all_that_it_added(check):
    added = {
        "uid": "1",
        "namespace": "team",
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}\n"},
        "managedFields": [{"fieldsV1": {"f:spec": {".": {}}}}],
    }
    saved = resource({"preset": "llama3_8b"}) | {
        "metadata": {"name": "a"} | added,
        "status": {"phase": "Failed"},
    }
    (launch,) = check(yaml_io.dump_all([{"apiVersion": "v1", "kind": "List", "items": [saved]}]))
    assert launch.recipe.storage.path == "team/a"


def test_a_name_may_be_left_to_kubectl_create(check):
    (launch,) = check(RECIPE.replace("name: first", "generateName: sweep-"))
    assert launch.owner.name == "sweep-xxxxx"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RECIPE.replace("spec:", "Spec:"), "Spec: there is no such field here; did you mean spec?"),
        (RECIPE.replace("first", "first, namspace: a"), "did you mean namespace?"),
        (RECIPE.replace("first", "2026"), "metadata.name: 2026 is not read as text; put it in quotes"),
        (RECIPE.replace("first", "a, annotations: {b: yes}"), "annotations.b: True is not read as text"),
        (HEAD, "metadata.name: it is required"),
        (RECIPE + "  training: {steps:100}", "steps:100: there is no such field; write it as name: value"),
        (RECIPE + "  training: {steps: 10,000}", "write numbers with no comma"),
        (RECIPE + "  optimizer: {lr: 1,5e-4}", "write numbers with no comma"),
        (RECIPE + "  \u00a0image: a", "spec.\\xa0image: there is no such field; did you mean image?"),
        ('{\n\t"kind": "a",\n\t"kind": "b"\n}', "line 3: kind is given twice; keep one"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_slip_of_the_hand_is_named(check, text, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        check(text)


def test_a_file_that_is_too_large_is_not_parsed(check):
    with pytest.raises(UsageError, match="larger than 16 MiB"):
        check("#" * (MAX_FILE_BYTES + 1))


def test_an_override_is_read_as_the_file_would_be(check):
    values = {"optimizer": "{lr: 1e-4}", "training": "{steps: 1_000_000}", "logging": "{tensorboard: no}"}
    (written,) = check(RECIPE + "".join(f"  {name}: {value}\n" for name, value in values.items()))
    (overridden,) = check(
        RECIPE, "optimizer.lr=1e-4", "spec.training.steps=1_000_000", "logging.tensorboard=no"
    )
    assert overridden.hash == written.hash
    assert (written.recipe.optimizer.lr, written.recipe.training.steps) == (0.0001, 10**6)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.steps", "it is not path=value"),
        ("training..steps=1", "it is not path=value"),
        ("training.steps=null", "--set cannot unset a field"),
        ("env[0].value=a", "a list is set whole"),
        ("training={steps: 1, steps: 2}", "steps is given twice"),
        ("training={steps:100}", "with a space after the colon"),
        ("training.global_batch_size=8", "did you mean globalBatchSize?"),
    ],
)
def test_a_bad_override_gets_a_fix(check, override, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        check(RECIPE, override)


def test_an_override_keeps_the_dots_of_a_label(check):
    (launch,) = check(RECIPE, "podTemplate.spec.nodeSelector.nvidia.com/gpu.product=H100")
    assert launch.recipe.pod_template == {"spec": {"nodeSelector": {"nvidia.com/gpu.product": "H100"}}}


@pytest.mark.parametrize("value", ["false", "1.10"])
def test_an_override_of_an_annotation_stays_text(check, value):
    (launch,) = check(RECIPE, f"podTemplate.metadata.annotations.example.com/mesh={value}")
    assert launch.recipe.pod_template == {"metadata": {"annotations": {"example.com/mesh": value}}}


def profile(devices):
    head = HEAD.replace("TrainingRecipe", "TrainingProfile") + "metadata: {name: default}\n"
    return head + f"spec: {{defaults: {{resources: {{devicesPerNode: {devices}}}}}}}\n---\n"


def test_nothing_is_called_valid_that_was_passed_over(check):
    assert check(profile(8) + profile(8) + RECIPE)
    with pytest.raises(UsageError, match="two different TrainingProfiles named 'default'"):
        check(profile(0) + profile(8) + RECIPE)
    with pytest.raises(UsageError, match="--set: it changes a TrainingRecipe, and none is given"):
        check(profile(8), "training.steps=1")
