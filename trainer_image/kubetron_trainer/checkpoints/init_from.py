"""`initFrom`: a run's first weights, from Hugging Face's files or from another run's checkpoint.

A checkpoint is loaded from the run's own copy of it. In the functions here, `resumed` is the run's own newest
checkpoint: with one, the base is needed only beneath an adapter.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.huggingface.comparison import stage_mismatches
from kubetron.huggingface.hub import Repository
from kubetron.recipe.problems import either
from kubetron.recipe.schema.data import Data
from kubetron.recipe.schema.finetune import IN_PLACE_OF_NEMO, NO_NEMO
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import base_copy, load
from kubetron_trainer.checkpoints.stages import trained_model
from kubetron_trainer.checkpoints.state_dict import MOMENTS, base_weights, model_shards, optimizer_shards
from kubetron_trainer.checkpoints.stored_run import StoredRun
from kubetron_trainer.contract import LauncherChannel, OnRankZero, WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.huggingface import origin, pretrained, weights
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn, abridged
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import MARKER, CheckpointStore, CommittedCheckpoint
from kubetron_trainer.storage.damage import passed_over
from kubetron_trainer.storage.run_dir import RunDir

_HF_FIELD = "initFrom.huggingface"

# In an extracted archive of NeMo 1, and in a checkpoint of NeMo 2.
_NEMO_FILES = ("model_config.yaml", "context/model.yaml")
_MAX_LISTED = 24

type Base = CommittedCheckpoint | Pretrained


def pin_origin(
    ctx: WorkerContext, channel: LauncherChannel, on_rank_0: OnRankZero, resumed: CommittedCheckpoint | None
) -> WorkerContext:
    """Records the model that a run begins from, and gives the recipe that tokenizer. All ranks call it."""
    data = on_rank_0(partial(_record_origin, ctx, channel, resumed))
    return replace(ctx, recipe=ctx.recipe.model_copy(update={"data": data}))


def choose_base(
    ctx: WorkerContext, channel: LauncherChannel, resumed: CommittedCheckpoint | None
) -> Base | None:
    """Finds and checks what to load before `resumed`, or in its place. Only rank 0 may call it."""
    recipe = ctx.recipe
    if resumed and not recipe.peft.is_on:
        return None
    base = find_base(recipe, ctx.run_dir, resumed, with_tensors=False)
    if isinstance(base, Pretrained):
        with hub.wrap_errors(_HF_FIELD):
            pretrained.check_weights(base, recipe, channel.warn)
        if recipe.peft.is_on and not (resumed or ctx.stage):
            with atomic.writing(ctx.run_dir.base.path):
                ctx.ensure_newest()
                base_copy.release(ctx.run_dir)  # of a start that saved nothing
                return Pretrained(base_copy.keep_export(ctx.run_dir, recipe, base.path))
    elif base:
        return _take_checkpoint(ctx, channel, base, resumed) or choose_base(ctx, channel, resumed)
    return base


def find_base(
    recipe: Recipe, run_dir: RunDir, resumed: CommittedCheckpoint | None, *, with_tensors: bool = True
) -> Base | None:
    """The weights that `initFrom` names, downloaded if need be, or None if it names none.

    Without `with_tensors`, a checkpoint in an object store comes with its marker alone.
    """
    init_from = recipe.init_from
    if init_from.huggingface:
        copy = base_copy.find_export(run_dir, init_from.huggingface) if resumed else None
        with hub.wrap_errors(_HF_FIELD):
            repository = Repository.in_folder(copy) if copy else origin.repository_of(recipe, run_dir)
            return pretrained.fetch_weights(repository)
    if init_from.checkpoint:
        step = init_from.step or (resumed.state.base_step if resumed else 0)
        if own_copy := base_copy.find(run_dir, recipe, step):
            return own_copy
        if is_url(init_from.checkpoint):
            return _find_in_store(StoredRun(recipe, run_dir), step, run_dir, with_tensors=with_tensors)
        return _find_checkpoint(run_dir.checkpoints_of(run_dir.root / init_from.checkpoint), step, run_dir)
    return None


def keep_adapters_base(ctx: WorkerContext, base: Base) -> None:
    """Gives an adapter that has passed every check a copy of its base, if it has none. Rank 0 calls it."""
    with atomic.writing(ctx.run_dir.base.path):
        ctx.ensure_newest()
        base_copy.keep_proven(ctx.run_dir, ctx.recipe, base.path if isinstance(base, Pretrained) else base)


def load_weights(
    base: Base, recipe: Recipe, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer, warn: Warn
) -> None:
    """Loads the base's weights, with Adam's fp32 copy of them. All ranks call it."""
    if isinstance(base, Pretrained):
        held = base_weights(chunks)
        shards = [*model_shards(chunks, held), *optimizer_shards(optimizer, held)]
        with hub.wrap_errors(_HF_FIELD):
            weights.load_shards(shards, recipe.model, base.path)
    else:
        new_rows = _rows_of_new_tokens(base, recipe, chunks, optimizer)
        drawn = [rows.clone() for rows in new_rows]
        keys = _load_from_checkpoint(base, chunks, optimizer)
        with torch.no_grad():  # the load has filled them as padding, with zeros
            for rows, values in zip(new_rows, drawn, strict=True):
                rows.copy_(values)
        _report_unloaded(keys, base, recipe, warn)


def _take_checkpoint(
    ctx: WorkerContext,
    channel: LauncherChannel,
    base: CommittedCheckpoint,
    resumed: CommittedCheckpoint | None,
) -> CommittedCheckpoint | None:
    """Checks another run's checkpoint, and gives what to load it from. None if it is pruned meanwhile."""
    recipe, run_dir = ctx.recipe, ctx.run_dir
    is_in_store = is_url(recipe.init_from.checkpoint) and not base.path.is_relative_to(run_dir.base.path)
    stored = StoredRun(recipe, run_dir) if is_in_store else None
    if not resumed and not recipe.init_from.step:
        others = stored.checkpoints if stored else run_dir.checkpoints_of(base.path.parents[1])
        for damage in others.damages(after=base):
            channel.warn(f"initFrom: {passed_over(damage)}")
    _check_checkpoint(base, recipe)
    if not resumed:
        _check_new_stage(base, recipe, channel.warn)
    if stored:
        stored.download(base)
    if resumed:  # the folder must not change until the weights have proved to be the same
        return base
    if ctx.stage:
        with atomic.writing(run_dir.data_cache):
            base_copy.make_ready(run_dir, recipe, base)
        return base
    copy = _own_copy(ctx, base)
    if stored:
        stored.discard_tensors()
    return copy


