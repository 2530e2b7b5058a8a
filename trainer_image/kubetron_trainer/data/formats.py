"""From a recipe's `data` to its streams of samples."""

import pickle
import zlib

from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data.builder import build_splits
from kubetron_trainer.data.indexed import allow_many_open_files
from kubetron_trainer.data.mock import mock_splits
from kubetron_trainer.data.tokenizer import tokenizer_for
from kubetron_trainer.data.types import Splits


def open_splits(ctx: WorkerContext, on_rank_0: OnRankZero) -> Splits:
    if ctx.recipe.data.format == "mock":
        if ctx.rank == 0:
            tokenizer_for(ctx.recipe)  # a trial of a layout should also find one that is too large
        return mock_splits(ctx.recipe)
    allow_many_open_files()
    # Compressed, since a blend of thousands of files nears the 8 MB that torch's store takes.
    packed = on_rank_0(lambda: zlib.compress(pickle.dumps(build_splits(ctx))))
    splits: Splits = pickle.loads(zlib.decompress(packed))
    return splits
