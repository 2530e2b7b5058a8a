"""Which recipe trained which steps.

Each checkpoint's marker has the spec that trained it, and the changes that led there. So the record goes
back with the weights when a checkpoint is passed over. `history.json` repeats it for people, and keeps the
spec of those checkpoints whose marker has none.
"""

from contextlib import suppress

from pydantic import Field

from kubetron.recipe.base import Json
from kubetron.recipe.continuation import changes_since, listed, recorded_spec, with_decay
from kubetron.recipe.launch import Launch, spec_in
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, VersionedRecord, now
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import HistoryEntry, TrainState, UpdateCount


class RunHistory(VersionedRecord):
    """`history.json`."""

    entries: list[HistoryEntry] = Field([])
    earlier_recipe: Json | None = None
    """The spec of the checkpoints that release 0.1.0 saved here, which was in `recipe.yaml` alone."""


def trained_spec(checkpoint: CommittedCheckpoint) -> Json:
    """The spec that trained a checkpoint, as `recorded_spec` gives it."""
    state, run_dir = checkpoint.state, RunDir(checkpoint.path.parents[1])
    try:
        spec = state.recipe or _corrected(_earlier_recipe(run_dir), state)
        return recorded_spec(Recipe.model_validate(spec))
    except (OSError, RecordError, ValueError, LookupError) as error:
        earlier = run_dir.history if isinstance(error, RecordError) else run_dir.recipe
        source = checkpoint.path if state.recipe else earlier
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{source} is unreadable or of a newer Kubetron, and has the recipe of step {state.step}; "
            "restore it, or use a newer trainer",
        ) from None


def state_of(checkpoint: CommittedCheckpoint) -> TrainState:
    """A checkpoint's state, with its spec in it whichever release saved it."""
    return checkpoint.state.model_copy(update={"recipe": trained_spec(checkpoint)})


def kept_decay(done: TrainState) -> int | None:
    """The step at which the decay so far ends. A constant schedule has none to keep."""
    return done.decay_steps if done.recipe and done.recipe["schedule"]["type"] != "constant" else None


def recipe_after(done: TrainState, launch: Launch) -> Recipe:
    """The launch's recipe, as it goes on from `done`: that decay holds, unless the user has set another."""
    recipe, decay_steps = launch.recipe, kept_decay(done)
    if decay_steps and decay_steps < recipe.schedule.decay_steps and not launch.sets_decay:
        return with_decay(recipe, decay_steps, done.recipe)
    return recipe


def with_recipe(state: TrainState, done: TrainState, launch: Launch) -> TrainState:
    """`state`, with the launch on record as what trains its next steps. `done` has the record so far."""
    recipe, name, entries = recipe_after(done, launch), launch.owner.name, done.history
    changes = changes_since(done.recipe, recipe) if done.recipe else []
    if changes or not entries or entries[-1].name != name:
        entries = [*entries, HistoryEntry(first_step=state.step + 1, name=name, time=now(), changes=changes)]
    if any(change.is_in("training.precision") for change in changes):  # fp16 may skip all that is left
        state = state.model_copy(update={"updates": UpdateCount()})
    return state.model_copy(update={"recipe": recorded_spec(recipe), "history": entries})


def describe_continuation(done: TrainState, launch: Launch, steps: int) -> str:
    """What the user is told first when a new run finds checkpoints in its folder."""
    author = f"an earlier run{f' of {done.history[-1].name}' if done.history else ''}"
    if steps == done.step:
        return f"no step is made: {author} has trained all {steps} steps, with the same settings"
    changes = listed(changes_since(done.recipe, recipe_after(done, launch)))
    return f"goes on from step {done.step} of {author}: {changes or 'nothing differs'}"


def write_history(run_dir: RunDir, state: TrainState) -> None:
    """Writes `history.json`. Call it before `recipe.yaml` is replaced."""
    earlier = None
    with suppress(FileNotFoundError, RecordError, ValueError):  # then those checkpoints are refused by name
        if any(not found.state.recipe for found in run_dir.checkpoints.intact()):
            earlier = recorded_spec(Recipe.model_validate(_earlier_recipe(run_dir)))
    history = RunHistory(entries=state.history, earlier_recipe=earlier)
    write_atomically(run_dir.history, history.model_dump_json(indent=2, exclude_none=True) + "\n")


def _earlier_recipe(run_dir: RunDir) -> Json:
    with suppress(FileNotFoundError):
        if spec := read_record(RunHistory, run_dir.history).earlier_recipe:
            return spec
    return spec_in(run_dir.path)


def _corrected(spec: Json, state: TrainState) -> Json:
    """Release 0.1.0 wrote even a refused recipe to `recipe.yaml`, so what the marker knows comes first."""
    recipe = Recipe.model_validate(spec)
    megatron = recipe.megatron.to_json()
    for name in recipe.megatron.architecture():
        del megatron["transformer"][name]
    megatron["transformer"] |= state.architecture
    peft = recipe.peft.to_json()
    if recipe.peft.fingerprint() != (adapter := state.adapter or {"method": "none"}):
        peft |= adapter
    return spec | {"initFrom": state.origin, "peft": peft, "megatron": megatron}