def _own_copy(ctx: WorkerContext, base: CommittedCheckpoint) -> CommittedCheckpoint | None:
    """None if the other run has pruned it meanwhile."""
    with atomic.writing(ctx.run_dir.base.path):
        ctx.ensure_newest()
        try:
            return base_copy.keep(ctx.run_dir, ctx.recipe, base)
        except FileNotFoundError:
            if (base.path / MARKER).exists():
                raise
    return None


def _record_origin(ctx: WorkerContext, channel: LauncherChannel, resumed: CommittedCheckpoint | None) -> Data:
    recipe, run_dir = ctx.recipe, ctx.run_dir
    with hub.wrap_errors(_HF_FIELD):
        if resumed is None and recipe.init_from.huggingface:
            repository = origin.repository_of(recipe, run_dir)
            pretrained.check_config(repository, recipe, channel.warn)
            ctx.ensure_newest()
            origin.record(run_dir, recipe.init_from, repository)
            pretrained.check_tokenizer(run_dir.origin, recipe, channel.warn)
        elif resumed is None and not base_copy.find(run_dir, recipe, recipe.init_from.step):
            origin.inherit(run_dir, _other_run(recipe, run_dir))
        return origin.with_origin_tokenizer(recipe, run_dir).data


def _other_run(recipe: Recipe, run_dir: RunDir) -> RunDir | None:
    if is_url(name := recipe.init_from.checkpoint):
        return StoredRun(recipe, run_dir).folder
    return RunDir(run_dir.root / name) if name else None


