"""`kubetron plan`: the dry run."""

import json

from kubetron.cli.options import File, Format, Output, Overrides


def plan(file: File, overrides: Overrides = None, output: Output = Format.TABLE) -> None:
    """Show what a recipe amounts to, without running it."""
    from rich.console import Console

    from kubetron.cli.launches import check_one
    from kubetron.cli.tables import plan_view
    from kubetron.planning.plan import make_plan

    launch = check_one(file, overrides or [])
    planned = make_plan(launch.recipe)
    if output is Format.JSON:
        print(
            json.dumps(
                planned.to_json() | {"warnings": launch.warnings, "spec": launch.recipe.to_json()}, indent=2
            )
        )
    else:
        Console().print(plan_view(launch, planned))
