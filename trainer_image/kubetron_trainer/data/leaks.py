"""No file may be both trained on and evaluated on. The rules see only names; here links are followed."""

from pathlib import Path

from kubetron.recipe.schema.data import SplitName
from kubetron_trainer.data.blend_file import Entry
from kubetron_trainer.data.readers import list_files
from kubetron_trainer.data.retro.index import MANIFEST
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.token_files import prefix_of


def ensure_held_out(entries: dict[SplitName, list[Entry]], kind: str) -> None:
    held_out = [(name, entry) for name, listed in entries.items() if name != "train" for entry in listed]
    if not held_out:
        return
    paths = {entry.source.path for listed in entries.values() for entry in listed}
    files = {path: _files_of(path, kind) for path in paths}
    trained = {file: entry for entry in entries["train"] for file in files[entry.source.path]}
    for name, entry in held_out:
        own = files[entry.source.path]
        shared = {trained[file].source.path: file for file in own if file in trained}  # one for each source
        for file in shared.values():
            other = trained[file]
            # data.split cuts the same files at the same place, but not a folder and a file in it.
            if other.shares[1] > entry.shares[0] or files[other.source.path] != own:
                raise bad_data(
                    f"{entry.field}: {file} is {name} data, and {other.field} trains on it, "
                    f"so the {name} loss would be too low; keep it in only one of them"
                )


def _files_of(path: str | None, kind: str) -> list[Path]:
    if path is None:
        return []
    is_indexed = kind == "indexed" or (kind == "retro" and not Path(path, MANIFEST).exists())
    try:
        named = [Path(f"{prefix_of(path)}.bin")] if is_indexed else list_files(Path(path))
        return [file.resolve(strict=True) for file in named]
    except (OSError, RuntimeError):  # reading it will say what is wrong
        return []
