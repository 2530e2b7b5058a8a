import pytest

from kubetron.report import VersionedRecord
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record


class Note(VersionedRecord):
    step: int


def read(tmp_path, content):
    (tmp_path / "note.json").write_bytes(content)
    return read_record(Note, tmp_path / "note.json")


def test_a_record_of_this_format_is_read_whatever_keys_it_has_gained(tmp_path):
    assert read(tmp_path, b'{"formatVersion": 1, "step": 3, "later": true}') == Note(step=3)


@pytest.mark.parametrize("content", [b'{"formatVersion": 2, "step": 3}', b'{"formatVersion": 2, "at": []}'])
def test_a_later_format_is_named_whether_or_not_its_fields_would_fit(tmp_path, content):
    with pytest.raises(NewerRecordError, match=r"note\.json was written by a newer Kubetron"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\0", b"[]", b'{"step": 3}', b'{"formatVersion": 1}', b'{"formatVersion": "x", "step": 3}'],
)
def test_anything_else_is_damage(tmp_path, content):
    with pytest.raises(DamagedRecordError, match=r"note\.json is damaged or not Kubetron's"):
        read(tmp_path, content)


def test_a_missing_file_is_not_damage(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_record(Note, tmp_path / "note.json")
