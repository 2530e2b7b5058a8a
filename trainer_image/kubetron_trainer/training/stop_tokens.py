"""Refuses LoRA on answers that end in a token which the frozen base never trained.

A token that was never a label has been pushed just as all other such tokens, so their rows of the output
layer are nearly the same. No adapter can then make one likelier than the rest, and the model never stops.
"""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.checkpoints.state_dict import base_weights
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.types import Splits

# Of a row's median distance to the others. The nearest to <|im_end|> is at 0.016 in SmolLM2-135M, and at 0.15
# in its instruct model, which has trained that token only in fine-tuning.
ALIKE = 0.05
_ROWS_AT_ONCE = 4096


def ensure_stops_are_trained(
    recipe: Recipe, splits: Splits, chunks: list[DistributedDataParallel], warn: Callable[[str], None] | None
) -> None:
    """All ranks call it once the weights are loaded. With `warn`, it refuses nothing."""
    if not (recipe.peft.is_on and splits.stop_tokens):
        return
    boxes = list(_output_rows(recipe, chunks))
    setting = "data.chatTemplate" if recipe.data.traits.has_template else "data.tokenizer.documentEnd"
    for token, spelled in splits.stop_tokens.items():
        distances = _distances_to(token, boxes, recipe)
        is_alike = distances <= ALIKE * distances.median()
        is_alike[[*splits.stop_tokens, splits.end_of_sequence]] = False  # at which a server stops as well
        if count := int(is_alike.sum()):
            message = (
                f"answers end in {spelled}, which the base model never trained: its output row is like those "
                f"of {count:,} other tokens, and LoRA freezes them, so the model cannot learn to stop; start "
                f"from the instruct model, set peft.method to none, or use {setting} to end answers in the "
                "base's own end-of-sequence token"
            )
            if warn is None:
                raise bad_data(message)
            warn(message)


def _output_rows(recipe: Recipe, chunks: list[DistributedDataParallel]) -> Iterator[tuple[int, Tensor]]:
    """This rank's rows of the output layer, in boxes, each after its first token."""
    key = "embedding.word_embeddings.weight" if recipe.model.tied_embeddings else "output_layer.weight"
    for shard in (shard for weight in base_weights(chunks) for shard in weight.shards):
        if shard.key == key and is_main_replica(shard.replica_id):
            first = shard.global_offset[0]
            rows = shard.data[: max(0, recipe.model.vocab_size - first)]  # without the padding
            yield from (
                (first + at, rows[at : at + _ROWS_AT_ONCE]) for at in range(0, len(rows), _ROWS_AT_ONCE)
            )


@torch.no_grad()
def _distances_to(token: int, boxes: list[tuple[int, Tensor]], recipe: Recipe) -> Tensor:
    device = torch.cuda.current_device()
    row = torch.zeros(recipe.model.hidden_size, device=device)
    distances = torch.zeros(recipe.model.vocab_size, device=device)
    for first, rows in boxes:
        if first <= token < first + len(rows):
            row += rows[token - first]
    dist.all_reduce(row)
    for first, rows in boxes:
        distances[first : first + len(rows)] = (rows - row).norm(dim=1)
    dist.all_reduce(distances)
    return distances
