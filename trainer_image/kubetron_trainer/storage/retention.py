"""Which checkpoints a run keeps, and the pruning of the others."""

from pathlib import Path

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.storage.checkpoint_store import CheckpointStore


def prune(store: CheckpointStore, generation: int, step: int, recipe: Recipe) -> None:
    """Removes what the recipe does not keep, up to this writer's checkpoint at `step`. Later ones stay."""
    settings = recipe.checkpoint
    if settings.keep_last == "all":
        return
    intact = {checkpoint.path for checkpoint in store.intact()}
    best: set[Path] = set().union(*store.best(settings.monitor, settings.keep_best).values())
    kept = 0
    for its_step, its_generation, path in store.folders():
        if (its_step, its_generation) > (step, generation):
            continue
        if kept < settings.keep_last and path in intact:
            kept += 1
        elif kept and path not in best:
            store.remove(path, generation)
