"""Whether a name means a folder or a hub id."""

from unittest.mock import patch

import pytest

from kubetron.huggingface.hub import HubRefusedError, Repository, is_local, is_path, open_repository


@pytest.fixture
def root(tmp_path):
    for file in ("org/model/config.json", "org/run/recipe.yaml", "vocab.txt"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("name", "by_spelling", "as_tokenizer", "as_model"),
    [
        ("/absent", True, True, True),
        ("./absent", True, True, True),
        ("../absent", True, True, True),
        (".absent", True, True, True),
        ("org/model", False, True, True),
        ("org/run", False, True, False),
        ("vocab.txt", False, True, False),
        ("org/absent", False, False, False),
        ("gpt2", False, False, False),
    ],
)
def test_a_name_is_local_if_it_is_spelled_as_a_path_or_is_on_the_disk(
    root, name, by_spelling, as_tokenizer, as_model
):
    assert is_path(name) == by_spelling
    assert is_local(name, root) == as_tokenizer
    assert is_local(name, root, with_file="config.json") == as_model


def test_a_relative_name_is_by_default_under_the_working_directory(root, monkeypatch):
    assert not is_local("org/model")
    monkeypatch.chdir(root)
    assert is_local("org/model")


def test_a_models_folder_hides_the_hub_id_and_another_folder_does_not(root):
    with patch.object(Repository, "on_hub") as on_hub:
        folder = open_repository("org/model", None, root)
        assert open_repository("org/run", "v2", root) is on_hub.return_value
    assert folder == Repository(str(root / "org/model"), frozenset({"config.json"}))
    on_hub.assert_called_once_with("org/run", "v2", None)


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [("./absent", None, "cannot read"), ("org/model", "v2", "has no revision v2")],
)
def test_a_folder_that_is_absent_or_given_a_revision_is_refused(root, name, revision, words):
    with pytest.raises(HubRefusedError, match=words):
        open_repository(name, revision, root)
