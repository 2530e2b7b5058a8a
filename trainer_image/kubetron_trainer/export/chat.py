"""Gives an export the chat templates that it was trained with."""

import json
import shutil
from pathlib import Path

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.tokenizer import load_tokenizer

_DEFAULT, _NAMED, _SETTINGS = "chat_template.jinja", "additional_chat_templates", "tokenizer_config.json"


def write_chat_templates(recipe: Recipe, trained: dict[str, str] | None, target: Path) -> list[int]:
    """Returns the ids that end a turn. `trained` replace the templates of the tokenizer in `target`."""
    if not recipe.data.traits.has_template:
        return []
    if trained:
        _remove_templates(target)
        for name, source in trained.items():
            path = target / (_DEFAULT if name == "default" else f"{_NAMED}/{name}.jinja")
            path.parent.mkdir(exist_ok=True)
            path.write_text(source, encoding="utf-8")
    tokenizer = load_tokenizer(recipe.data.tokenizer)
    assert tokenizer.backend
    ids = map(tokenizer.backend.token_to_id, ChatTemplates.of(tokenizer, trained).stop_tokens())
    return [each for each in ids if each is not None]


def _remove_templates(folder: Path) -> None:
    """From every place where a server may look for one."""
    shutil.rmtree(folder / _NAMED, ignore_errors=True)
    for name in (_DEFAULT, "chat_template.json"):
        (folder / name).unlink(missing_ok=True)
    if (path := folder / _SETTINGS).exists():
        settings = json.loads(path.read_bytes())
        settings.pop("chat_template", None)
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
