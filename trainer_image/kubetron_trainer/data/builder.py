"""Rank 0's work on the data: it checks or tokenizes the files, then splits, blends and indexes them.

Rank 0's work on real data: it checks or tokenizes the files, then splits, blends and indexes them.

No file may be both trained on and evaluated on. The rules see only names; here links are followed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend, Stream
from kubetron_trainer.data.gpt_dataset import GptDataset, TokenRange
from kubetron_trainer.data.indexed import TokenFile, inspect, prefix_of, tokenize_sources
from kubetron_trainer.data.indexed_writer import Encoder
from kubetron_trainer.data.readers import list_files
from kubetron_trainer.data.sft import squad
from kubetron_trainer.data.sft.dataset import example_splits
from kubetron_trainer.data.sources import Entry, entries_by_split, way_out
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.types import Splits, bad_data, dataset_options
from kubetron_trainer.families.bert.dataset import BertDataset, masking
from kubetron_trainer.families.retro.dataset import retro_splits
from kubetron_trainer.families.retro.index import MANIFEST
from kubetron_trainer.storage import atomic


def build_splits(ctx: WorkerContext) -> Splits:
    """They hold no open file, so they can be sent to the other ranks."""
    recipe, cache = ctx.recipe, ctx.run_dir.data_cache.absolute()
    training, batches = recipe.training, _batches_read(recipe)
    entries = _entries(recipe, [name for name in SPLITS if name == "train" or batches[name]], cache)
    _remove_drafts(ctx, cache)
    if recipe.data.format == "retro":
        return retro_splits(recipe, entries, batches, cache / "indices")
    tokenizer = tokenizer_for(recipe)
    if tokenizer and recipe.data.is_sft:
        return example_splits(recipe, entries, tokenizer, cache)
    files = _token_files(recipe, [entry for listed in entries.values() for entry in listed], tokenizer, cache)
    masks = masking(recipe, tokenizer) if tokenizer and recipe.model.family == "bert" else None
    eod = tokenizer.end_of_document if tokenizer and dataset_options(recipe).get("eod_mask_loss") else None
    maker = _Maker(recipe, files, cache / "indices", masks, eod)
    blends = {name: maker.blend(name, listed) for name, listed in entries.items()}
    for name, blend in blends.items():
        blend.build_indices((batches[name] + 1) * training.global_batch_size)  # one is read ahead
    return Splits(
        blends["train"],
        blends.get("validation"),
        maker.order("train", entries["train"]),
        blends.get("test"),
        validation_order=maker.order("validation", entries["validation"]) if "validation" in entries else "",
        vocabulary=tokenizer.vocabulary() if tokenizer and recipe.data.format == "text" else "",
        warnings=() if masks else _sentence_warnings(files.values()),
        samples_per_epoch=blends["train"].samples_per_epoch,
    )


def _entries(recipe: Recipe, splits: list[SplitName], cache: Path) -> dict[SplitName, list[Entry]]:
    if recipe.data.is_on_the_hub:
        return {name: [squad.from_the_hub(name, cache / "hub")] for name in splits}
    entries = {name: listed for name, listed in entries_by_split(recipe.data).items() if name in splits}
    for name in (name for name, listed in entries.items() if not listed):
        raise bad_data(f"data.blendFile: {recipe.data.blend_file} has no {name} data; add it{way_out(name)}")
    ensure_held_out(entries, recipe.data.format)
    return entries


def _sentence_warnings(files: Iterable[TokenFile]) -> tuple[str, ...]:
    prefixes = [file.prefix for file in files if file.has_sentences]
    if not prefixes:
        return ()
    others = f" (as have {len(prefixes) - 1:,} more)" * (len(prefixes) > 1)
    return (
        f"{prefixes[0]}.idx has its documents split into sentences{others}, and the gpt family reads those "
        "in a shuffled order; prepare the text without --sentences or --split-sentences",
    )


def _batches_read(recipe: Recipe) -> dict[SplitName, int]:
    evaluation = recipe.evaluation
    validation = evaluation.batches if evaluation.every_steps else 0
    return {"train": recipe.training.steps, "validation": validation, "test": evaluation.test_batches}


def _remove_drafts(ctx: WorkerContext, cache: Path) -> None:
    with atomic.writing(cache):
        ctx.ensure_newest()
        atomic.remove_drafts(cache)
        atomic.remove_drafts(cache / "indices")


def _token_files(
    recipe: Recipe, entries: list[Entry], tokenizer: TextTokenizer | None, cache: Path
) -> dict[str | None, TokenFile]:
    by_path, is_bert = {entry.source.path: entry for entry in entries}, recipe.model.family == "bert"
    if recipe.data.format == "text":
        assert tokenizer
        encoder = Encoder(tokenizer, sentences=is_bert)
        files = tokenize_sources(list(by_path.values()), encoder, recipe.data.text_field, cache)
        return dict(zip(by_path, files, strict=True))
    size = tokenizer.size if tokenizer and is_bert else recipe.model.vocab_size  # masking looks up each word
    return {path: inspect(str(path), entry.field, size) for path, entry in by_path.items()}


@dataclass(frozen=True)
class _Maker:
    recipe: Recipe
    files: dict[str | None, TokenFile]
    cache: Path
    masking: Any
    unlearned_token: int | None

    def blend(self, split: SplitName, entries: list[Entry]) -> Blend:
        streams = [self._stream(split, index, entry) for index, entry in enumerate(entries)]
        pairs = zip(entries, streams, strict=True)
        return Blend(
            streams, [entry.source.weight or each.samples_per_epoch for entry, each in pairs], self.cache
        )

    def order(self, split: SplitName, entries: list[Entry]) -> str:
        training, options = self.recipe.training, dataset_options(self.recipe)
        mix = [(self.files[entry.source.path].digest, entry.source.weight, entry.shares) for entry in entries]
        causes = [mix, training.seed, training.sequence_length, options.get("short_sequence_probability")]
        if len(entries) > 1:
            causes.append(PATTERN_VERSION)
        if split != "train":  # its losses are compared with each other, so which tokens count matters too
            causes.append([float(value) for value in options.values()])
        return sha256(repr(tuple(causes)).encode()).hexdigest()[:16]

    def _stream(self, split: SplitName, index: int, entry: Entry) -> Stream:
        file, length = self.files[entry.source.path], self.recipe.training.sequence_length
        part = TokenRange(file, *(round(share * file.tokens) for share in entry.shares))
        seed = seeds.derive(self.recipe.training.seed, split, index)
        stream: Stream
        if self.masking:
            stream = BertDataset(part, self.cache, seed, self.masking)
            need = "a document of sentences, two for style huggingface (see `data prepare --sentences`)"
        else:
            stream, need = GptDataset(part, self.cache, seed, length, self.unlearned_token), str(length + 1)
        if not stream.samples_per_epoch:
            giver, share = (
                ("its list", "") if entry.shares == (0, 1) else ("data.split", " or raise that share")
            )
            raise bad_data(
                f"{giver} gives {split} {part.end - part.start} tokens of {entry.field} "
                f"({entry.source.path or entry.source.sample}), and one sample needs {need}; "
                f"add text{share}{way_out(split)}"
            )
        return stream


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
