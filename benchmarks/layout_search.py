"""`parallelism.auto` beside NVIDIA's layouts and beside trying every layout, and the time that it takes.

Run it as `python benchmarks/layout_search.py`. All step times are predictions.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from random import Random

from published import InexpressibleError, rows
from published_times import admitted_recipe

from kubetron.planning.prepare import prepare_launch
from kubetron.planning.search.layout import summary
from kubetron.planning.time import estimate_step
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import Basis, find_basis
from kubetron.recipe.schema.spec import Recipe

OWNER = Owner(name="search", namespace="benchmark", uid="search")
AUTO = {"parallelism": {"auto": True}}
ON_H100 = {"resources": {"device": "H100"}}
MODELS = {"llama3_70b": "LLAMA3_70B", "llama31_405b": "LLAMA3.1_405B", "deepseek_v3": "DeepSeekV3"}
# A preset, and its global batch on 16,384 GPUs.
LARGEST = [("llama3_70b", 4096), ("llama31_405b", 2048), ("deepseek_v3", 16_384)]
SIZES = ("tensor", "pipeline", "virtualPipeline", "context", "expert", "expertTensor")


def planned(spec: Json, basis: Basis | None = None, labels: list[dict[str, str]] | None = None) -> Recipe:
    return prepare_launch(OWNER, spec, basis or find_basis(spec, {}), node_labels=labels or ()).recipe


def show(name: str, theirs: Recipe, ours: Recipe) -> float:
    ratio = estimate_step(theirs).seconds / estimate_step(ours).seconds
    print(f"{name}: {ratio:.2f}x\n  NVIDIA  {summary(theirs)}\n  auto    {summary(ours)}", flush=True)
    return ratio


def report_presets() -> None:
    print("The step of NVIDIA's recipe over that of auto, on H100s")
    for preset in MODELS:
        spec = {"preset": preset} | ON_H100
        show(preset, planned(spec), planned(spec | AUTO))


def report_published() -> None:
    """The tables give neither the split nor what is recomputed, so the search picks those for both sides."""
    print("The same for the newest of Megatron-Bridge's published runs on each GPU")
    newest = {}
    for row in rows():
        model = re.sub(r" \(.*", "", row["model"])
        if row["group"] == "bridge" and row["task"] == "pretrain" and model in MODELS.values():
            try:
                newest[model, row["gpu"]] = row, admitted_recipe(row)
            except InexpressibleError:
                continue
    for (model, gpu), (row, recipe) in sorted(newest.items()):
        given = recipe.to_json()
        basis = Basis(preset=merge(given, {"checks": {"memory": "warn"}}), profile={})
        pins = {"parallelism": {name: given["parallelism"][name] for name in SIZES}}
        pins["training"] = {"microBatchSize": recipe.training.micro_batch_size}
        name = f"{model} on {row['gpus']} {gpu} in {row['precision']}{' with FSDP' * recipe.parallelism.fsdp}"
        show(f"{name} ({row['id']})", planned(merge(pins, AUTO), basis), planned(AUTO, basis))


def report_time() -> None:
    print("Processor time to admit a recipe on 16,384 H100s")
    for preset, batch in LARGEST:
        spec = merge({"preset": preset, "training": {"globalBatchSize": batch}} | ON_H100, AUTO)
        started = time.process_time()
        recipe = planned(merge(spec, {"resources": {"nodes": 2048}}))
        print(f"{preset}: {time.process_time() - started:.2f} s for {summary(recipe)}", flush=True)


def report_optimum(seeds: int) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.layouts import h100, least_seconds, small_case

    ratios, missed, searching, trying = [], 0, 0.0, 0.0
    for seed in range(1000, 1000 + seeds):
        spec, mib = small_case(Random(seed))
        started = time.process_time()
        least = least_seconds(spec, mib)
        if least is None:
            continue
        middle = time.process_time()
        try:
            ratios.append(estimate_step(planned(spec, labels=h100(mib))).seconds / least)
        except RecipeError:
            missed += 1
        trying, searching = trying + middle - started, searching + time.process_time() - middle
    equal = sum(abs(ratio - 1) < 1e-9 for ratio in ratios)
    print(
        f"{len(ratios) + missed} of {seeds} small runs have a layout that fits: {missed} refused,"
        f" {equal} given the fastest, the worst {max(ratios):.4f}x;"
        f" the search takes {searching / trying:.2f}x the time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["nvidia", "time", "optimum"])
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.only in (None, "nvidia"):
        report_presets()
        report_published()
    if arguments.only in (None, "time"):
        report_time()
    if arguments.only in (None, "optimum"):
        report_optimum(arguments.seeds)


if __name__ == "__main__":
    main()
