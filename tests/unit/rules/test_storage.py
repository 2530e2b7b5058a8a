"""The recipe is in the namespace `team`, and the profile names a claim that `other` has too."""

import pytest

from kubetron.recipe.defaults import History
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny

PROFILE = {"defaults": {"storage": {"claimName": "runs"}}}
AGAIN = [{"claimName": "runs", "mountPath": "/again"}]


def reading(path):
    return {"data": {"format": "indexed", "sources": [{"path": path}]}}


FOREIGN = [
    *(({"storage": {"path": path}}, "storage.path") for path in ("other/first", "team", "team/", "team2/a")),
    ({"storage": {"claimName": "runs", "path": ".cache/a"}}, "storage.path"),
    ({"initFrom": {"checkpoint": "other/.cache/huggingface"}}, "initFrom.checkpoint"),
    *(
        ({"initFrom": {"checkpoint": path}}, "initFrom.checkpoint")
        for path in ("other/first", "/runs/other/first", "team/../other/first", "//runs/./other/first")
    ),
    *(
        (
            {"initFrom": {"huggingface": path}, "data": {"tokenizer": {"type": "bytes"}}},
            "initFrom.huggingface",
        )
        for path in ("./other/export", "other/first/export", "other/.cache/huggingface/a/snapshots/b")
    ),
    ({"data": {"tokenizer": {"type": "gpt2", "path": "/runs/other/t"}}}, "data.tokenizer.path"),
    ({"data": {"format": "indexed", "blendFile": "/runs/other/blend"}}, "data.blendFile"),
    *(
        (reading(path), "data.sources[0].path")
        for path in ("/runs/other/a", "/runs", "/", "../../runs/other")
    ),
    *(
        (reading(glob), "data.sources[0].path")
        for glob in ("/runs/*/a", "/runs/team*/a", "/runs/[_o]ther", "/r?ns/other", "/**/a", "/runs/other/*")
    ),
    (reading("/again/other/a") | {"volumes": AGAIN}, "data.sources[0].path"),
]


@pytest.mark.parametrize(("changes", "field"), FOREIGN, ids=str)
def test_another_namespaces_folder_is_refused(changes, field):
    (problem,) = problems_of(tiny(**changes), PROFILE)
    assert problem.startswith(f"spec.{field}: ")
    assert "this recipe is in team" in problem


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"storage": {"path": "team/a/b"}, "initFrom": {"checkpoint": "team/earlier"}},
        {"storage": {"claimName": "mine", "path": "anywhere"}, "initFrom": {"checkpoint": "other/first"}},
        {"initFrom": {"huggingface": "other/model"}},
        reading("/runs/_shared/web"),
        reading("/data/other/web"),
        reading("/runs/team/**/*.parquet"),
    ],
    ids=str,
)
def test_its_own_folder_its_own_claim_and_shared_folders_are_free(changes):
    assert launch_of(tiny(**changes), PROFILE).warnings == []


def test_a_launched_run_keeps_the_paths_that_it_had_and_gains_no_other():
    spec = tiny(storage={"claimName": "runs", "path": "old/first"}, **reading("/runs/corpus/a"))
    history = History(recipe_of(spec))
    assert recipe_of(spec | {"attempt": 1}, PROFILE, history=history).storage.path == "old/first"
    assert len(problems_of(spec | reading("/runs/other/a"), PROFILE, history=history)) == 1


@pytest.mark.parametrize("profile", [{}, PROFILE])
@pytest.mark.parametrize("storage", [{"path": "team/.cache/a"}, {"path": "other/.cache", "claimName": "own"}])
def test_no_run_takes_the_folder_of_any_namespaces_downloads(profile, storage):
    (problem,) = problems_of(tiny(storage=storage), profile)
    assert "/.cache holds a namespace's downloads" in problem
