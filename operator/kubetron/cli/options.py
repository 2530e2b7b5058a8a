"""The options, completers and error that the commands share.

The one error that the command prints, and exits 1 for.

Which cluster and namespace a command is about, by kubectl's options.

The arguments and options that several commands share.

What the Tab key offers. A shell calls these, so they answer quickly and never complain.
"""

from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

import typer

Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: that of the context.")
]
Context = Annotated[
    str | None, typer.Option("--context", metavar="NAME", help="One of the kubeconfig's contexts.")
]
Kubeconfig = Annotated[
    Path | None, typer.Option("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, or ~/.kube/config.")
]

FILE_HELP = "A TrainingRecipe, perhaps beside its TrainingProfile; - is standard input."
File = Annotated[str, typer.Argument(metavar="FILE", help=FILE_HELP)]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Override a field of the spec.")
]
RecipeNamespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Where it will be applied.")
]


class UsageError(Exception):
    """Its message names the file or field, and a fix."""


@dataclass(frozen=True)
class Target:
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    @classmethod
    def of(cls, invocation: typer.Context) -> Self:
        """As with kubectl, the options may stand before the command's name or after it."""
        given = {**invocation.find_root().params, **{k: v for k, v in invocation.params.items() if v}}
        return cls(**{field.name: str(given[field.name]) for field in fields(cls) if given.get(field.name)})

    @property
    def words(self) -> list[str]:
        """The options that say the same to another command."""
        chosen = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [word for name, value in chosen if value for word in (f"--{name}", value)]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print it.")]


def complete_presets() -> list[str]:
    from kubetron.recipe.presets import names

    return list(names())
