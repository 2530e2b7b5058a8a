"""The options, and the error, that the commands share."""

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
    """The error that the command prints, and exits 1 for. It names the file or field, and a fix."""


@dataclass(frozen=True)
class ClusterTarget:
    """The cluster and namespace that a command is about, by kubectl's options."""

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


class OutputFormat(StrEnum):
    """The values of `--output`."""

    TABLE = "table"
    JSON = "json"


Output = Annotated[OutputFormat, typer.Option("--output", "-o", help="How to print it.")]
