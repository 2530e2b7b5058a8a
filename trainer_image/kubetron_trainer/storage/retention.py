"""Which checkpoints a run keeps, and the pruning of the others."""

import shutil
from pathlib import Path

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.storage.checkpoint_store import CheckpointStore, CommittedCheckpoint, best_of
from kubetron_trainer.storage.copy_state import CopyState
from kubetron_trainer.storage.run_dir import RunDir

MOST_AWAITING_COPY = 4
_ROOM_LEFT = 2  # in checkpoints: for the next save, and for the logs and the export


def prune(store: CheckpointStore, generation: int, step: int, recipe: Recipe, healthy_step: int) -> None:
    """Removes what the recipe does not keep, up to this writer's checkpoint at `step`.

    The loss has vouched for the weights up to `healthy_step`, and the newest checkpoint of those stays.
    So does the last that diverged, until an attempt has saved in its place. Both count towards `keepLast`
    where they can, and so need no room of their own.
    """
    intact = list(store.intact())
    diverged = [found for found in intact if found.is_diverged]
    sound = [found for found in intact if not found.is_diverged]
    own = [found for found in sound if (found.step, found.generation) <= (step, generation)]
    trained = (found for found in own if not found.state.is_untrained)
    healthy = [found for found in trained if found.step <= healthy_step or found.is_healthy]
    if healthy and not healthy[0].is_healthy:
        store.note_health(healthy[0], generation)
    keep = recipe.checkpoint.keep_last
    if keep == "all":
        return
    since = max((found.generation for found in own), default=0)
    last_diverged = max(diverged, key=lambda found: (found.generation, found.step), default=None)
    extras = [last_diverged] if last_diverged and last_diverged.generation >= since else []
    if healthy and healthy[0] not in own[: max(1, keep - len(extras))]:
        extras.append(healthy[0])
    kept = {found.path for found in (*own[: max(1, keep - len(extras))], *extras)}
    kept |= _best(recipe, sound) | _best(recipe, healthy)
    kept |= _awaiting_copy(store, recipe, [found for found in own if found.path not in kept])

    spare = [found.path for found in (*own, *diverged)]
    if healthy:  # a damaged one may yet be restored, so it goes only for a later one that is healthy
        spare += [
            path
            for its_step, its_generation, path in store.folders()
            if (its_step, its_generation) < (healthy[0].step, healthy[0].generation)
        ]
    for path in sorted(set(spare) - kept):
        store.remove(path, generation)


def kept_copies(sound: list[CommittedCheckpoint], count: int, recipe: Recipe) -> list[CommittedCheckpoint]:
    """Of a copy's checkpoints, which come newest first: `count`, the newest healthy one, and the best."""
    healthy = [found for found in sound if found.is_healthy]
    kept = {found.path for found in (*sound[:count], *healthy[:1])} | _best(recipe, sound)
    return [found for found in sound if found.path in kept]


def _awaiting_copy(store: CheckpointStore, recipe: Recipe, spare: list[CommittedCheckpoint]) -> set[Path]:
    """A few that `checkpoint.copyTo` still lacks, while they leave the volume room for the next save."""
    if not (recipe.checkpoint.copy_to and spare):
        return set()
    state = CopyState.load(RunDir(store.path.parent), recipe.checkpoint.copy_to)
    waiting = [found for found in spare if found.path.name not in state.settled]
    waiting.sort(key=lambda found: found.path.name != state.copying)
    size = sum(spare[0].marker.files.values())
    room = shutil.disk_usage(store.path).free // max(1, size) + len(spare)  # in checkpoints, with none spared
    return {found.path for found in waiting[: max(0, min(MOST_AWAITING_COPY, room - _ROOM_LEFT))]}


def _best(recipe: Recipe, checkpoints: list[CommittedCheckpoint]) -> set[Path]:
    count = recipe.checkpoint.keep_best or int(recipe.export.source == "best")
    return set().union(*best_of(checkpoints, recipe.checkpoint.monitor, count).values())
