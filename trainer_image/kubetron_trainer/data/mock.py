"""Made-up tokens over the whole vocabulary. They need no index, so a run of any length starts at once."""

from dataclasses import dataclass

import numpy as np
import torch

from kubetron.recipe.schema.data import SPLITS
from kubetron.recipe.schema.model import Retro
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.types import Dataset, Sample, Splits, dataset_options

LONGEST_STRIDE = 3
MISSING_NEIGHBORS, SHORT_NEIGHBORS = 0.1, 0.1  # as shares of all


def mock_splits(recipe: Recipe) -> Splits:
    seed, length = recipe.training.seed, recipe.training.sequence_length

    def stream(split: str) -> Dataset:
        text = MockGptDataset(seeds.derive(seed, split), length, recipe.model.vocab_size)
        if recipe.model.family == "retro":
            return MockRetroDataset(text, recipe.model.retro)
        return MockBertDataset(text, **dataset_options(recipe)) if recipe.model.family == "bert" else text

    train, validation, test = map(stream, SPLITS)
    order, options = f"mock-{seed}-{length}", [float(value) for value in dataset_options(recipe).values()]
    return Splits(
        train,
        validation,
        order,
        test if recipe.evaluation.test_batches else None,
        validation_order=f"{order}-{options}" if recipe.evaluation.every_steps else "",
    )


@dataclass(frozen=True)
class MockGptDataset:
    """Each counts up from a random token in short random strides, so there is something to learn."""

    seed: int
    sequence_length: int
    vocab_size: int

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, index])
        strides = random.integers(1, LONGEST_STRIDE, self.sequence_length + 1, endpoint=True)
        text = torch.from_numpy((random.integers(self.vocab_size) + strides.cumsum()) % self.vocab_size)
        return {"tokens": text[:-1], "labels": text[1:], "loss_mask": torch.ones(self.sequence_length)}


@dataclass(frozen=True)
class MockBertDataset:
    """The same counting for BERT: in two parts, which may be swapped, with token 0 as the mask."""

    text: MockGptDataset
    masking_probability: float
    short_sequence_probability: float

    def __getitem__(self, index: int) -> Sample:
        random, room = np.random.default_rng([self.text.seed, index, 1]), self.text.sequence_length
        length = int(random.integers(2, room)) if random.random() < self.short_sequence_probability else room
        second, is_swapped = int(random.integers(1, length)), int(random.integers(2))
        labels, places = self.text[index]["tokens"], torch.arange(room)
        labels[:length] = labels[:length].roll(second * is_swapped)
        hidden = torch.from_numpy(
            random.permutation(length)[: max(1, round(length * self.masking_probability))]
        )
        loss_mask, is_text = torch.zeros(room).index_fill(0, hidden, 1), places < length
        return {
            "tokens": labels.index_fill(0, hidden, 0) * is_text,
            "labels": labels,
            "loss_mask": loss_mask,
            "is_text": is_text,
            "types": ((places >= second) & is_text).long(),
            "is_swapped": torch.tensor(is_swapped),
        }


@dataclass(frozen=True)
class MockRetroDataset:
    """Neighbors count like the text, and tell nothing of it. As in real data, some are short or missing."""

    text: MockGptDataset
    retro: Retro

    def __getitem__(self, index: int) -> Sample:
        random, room = np.random.default_rng([self.text.seed, index, 2]), self.retro.neighbor_length
        shape = (self.text.sequence_length // self.retro.chunk_size, self.retro.neighbors)
        strides = random.integers(1, LONGEST_STRIDE, (*shape, room), endpoint=True)
        starts = random.integers(self.text.vocab_size, size=(*shape, 1))
        lengths = np.where(random.random(shape) < SHORT_NEIGHBORS, random.integers(1, room, shape), room)
        mask = np.arange(room) < (lengths * (random.random(shape) >= MISSING_NEIGHBORS))[..., None]
        neighbors = (starts + strides.cumsum(-1)) % self.text.vocab_size * mask
        retrieved = {"neighbors": torch.from_numpy(neighbors), "neighbor_mask": torch.from_numpy(mask)}
        return self.text[index] | retrieved