def _find_in_store(
    stored: StoredRun, step: int, run_dir: RunDir, *, with_tensors: bool
) -> CommittedCheckpoint:
    try:
        chosen = _find_checkpoint(stored.checkpoints, step, run_dir)
    except TrainingError as error:
        raise TrainingError(error.cause, stored.with_urls(str(error)), is_final=error.is_final) from None
    if with_tensors:
        stored.download(chosen)
    return chosen


def _find_checkpoint(store: CheckpointStore, step: int, run_dir: RunDir) -> CommittedCheckpoint:
    """Step 0 is the newest."""
    folder = store.path.parent
    try:
        if any((folder / file).exists() for file in _NEMO_FILES):
            raise _refusal(f"checkpoint: {NO_NEMO}, and {folder} is one; {IN_PLACE_OF_NEMO}")
        whole = list(store.intact())
        is_there = any(step in (0, found.step) for found in whole)
        own_copy = run_dir.checkpoints_of(run_dir.base.path)
        if not is_there and (damages := store.damages(step=step) or own_copy.damages(step=step)):
            raise _refusal(f"checkpoint is damaged: {damages[0]}; restore that file, or start from another")
    except OSError as error:
        raise _refusal(f"checkpoint: cannot read {folder} ({error.strerror}); give a run's folder") from None
    if not whole:
        raise _refusal(
            f"checkpoint: {folder} has no whole checkpoint; give the folder that holds checkpoints/"
        )
    chosen = store.at_step(step) if step else next(iter(store.usable()), None)
    if chosen is None and not step:
        raise _refusal(
            f"checkpoint: every checkpoint in {folder} has diverged; to take one, set initFrom.step"
        )
    if chosen is None:
        steps = either(sorted({found.step for found in whole}))
        raise _refusal(f"step: {folder} has no checkpoint of step {step}; use {steps}")
    if chosen.state.base_digest:
        raise _refusal(
            f"checkpoint: {folder} holds only an adapter; export it merged, and use initFrom.huggingface"
        )
    return chosen


def _check_checkpoint(chosen: CommittedCheckpoint, recipe: Recipe) -> None:
    init_from = recipe.init_from
    if init_from.load == "all" and chosen.step >= recipe.training.steps:
        raise _refusal(
            f"load: all goes on after step {chosen.step}; raise training.steps, or load the weights"
        )
    if init_from.strict:
        _ensure_same_model(chosen.path.parents[1], chosen, recipe)


def _ensure_same_model(folder: Path, checkpoint: CommittedCheckpoint, recipe: Recipe) -> None:
    """Shapes alone would not tell: two models can differ in their heads or vocabulary, and not in those."""
    if (theirs := trained_model(checkpoint)) is None:
        raise _refusal(f"checkpoint: {folder}/recipe.yaml is unreadable; restore it, or set strict to false")
    if listed := stage_mismatches(theirs, checkpoint.state.architecture, recipe):
        raise _refusal(
            f"checkpoint: {folder} holds another model: {listed}; match them, or set strict to false"
        )


def _check_new_stage(base: CommittedCheckpoint, recipe: Recipe, warn: Warn) -> None:
    """Names what a new run changes of the positions and the vocabulary, and refuses what would do harm."""
    if (theirs := trained_model(base)) is None:
        warn(f"initFrom: the recipe of {base.path} is unreadable, so `model` is not compared")
        return
    with hub.wrap_errors("initFrom.checkpoint"):
        pretrained.check_rope(str(recipe.init_from.checkpoint), theirs, recipe, warn)
    if recipe.model.vocab_size <= theirs.vocab_size:
        return
    if recipe.peft.is_on:
        raise _refusal(
            f"checkpoint: it has {theirs.vocab_size} tokens, and LoRA would leave the rest untrained; "
            "match model.vocabSize to it, or set peft.method to none"
        )
    if recipe.model.hidden_size == theirs.hidden_size:
        warn(pretrained.describe_new_tokens(theirs.vocab_size, recipe.model))


