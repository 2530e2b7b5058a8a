"""The text of a starter recipe. A line that is commented out works once its `# ` is removed."""

import json
import re
from pathlib import Path
from textwrap import indent

from kubetron.cli.options import UsageError
from kubetron.huggingface.comparison import mismatches
from kubetron.huggingface.config import ConfigError, parse_config, read_config
from kubetron.huggingface.hub import HubRefusedError, HubUnreachableError, Repository, open_repository
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe import presets, yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError, suggest
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import API_VERSION, RECIPE_KIND, Recipe

VOLUMES = "# volumes: [{claimName: data, mountPath: /data, readOnly: true}]\n"
TOKEN = "# huggingface: {tokenSecretRef: {name: hf, key: token}}  # for a gated model or tokenizer\n"
TUNING = f"""\
peft: {{method: lora}}  # none trains every weight
data:
  format: squad  # SQuAD from the hub; for your own conversations, chat
  # sources: [{{path: /data/train.jsonl}}]
{VOLUMES}{TOKEN}export: {{format: huggingface, lora: merged}}  # or adapter, for PEFT
"""
PRETRAINING = f"""\
# data: {{format: text, sources: [{{path: /data/web}}], tokenizer: {{type: huggingface, path: /data/words}}}}
{VOLUMES}{TOKEN}# export: {{format: huggingface}}
"""
RETRIEVING = f"""\
# data: {{format: retro, sources: [{{path: /data/web-index}}]}}  # from `kubetron data retro-index`
{VOLUMES}"""
MORE_PRETRAINING = f"""\
data:
  format: text
  sources: [{{sample: pydoc}}]  # for your own text: {{path: /data/corpus}}
{VOLUMES}{TOKEN}export: {{format: huggingface}}
"""


def for_preset(name: str, *, is_tuned: bool) -> str:
    if name not in presets.names():
        raise UsageError(f"there is no preset {name!r}; {suggest(name, presets.names())}")
    task = "finetune" if is_tuned else "pretrain"
    try:
        recipe = _resolved({"preset": name, "task": task})
    except RecipeError as error:
        raise UsageError(str(error)) from None
    resources, training = recipe.resources, recipe.training
    length = f"epochs: {training.epochs}" if training.epochs else f"steps: {training.steps}"
    spec = (
        f"preset: {name}\ntask: {task}\n"
        f"# resources: {{nodes: {resources.nodes}, devicesPerNode: {resources.devices_per_node}}}\n"
        f"# training: {{{length}, globalBatchSize: {training.global_batch_size}, "
        f"sequenceLength: {training.sequence_length}}}\n"
    )
    about = f"{presets.load(name).description}. " + (
        "" if is_tuned else "Without `data`, it trains on mock tokens."
    )
    pretraining = RETRIEVING if recipe.model.traits.has_retrieval else PRETRAINING
    return _file(name, about.strip(), spec + (TUNING if is_tuned else pretraining))


def for_hugging_face(name: str, revision: str | None) -> str:
    repository, model = _read(name, revision)
    source = repository.name if repository.commit else str(Path(repository.name).resolve())
    spec = f"initFrom:\n  huggingface: {json.dumps(source, ensure_ascii=False)}\n"
    if repository.commit:
        spec += f'  revision: "{repository.commit}"  # {revision or "main"}, when this file was made\n'
    is_tunable = model.traits.supports_sft
    if model.mtp.layers:
        spec += f"# Its {model.mtp.layers} prediction layer(s) are left out: LoRA cannot train them.\n"
    spec += yaml_io.dump_all(
        [{"model": _without_blanks(model.model_dump(by_alias=True, exclude_unset=True))}]
    )
    if is_tunable and (preset := _preset_of(model)):
        spec = f"preset: {preset}  # the same architecture: it gives the layout and the schedule\n" + spec
    else:
        length = min(512, model.bert.max_positions) if model.traits.has_learned_positions else 2048
        spec += (
            "resources: {nodes: 1, devicesPerNode: 1}\n"
            f"training: {{steps: 1000, globalBatchSize: 32, sequenceLength: {length}}}\n"
            "optimizer: {lr: 1.0e-4}  # without LoRA, about 1.0e-5\nschedule: {warmupSteps: 50}\n"
        )
    spec = "task: finetune\n" + spec + TUNING if is_tunable else spec + MORE_PRETRAINING
    return _file(Path(source).name, f"Goes on from the weights of {Path(source).name}.", spec)


def with_changes(text: str, changes: Json) -> str:
    """Writes anew each section that changes, in the place of its lines or of its commented-out line."""
    (document,) = yaml_io.load_all(text)
    head, marker, spec = text.partition("\nspec:\n")
    changed = merge(document["spec"], changes)
    for name in changes:
        section = indent(yaml_io.dump_all([{name: changed[name]}]), "  ") if name in changed else ""
        old = re.search(rf"^  (# )?{re.escape(name)}:.*\n(    .*\n)*", spec, re.MULTILINE)
        spec = spec[: old.start()] + section + spec[old.end() :] if old else spec + section
    return head + marker + spec


def problems_in(text: str) -> list[str]:
    (document,) = yaml_io.load_all(text)
    owner = Owner(name=document["metadata"]["name"], namespace="default", uid="")
    try:
        prepare_launch(owner, document["spec"], find_basis(document["spec"], {}))
    except RecipeError as error:
        return list(map(str, error.problems))
    return []


def _read(name: str, revision: str | None) -> tuple[Repository, Model]:
    try:
        repository = open_repository(name.removesuffix("/config.json"), revision, Path.cwd())
        theirs = read_config(parse_config(repository.fetch("config.json").read_bytes()))
    except (HubRefusedError, HubUnreachableError, OSError) as error:
        raise UsageError(f"--from-hf: {error}") from None
    except ConfigError as error:
        raise UsageError(f"--from-hf: the config.json of {name} {error}") from None
    if theirs.unsupported:
        raise UsageError("\n  ".join([f"{name} has what Kubetron does not support:", *theirs.unsupported]))
    return repository, theirs.model


def _preset_of(model: Model) -> str | None:
    for name in presets.names():
        try:
            if not any(mismatches(model, _resolved({"preset": name, "task": "finetune"}).model)):
                return name
        except RecipeError:
            continue
    return None


def _resolved(spec: Json) -> Recipe:
    return resolve(spec, find_basis(spec, {}), folder="starter")


def _without_blanks(fields: Json) -> Json:
    fields = {
        key: _without_blanks(value) if isinstance(value, dict) else value for key, value in fields.items()
    }
    return {key: value for key, value in fields.items() if value != {} and key != "mtp"}


def _file(name: str, about: str, spec: str) -> str:
    label = re.sub("[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:30].rstrip("-") or "model"
    return (
        f"# {about}\n# `kubetron plan` shows what it comes to; `kubectl explain ktr.spec` has every field.\n"
        f"apiVersion: {API_VERSION}\nkind: {RECIPE_KIND}\nmetadata:\n  name: {json.dumps(label)}\nspec:\n"
        + indent(spec, "  ")
    )
