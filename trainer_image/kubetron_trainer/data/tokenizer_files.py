"""Finds a tokenizer's files, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from kubetron.huggingface.hub import asking_for
from kubetron.recipe.base import Json
from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.hub import blaming


@contextmanager
def naming_faults(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:  # which is all that the library raises for a bad file
        advice = "the type, and `volumes`" if is_local(path) else "and the type"
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"data.tokenizer.path: cannot load {path} as type {kind} "
            f"({' '.join(str(error).split())[:400]}); check the path, {advice}",
        ) from error


def text_beside(path: str, name: str) -> str | None:
    file = _find(str(Path(path).parent.absolute()) if Path(path).is_file() else path, name)
    return file.read_text(encoding="utf-8-sig") if file else None


def settings_of(path: str) -> Json:
    older, newer = (
        json.loads(text_beside(path, name) or "{}")
        for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    return {**older, **{name: value for name, value in newer.items() if value is not None}}


def special_tokens(settings: Json) -> dict[str, str]:
    """By their names in a chat template, such as `eos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: value["content"] if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def is_local(path: str) -> bool:
    return path.startswith(("/", ".")) or Path(path).exists()


def require(path: str, name: str) -> str:
    if (file := _find(path, name)) is None:
        raise FileNotFoundError(f"there is no {name} there")
    return str(file)


def _find(path: str, name: str) -> Path | None:
    if is_local(path):
        file = Path(path, name) if Path(path).is_dir() else Path(path)
        return file if file.is_file() else None
    with blaming("data.tokenizer.path"), asking_for(path):
        return _download(path, name)


def _download(path: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(path, name))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's plain 404 comes this way too. An outage must not pass for a file that is absent.
        status = (
            error.__cause__.response.status_code if isinstance(error.__cause__, errors.HfHubHTTPError) else 0
        )
        if status != HTTPStatus.NOT_FOUND and try_to_load_from_cache(path, name) is None:
            raise
    except errors.EntryNotFoundError:
        pass
    return None