def _rows_of_new_tokens(
    base: CommittedCheckpoint,
    recipe: Recipe,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
) -> list[torch.Tensor]:
    """This rank's rows, in the weights and in Adam's fp32 copy, of the tokens that `base` does not have."""
    theirs = None if recipe.init_from.strict or recipe.peft.is_on else trained_model(base)
    if theirs is None or recipe.model.vocab_size <= theirs.vocab_size:
        return []
    held = base_weights(chunks)
    return [
        shard.data[max(0, theirs.vocab_size - shard.global_offset[0]) :]
        for shard in (*model_shards(chunks, held), *optimizer_shards(optimizer, held))
        if shard.allow_shape_mismatch  # Megatron's mark on what has a row for each token
    ]


@dataclass(frozen=True)
class _LoadedKeys:
    """Which keys a load from another run's checkpoint found, on either side."""

    stored: set[str]
    loaded: set[str]
    unmatched: set[str]
    """The model's weights that are not stored, or with another shape."""

    def of_whole_model(self, recipe: Recipe) -> "_LoadedKeys":
        """Merged over the ranks that hold other weights: the pipeline's, or FSDP's. All ranks call it."""
        group = parallel_state.get_pipeline_model_parallel_group()
        if recipe.parallelism.fsdp:
            group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        stages = [(self.loaded, self.unmatched)] * group.size()
        if group.size() > 1:
            dist.all_gather_object(stages, (self.loaded, self.unmatched), group)
        loaded, unmatched = (set[str]().union(*keys) for keys in zip(*stages, strict=True))
        return _LoadedKeys(self.stored, loaded, unmatched)

    @property
    def unused(self) -> set[str]:
        return self.stored - self.loaded - self.unmatched

    def listed(self, keys: set[str]) -> str:
        """A module of which every key is listed is named once, so that a long list still fits a status."""
        others = {_module(key) for key in (self.stored | self.loaded | self.unmatched) - keys}
        names = sorted({key if _module(key) in others else f"{_module(key)}.*" for key in keys})
        return abridged(names, _MAX_LISTED)


def _load_from_checkpoint(
    checkpoint: CommittedCheckpoint,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
) -> _LoadedKeys:
    """Loads the weights whose shapes match, with Adam's fp32 copy of them and without its moments."""
    reader = load.open_checkpoint(checkpoint)
    stored = reader.tensors
    moments = tuple(f"optimizer.state.{name}." for name in MOMENTS)
    loaded: set[str] = set()
    unmatched: set[str] = set()

    def is_wanted(shard: ShardedTensor) -> bool:
        matches = shard.key in stored and load.has_shape(shard, stored[shard.key].shape)
        if not shard.key.startswith("optimizer."):
            (loaded if matches else unmatched).add(shard.key)
        return matches and not shard.key.startswith(moments)

    load.load_selected(reader, chunks, optimizer, 0, base_weights(chunks), is_wanted)
    return _LoadedKeys({key for key in stored if not key.startswith("optimizer.")}, loaded, unmatched)


def _report_unloaded(keys: _LoadedKeys, base: CommittedCheckpoint, recipe: Recipe, warn: Warn) -> None:
    if not recipe.init_from.strict:
        keys = keys.of_whole_model(recipe)
        if unused := keys.unused:
            names = keys.listed(unused)
            warn(f"initFrom: {len(unused)} weights in {base.path} have no place in this model: {names}")
    if unmatched := keys.unmatched:
        message = f"initFrom: {len(unmatched)} weights have no match in {base.path}"
        if recipe.peft.is_on:
            raise TrainingError(
                Cause.BAD_CONFIGURATION,
                f"{message}, and LoRA would leave them random: {keys.listed(unmatched)}; "
                "match `model` to them, or set peft.method to none",
            )
        warn(f"{message} and start afresh: {keys.listed(unmatched)}")


def _refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, f"initFrom.{message}")


def _module(key: str) -> str:
    return key.partition(".")[0]
