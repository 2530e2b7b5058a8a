"""The `text` format: tokenized sources, each split by its tokens, then blended."""

from hashlib import sha256
from pathlib import Path

from megatron.core.datasets.indexed_dataset import IndexedDataset

from kubetron.recipe.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import Blend
from kubetron_trainer.data.corpus import open_corpus
from kubetron_trainer.data.epochs import Epochs, TokenRange
from kubetron_trainer.data.samples import Samples, Splits, bad_data

SPLITS = ("training", "validation")


def text_splits(recipe: Recipe, run_folder: Path, keys: list[str]) -> Splits:
    """`keys` is what `tokenize_sources` returned."""
    data, training = recipe.data, recipe.training
    corpora = [open_corpus(run_folder, key) for key in keys]
    datasets = [corpus.dataset for corpus in corpora]
    mix = [(corpus.digest, source.weight) for corpus, source in zip(corpora, data.sources, strict=True)]
    order = repr((mix, _shares(recipe, "training"), training.seed, training.sequence_length))
    return Splits(
        train=_blend(recipe, datasets, "training"),
        validation=_blend(recipe, datasets, "validation") if recipe.evaluation.every_steps else None,
        order=sha256(order.encode()).hexdigest()[:16],
    )


def _shares(recipe: Recipe, split: str) -> tuple[float, float]:
    sizes, index = recipe.data.split, SPLITS.index(split)
    return sum(sizes[:index]) / sum(sizes), sum(sizes[: index + 1]) / sum(sizes)


def _blend(recipe: Recipe, datasets: list[IndexedDataset], split: str) -> Samples:
    length = recipe.training.sequence_length
    streams, weights = [], []
    for index, (source, dataset) in enumerate(zip(recipe.data.sources, datasets, strict=True)):
        documents = TokenRange(dataset, *_shares(recipe, split))
        if documents.tokens <= length:
            way_out = ", or set evaluation.everySteps: 0" if split == "validation" else ""
            raise bad_data(
                f"data.split gives {split} {documents.tokens} tokens of data.sources[{index}] "
                f"({source.path or source.sample}), and one sample needs {length + 1}; "
                f"add text, raise that share, lower training.sequenceLength{way_out}"
            )
        streams.append(Epochs(documents, length, seeds.derive(recipe.training.seed, split, index)))
        weights.append(source.weight or streams[-1].samples_per_epoch)
    return Blend(streams, weights)
