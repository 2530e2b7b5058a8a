"""Opens a recipe's data as the only rank of a new run would, in a folder that is then deleted."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import STORAGE_MOUNT
from kubetron.recipe.schema.data_paths import folder_of_glob
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import WorkerContext, WorkerEvent, alone
from kubetron_trainer.data.counts import SourceUse, left_out_of
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.show.samples import Decode, ShownSample, as_ids, decoder_of, show_sample
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.training import data_setup
from kubetron_trainer.training.length import needs_the_data, with_steps_counted


@dataclass(frozen=True)
class DataPreview:
    """The first samples of a run, and its sources."""

    recipe: Recipe
    """With the steps that its `epochs` or `tokens` come to."""
    samples: list[ShownSample]
    sources: tuple[SourceUse, ...]
    warnings: list[str]
    """The run's, less those that `sources` hold."""


@dataclass
class _WarningCollector:
    """The channel of a worker that has no launcher."""

    warnings: list[str] = field(default_factory=list)
    stop_requested: bool = False

    def send(self, event: WorkerEvent) -> None:
        """Nobody waits for a sign of progress."""

    def warn(self, message: str) -> None:
        self.warnings.append(message)


def open_preview(launch: Launch, count: int) -> DataPreview:
    """Raises the TrainingError with which a run would refuse the data."""
    channel = _WarningCollector()
    with TemporaryDirectory(prefix="kubetron-show-") as folder:
        uncached = launch.recipe.data.model_copy(update={"cache": None})  # whose path may be a pod's
        recipe = launch.recipe.model_copy(update={"data": uncached})
        ctx = WorkerContext(launch, recipe, RunDir(Path(folder)), 1, 0, 0, 1)
        ctx = data_setup.settle_tokenizer(ctx, channel, alone, None)
        recipe, done = ctx.recipe, data_setup.steps_done(ctx, None)
        # No sample depends on the steps, and with none, only the indices of the first epoch are built.
        brief = recipe.model_copy(update={"training": recipe.training.model_copy(update={"steps": 0})})
        splits = data_setup.open_data(replace(ctx, recipe=brief, done=done), channel, alone, None)
        decode = _decoder_for(recipe, channel.warn)
        numbers = range(done.samples, done.samples + count)
        samples = [show_sample(number, splits.train[number], decode) for number in numbers]
    if recipe.training.given_steps is None:
        recipe = with_steps_counted(recipe, splits if needs_the_data(recipe) else None, done)
    of_sources = set(left_out_of(splits.sources, recipe.training.sequence_length))
    return DataPreview(
        recipe, samples, splits.sources, [each for each in channel.warnings if each not in of_sources]
    )


def pod_hint(recipe: Recipe, refusal: str) -> Iterator[str]:
    """Says what to do if the refusal is of a path that this machine lacks, and a pod would have."""
    claims = {volume.mount_path: f"the claim {volume.claim_name}" for volume in recipe.volumes}
    claims[STORAGE_MOUNT] = "the runs' volume"
    for name, path, example in _paths_of(recipe):
        known = folder_of_glob(Path(path))
        mount = next((mount for mount in claims if known.is_relative_to(mount)), None)
        # A relative checkpoint starts at the runs' volume there, and at the working directory here.
        if name == "initFrom.checkpoint" and not known.is_absolute():
            mount = STORAGE_MOUNT
        if mount and name in refusal and not (os.path.ismount(mount) or known.exists()):
            yield (
                f"The pods find {path} on {claims[mount]}, which is not mounted here. Run this command in a "
                f"pod that mounts it, or name a copy, as with --set '{name}={example}'"
            )
            return


def _paths_of(recipe: Recipe) -> list[tuple[str, str, str]]:
    """Each path that the data depends on: its field, itself, and a value for that field."""
    data, init_from = recipe.data, recipe.init_from
    single = {
        "data.blendFile": data.blend_file,
        "data.tokenizer.path": data.tokenizer.path,
        "data.chatTemplate": data.chat_template,
        "initFrom.huggingface": init_from.huggingface,
        "initFrom.checkpoint": init_from.checkpoint,
    }
    lists = [("sources", data.sources), *data.lists.items()]
    found = [(f"data.{name}", each.path, "[{path: ./copy}]") for name, listed in lists for each in listed]
    found += [(name, path, "./copy") for name, path in single.items()]
    return [(name, path, example) for name, path, example in found if path]


def _decoder_for(recipe: Recipe, warn: Callable[[str], None]) -> Decode:
    data = recipe.data
    if data.tokenizer.type == "none" or not data.traits.has_sources:
        return as_ids
    try:
        return decoder_of(load_tokenizer(data.tokenizer), data.tokenizer.type)
    except TrainingError as error:  # which a run on files of tokens would not have loaded
        warn(f"the samples are shown as ids: {error}")
        return as_ids
