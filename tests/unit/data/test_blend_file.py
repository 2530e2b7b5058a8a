import pytest

from kubetron.recipe.schema.data import Data
from kubetron_trainer.data.sources import entries_by_split
from kubetron_trainer.errors import TrainingError


def read(file, content):
    file.write_bytes(content.encode())
    entries = entries_by_split(Data.model_validate({"blendFile": str(file)}))
    return {
        name: [(entry.source.path.removeprefix(f"{file.parent}/"), entry.source.weight) for entry in listed]
        for name, listed in entries.items()
    }


@pytest.mark.parametrize(
    "content",
    ["0.7 /a 0.3 b", "\ufeff# mix\r\n0.7\t/a  # web\r\n\r\n0 /off\r\n3e-1 b\r\n"],
    ids=["one line", "untidy"],
)
def test_weights_come_before_paths_which_are_relative_to_the_file(content, tmp_path):
    assert read(tmp_path / "blend.txt", content)["test"] == [("/a", 0.7), ("b", 0.3)]


def test_a_json_file_has_a_list_or_a_string_for_each_split(tmp_path):
    content = '{"train": ["2", "/a", 1, "/b c"], "valid": "/d /e", "test": null}'
    assert read(tmp_path / "blend.json", content) == {
        "train": [("/a", 2), ("/b c", 1)],
        "validation": [("/d", None), ("/e", None)],
        "test": [],
    }


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "1 /a\n/b\n", "line 2: '/b' is not a weight"),
        ("a.txt", "1 /a\n2\n", "line 2: no path follows"),
        ("a.txt", "-1 /a", "line 1: '-1' is not a weight"),
        ("a.txt", "nan /a", "line 1: 'nan' is not a weight"),
        ("a.txt", "# nothing", "names no data"),
        ("a.txt", '{"train": []}', "looks like JSON"),
        ("a.json", '{\n"train": [/a]}', "line 2: not JSON"),
        ("a.json", '{"training": []}', "'training' is unknown"),
        ("a.json", '{"train": [[1, "/a"]]}', "train is not a list of weights and paths"),
    ],
)
def test_a_bad_blend_file_is_named_with_the_place(name, content, words, tmp_path):
    with pytest.raises(TrainingError, match=words):
        read(tmp_path / name, content)
