"""Reads a tokenizer's files, from a folder or the hub."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from kubetron.huggingface.hub import (
    HubRefusedError,
    HubUnreachableError,
    Repository,
    is_local,
    wrap_hub_errors,
)
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.urls import is_url
from kubetron_trainer import hub
from kubetron_trainer.data.errors import SettingNames, bad_data
from kubetron_trainer.data.readers.remote import RemoteFiles, naming

CONFIG = "config.json"  # the model's, by whose type transformers may choose the tokenizer's class

type TokenizerFiles = dict[str, bytes]
"""The content of each file, by the name that transformers knows it under."""


def read_files(path: str, first: str, names: SettingNames) -> TokenizerFiles:
    """The files at `path`: a hub id, a folder, or a file of any name that stands for `first`."""
    if not is_local(path):
        with hub.wrap_errors(names.tokenizer_path):
            return _read(_paths_in(hub.patiently(partial(_download, path, names))))
    place = Path(path)
    if place.is_dir():
        return _read(_paths_in(place))
    if not place.exists():
        raise FileNotFoundError(f"there is no {first} there")
    paths = _paths_in(place.parent) | {first: place}
    if first == "vocab.json":
        paths["merges.txt"] = place.with_name(place.name.removesuffix(first) + "merges.txt")
    return _read(paths)


def with_files_here(chosen: Tokenizer, remote: RemoteFiles, field: str) -> Tokenizer:
    """The tokenizer with the path of a download in place of a URL."""
    if not is_url(url := chosen.path or ""):
        return chosen
    with naming(field):
        if remote.find(url):
            found, name = remote.beside(url), url.rpartition("/")[2]
            names = {name, name.removesuffix("vocab.json") + "merges.txt", *_wanted(found)}
            remote.download([found[each] for each in names & found.keys()])
        elif names := set(_wanted(remote.names_in(url))):
            remote.files_in(url, names)
        else:
            raise bad_data(f"there is no tokenizer at {url}; check the URL")
    return chosen.model_copy(update={"path": str(remote.place_of(url))})


def write_files(files: TokenizerFiles, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _wanted(names: Iterable[str]) -> list[str]:
    names = set(names)
    return [*names & {CONFIG}, *hub.tokenizer_files(names)]


def _paths_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in _wanted(Repository.in_folder(folder).files)}


def _read(paths: dict[str, Path]) -> TokenizerFiles:
    return {name: path.read_bytes().removeprefix(BOM_UTF8) for name, path in paths.items() if path.is_file()}


@cache  # a start loads its tokenizer several times
def _download(name: str, names: SettingNames) -> Path:
    """The folder of the hub's cache that holds the files. If the hub fails, the last download serves."""
    from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache

    failure: Exception = HubRefusedError(f"{name} has no tokenizer; check the id")
    try:
        with wrap_hub_errors(name, names.hub_token):
            info = HfApi().model_info(name, revision="main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
            wanted = _wanted(file.rfilename for file in info.siblings or [])
            # A vocabulary comes last, so that a cache that has one has the settings too.
            for file in sorted(wanted, key=lambda file: file in hub.VOCABULARY_FILES):
                hf_hub_download(name, file)
    except (HubRefusedError, HubUnreachableError) as error:
        failure = error
    with wrap_hub_errors(name, names.hub_token):
        cached = [try_to_load_from_cache(name, file) for file in hub.VOCABULARY_FILES]
    for path in cached:
        if isinstance(path, str):
            return Path(path).parent
    raise failure
