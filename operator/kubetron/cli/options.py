"""The arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


FILE_HELP = "A TrainingRecipe, perhaps beside its TrainingProfile; - is standard input."
File = Annotated[str, typer.Argument(metavar="FILE", help=FILE_HELP)]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Override a field of the spec.")
]
RecipeNamespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Where it will be applied.")
]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print it.")]
