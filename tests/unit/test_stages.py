"""Which stages a recipe needs, and which edits have them run again."""

import subprocess
import sys

import pytest

from kubetron import stages
from kubetron.manifests.pod import pod_template
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import CACHE_MOUNT
from kubetron.recipe.problems import RecipeError
from kubetron.stages import StageName
from tests.support.recipes import launch_of, recipe_of, tiny

TEXT = {"format": "text", "sources": [{"path": "/runs/default/web"}], "tokenizer": {"type": "bytes"}}


def edited(**sections):
    return recipe_of(merge(tiny(data=TEXT, export={"format": "none"}), sections))


@pytest.mark.parametrize(
    ("data", "is_needed"),
    [
        ({"format": "mock"}, False),
        ({"format": "indexed", "sources": [{"path": "/runs/default/web"}]}, False),
        (TEXT | {"sources": [{"sample": "pydoc"}]}, False),
        ({"format": "indexed", "sources": [{"path": "s3://corpus/web"}]}, True),
        (TEXT, True),
    ],
)
def test_only_a_run_with_something_to_fetch_or_tokenize_is_prepared(data, is_needed):
    assert stages.needs_prepare(recipe_of(tiny(data=data))) == is_needed


@pytest.mark.parametrize(
    ("edit", "prepares_again"),
    [
        ({"optimizer": {"lr": 0.5}}, False),
        ({"resources": {"nodes": 2}}, False),
        ({"training": {"steps": 999}}, False),
        ({"suspend": True}, False),
        ({"export": {"precision": "fp32"}}, False),
        ({"data": {"revision": 1}}, True),
        ({"data": {"textField": "body"}}, True),
        ({"training": {"sequenceLength": 32}}, True),
        ({"attempt": 1}, True),
        ({"model": {"layers": 3}}, True),
        ({"objectStore": {"endpoint": "https://other.example.com"}}, True),
        ({"objectStore": {"secretName": "renewed"}}, False),
        ({"checkpoint": {"everySteps": 7}}, False),
    ],
)
def test_an_edit_prepares_again_only_if_it_bears_on_the_data(edit, prepares_again):
    assert (stages.prepare_digest(edited(**edit)) != stages.prepare_digest(edited())) == prepares_again


@pytest.mark.parametrize(("folder", "is_needed"), [("/claims/first/run", True), ("/runs/default/run", False)])
def test_a_checkpoint_is_prepared_only_from_another_claim(folder, is_needed):
    volumes = [{"claimName": "first", "mountPath": "/claims/first"}]
    assert (
        stages.needs_prepare(recipe_of(tiny(initFrom={"checkpoint": folder}, volumes=volumes))) == is_needed
    )


def test_an_image_without_stages_succeeds_and_says_nothing(tmp_path):
    (tmp_path / "kubetron_trainer").mkdir()
    (tmp_path / "kubetron_trainer" / "__init__.py").touch()
    _, *arguments = stages.stage_command(StageName.PREPARE, "launch.json")
    ended = subprocess.run([sys.executable, "-S", *arguments], cwd=tmp_path, capture_output=True, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


def test_a_profiles_cache_is_mounted_unless_it_is_the_runs_own_claim():
    profile = {"defaults": {"data": {"cache": {"claimName": "tokens"}}}}

    def mounts(**sections):
        pod = pod_template(launch_of(tiny(data=TEXT, **sections), profile), "index")["spec"]
        claims = {each["name"]: each.get("persistentVolumeClaim") for each in pod["volumes"]}
        return {each["mountPath"]: claims[each["name"]] for each in pod["containers"][0]["volumeMounts"]}

    assert mounts()[CACHE_MOUNT] == {"claimName": "tokens", "readOnly": False}
    assert CACHE_MOUNT not in mounts(storage={"claimName": "tokens"})


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ({"cache": {"path": "s3://tokens"}}, "data.cache.path"),
        ({"retroIndex": {"encoder": "a/b"}}, "data.retroIndex"),
    ],
)
def test_a_cache_or_an_index_that_cannot_work_is_refused(data, field):
    with pytest.raises(RecipeError, match=field):
        edited(data=data)
