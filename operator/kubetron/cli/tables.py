"""What `presets` and `plan` show a person."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.cli.memory_bars import memory_bars, memory_summary
from kubetron.cli.speed_view import speed_facts, speed_tables
from kubetron.planning.parameters import adapter_parameters
from kubetron.planning.plan import Plan, Stage
from kubetron.planning.storage import GIB
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch


def short(count: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return f"{count:g}"


def presets_table(presets: list[Json]) -> Table:
    table = _table("Name", "Parameters", "Nodes", "Layout", "Variant")
    for preset in presets:
        nodes = f"{preset['nodes']} x {preset['devicesPerNode']}"
        tuned = ", ".join(name for name in preset["variants"] if name != "default")
        table.add_row(preset["name"], short(preset["parameters"]), nodes, preset["layout"], tuned)
    return table


def plan_view(launch: Launch, plan: Plan) -> RenderableType:
    recipe = launch.recipe
    model, resources, training = recipe.model, recipe.resources, recipe.training
    peft, length = recipe.peft, f"{training.steps:,} steps, {short(plan.tokens)} tokens"
    adapter = f"LoRA of rank {peft.rank} on {', '.join(peft.targets or ())}"
    facts = {
        "Recipe": launch.owner.name + (f", from {recipe.preset}" if recipe.preset else ""),
        "Model": f"{plan.parameters:,} parameters, {model.layers} layers of width {model.hidden_size}",
        **({"Adapter": f"{adapter}: {adapter_parameters(recipe):,} parameters"} if peft.is_on else {}),
        "Devices": f"{resources.nodes} x {resources.devices_per_node} = {plan.devices} {resources.device}",
        "Layout": plan.layout + ", chosen by parallelism.auto" * recipe.parallelism.auto,
        "Step": f"{plan.microbatches} microbatches x {training.micro_batch_size} x dp{plan.data_parallel}"
        f" = {training.global_batch_size} sequences, {short(plan.tokens_per_step)} tokens",
        "Run": f"{f'{training.epochs:g} epochs' if training.epochs else length} of {recipe.data.format} data",
        "Checkpoint": f"{plan.checkpoint_bytes / GIB:,.2f} GiB",
        "Memory": memory_summary(plan),
        **speed_facts(recipe, plan),
    }
    summary = Table.grid(padding=(0, 2))
    for name, fact in facts.items():
        summary.add_row(Text(name, "bold"), Text(fact))
    stages = _table("Pipeline rank", "Holds", "Parameters on a device")
    for rank, stage in enumerate(plan.stages):
        stages.add_row(str(rank), _contents(stage), f"{stage.parameters:,}")
    return Group(summary, "", stages, "", memory_bars(plan), *speed_tables(recipe, plan))


def _contents(stage: Stage) -> str:
    layers = f"{' + '.join(map(str, stage.layers))} layers"
    return ", ".join(
        ["embedding"] * stage.embedding + [layers] + ["MTP"] * stage.mtp_layers + ["loss"] * stage.loss
    )


def _table(*columns: str) -> Table:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    return table
