"""Made-up tokens over the whole vocabulary. They need no index, so a run of any length starts at once."""

from dataclasses import dataclass

import numpy as np
import torch

from kubetron.recipe.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.samples import Sample, Splits

LONGEST_STRIDE = 3


def mock_splits(recipe: Recipe) -> Splits:
    seed, length = recipe.training.seed, recipe.training.sequence_length
    train, validation = (
        MockSamples(seeds.derive(seed, split), length, recipe.model.vocab_size)
        for split in ("train", "validation")
    )
    return Splits(train, validation, order=f"mock-{seed}-{length}")


@dataclass(frozen=True)
class MockSamples:
    """Each counts up from a random token in short random strides, so there is something to learn."""

    seed: int
    sequence_length: int
    vocab_size: int

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, index])
        strides = random.integers(1, LONGEST_STRIDE, self.sequence_length + 1, endpoint=True)
        text = torch.from_numpy((random.integers(self.vocab_size) + strides.cumsum()) % self.vocab_size)
        return {"tokens": text[:-1], "labels": text[1:], "loss_mask": torch.ones(self.sequence_length)}
