"""The one reader of the JSON files that have a `formatVersion`.

The version is checked before anything else, since a later format may have other fields, or the same ones
with another meaning. A migration from an earlier format belongs here.
"""

from pathlib import Path

from pydantic import ValidationError

from kubetron.report import FORMAT_VERSION, VersionedRecord


class RecordError(Exception):
    """A file could be read, and its record cannot be used."""


class DamagedRecordError(RecordError):
    """The file does not hold the kind of record that its name promises."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or not Kubetron's")


class NewerRecordError(RecordError):
    """The record's format is later than this release reads."""

    def __init__(self, path: Path, version: int) -> None:
        super().__init__(f"{path} was written by a newer Kubetron")
        self.version = version


def read_record[R: VersionedRecord](kind: type[R], path: Path) -> R:
    """Raises RecordError, or OSError if the file is missing or the volume fails."""
    return parse_record(kind, path.read_bytes(), path)


def parse_record[R: VersionedRecord](kind: type[R], content: bytes, path: Path) -> R:
    """The record in the `content` of the file at `path`."""
    try:
        header = VersionedRecord.model_validate_json(content)
        if not header.model_fields_set:
            raise DamagedRecordError(path)
        if header.format_version > FORMAT_VERSION:
            raise NewerRecordError(path, header.format_version)
        return kind.model_validate_json(content)
    except ValidationError:
        raise DamagedRecordError(path) from None
