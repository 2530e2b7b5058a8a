"""Which cluster and namespace a command is about, by kubectl's options."""

from dataclasses import dataclass, fields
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
