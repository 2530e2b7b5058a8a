"""`kubetron new`: a starter recipe."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from kubetron.cli.options import Overrides, UsageError


class Task(StrEnum):
    """The values of `--task`."""

    PRETRAIN = "pretrain"
    FINETUNE = "finetune"


def _complete_presets() -> list[str]:
    from kubetron.recipe.presets import names

    return list(names())


def new(
    preset: Annotated[
        str | None,
        typer.Argument(metavar="PRESET", help="One of `kubetron presets`.", autocompletion=_complete_presets),
    ] = None,
    from_hf: Annotated[
        str | None, typer.Option(metavar="ID", help="A hub id or a folder, whose model is to be tuned.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="That id's branch, tag or commit.")
    ] = None,
    task: Annotated[Task | None, typer.Option(help="With PRESET. Default: pretrain.")] = None,
    overrides: Overrides = None,
) -> None:
    """Print a commented recipe to start from."""
    from kubetron.cli.inputs import starters
    from kubetron.cli.inputs.overrides import combine_overrides

    changes = combine_overrides(overrides or [])
    if preset and not (from_hf or revision):
        text = starters.for_preset(preset, is_tuned=task is Task.FINETUNE)
    elif from_hf and not (preset or task):
        text = starters.for_hugging_face(from_hf, revision)
    else:
        raise UsageError("give either PRESET, perhaps with --task, or --from-hf ID, perhaps with --revision")
    text = starters.with_changes(text, changes)
    print(text, end="")
    for problem in starters.problems_in(text):
        print(f"still to mend: {problem}", file=sys.stderr)
