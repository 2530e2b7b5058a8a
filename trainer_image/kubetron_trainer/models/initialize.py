"""Initial weights that are the same at every layout.

Each matrix of the whole model is cut into tiles, and each tile is drawn from a seed of its own. A rank
draws only the tiles that its shards touch, one at a time.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.models import sharding
from kubetron_trainer.models.sharding import Weight

TILE = 1024
RESIDUAL_PROJECTIONS = ("linear_proj.weight", "linear_fc2.weight")


@torch.no_grad()
def initialize(weights: Iterable[Weight], recipe: Recipe, config: TransformerConfig) -> None:
    """Fills the shards: biases with 0, norms with 1, and matrices with their part of the whole one's draw."""
    for shard in (shard for weight in weights for shard in weight.shards):
        if shard.data.ndim == 1:
            shard.data.fill_(0 if shard.key.endswith("bias") else 1)
            continue
        if shard.key.endswith(sharding.LORA_B):  # so that the adapter starts by changing nothing
            shard.data.zero_()
            continue
        is_residual = shard.key.endswith(RESIDUAL_PROJECTIONS)
        rows, columns = shard.global_shape[-2:]
        if shard.allow_shape_mismatch:  # Megatron's mark on what has a row for each token, and padding
            rows = recipe.model.vocab_size
        draw = config.output_layer_init_method if is_residual else config.init_method
        if shard.key.endswith(sharding.LORA_A):  # Xavier's
            draw = partial(torch.nn.init.normal_, std=math.sqrt(2 / (rows + columns)))
        _fill(shard, rows, columns, draw, recipe.training.seed)


def _fill(shard: ShardedTensor, rows: int, columns: int, draw: Callable[..., object], seed: int) -> None:
    *layer, top, left = shard.global_offset
    matrix = shard.data.zero_()
    bottom, right = min(top + matrix.size(0), rows), left + matrix.size(1)
    if bottom <= top:
        return
    generator = torch.Generator(matrix.device)
    for row, column in product(range(top - top % TILE, bottom, TILE), range(left - left % TILE, right, TILE)):
        tile = torch.empty(min(TILE, rows - row), min(TILE, columns - column), device=matrix.device)
        draw(tile, generator=generator.manual_seed(seeds.derive(seed, shard.key, *layer, row, column)))
        our_rows, tile_rows = _overlap(top, bottom, row)
        our_columns, tile_columns = _overlap(left, right, column)
        matrix[our_rows, our_columns] = tile[tile_rows, tile_columns]


def _overlap(start: int, end: int, tile_start: int) -> tuple[slice, slice]:
    """What a shard and a tile share along one axis, as each of them counts it."""
    low, high = max(start, tile_start), min(end, tile_start + TILE)
    return slice(low - start, high - start), slice(low - tile_start, high - tile_start)
