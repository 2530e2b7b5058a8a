"""RETRO learns to use what it retrieves, on a corpus whose facts recur across documents."""

import numpy as np

from tests.support.retro_index import write_index
from tests.training.harness import run
from tests.training.miniatures import RETRO, retro

FACTS, CHUNK, VOCABULARY = 2000, 4, 32
SMALL = {
    "model": {"layers": 1, "vocabSize": VOCABULARY},
    "training": {"steps": 120, "globalBatchSize": 32, "microBatchSize": 32, "sequenceLength": 2 * CHUNK},
    "schedule": {"warmupSteps": 5, "decaySteps": 120},
    "evaluation": {"everySteps": 120, "batches": 4},
    "logging": {"everySteps": 120},
}
SHALLOW = retro(neighbors=1, encoderLayers=1, decoderCrossAttention=[0], rotaryDim=8)


def corpus(folder, *, shuffled):
    """A fact is a chunk of random tokens that asks, and one that answers. Three documents state each.

    They open with different tokens, as an exact copy would be masked.
    Validation reads the third. A chunk's true neighbor is its like in one of the first two.
    """
    random = np.random.default_rng(0)
    facts = random.integers(VOCABULARY, size=(FACTS, 2 * CHUNK)).tolist()
    first, second = np.arange(4 * FACTS).reshape(2, -1)
    neighbors = np.concatenate([second, first, first])
    documents = [[(fact[0] + shift) % VOCABULARY, *fact[1:]] for shift in range(3) for fact in facts]
    source = write_index(
        folder, documents, random.permutation(neighbors) if shuffled else neighbors, CHUNK, VOCABULARY
    )
    return {"data": {"format": "retro", "sources": [source], "split": [2, 1, 0]}}


def test_validation_loss_is_clearly_lower_with_true_neighbors_than_with_shuffled_ones(tmp_path):
    def validation_loss(name, *changes):
        return run(tmp_path / name, RETRO, SMALL, SHALLOW, *changes).metrics[-1]["validationLoss"]

    true, shuffled = corpus(tmp_path / "a", shuffled=False), corpus(tmp_path / "b", shuffled=True)
    informed, misled = validation_loss("true", true), validation_loss("shuffled", shuffled)
    origin = {"initFrom": {"checkpoint": str(tmp_path / "true"), "strict": False}}
    frozen = {"training": {"steps": 1}, "optimizer": {"lr": 1e-12}}
    swapped = validation_loss("swapped", shuffled, frozen, origin)
    print(
        f"true: {informed:.2f}, shuffled: {misled:.2f}, trained with true and given shuffled: {swapped:.2f}"
    )
    assert informed < min(misled, swapped) - 0.5
