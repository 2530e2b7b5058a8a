"""The planner's step time against published runs, with each model left out of the fit in turn."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import mean, median
from typing import NamedTuple

from fit_time import Fit
from published import recipe_of, spec_of
from published_times import Run, runs_from_tflops, timed_runs

from kubetron.parallelism.grid import Grid
from kubetron.planning.time import estimate_step, mfu
from kubetron.recipe.merge import merge

TARGET = 0.10
SWITCHES = ("tensorOverlap", "gradReduceInFp32", "overlapGradReduce", "overlapParamGather")
# What one_gpu.py measured, as docs/benchmarks.md records it.
OWN_TOKENS_A_SECOND = 60_034
OWN_RUN = {
    "preset": "llama32_1b",
    "resources": {"device": "H200", "devicesPerNode": 1},
    "training": {"kernels": "torch", "sequenceLength": 4096, "microBatchSize": 2, "globalBatchSize": 16},
}


class Errors(NamedTuple):
    """Of the time, relative to the published one."""

    run: Run
    left_out: float
    shipped: float
    baseline: float
    as_stated: float
    """Left out, with the recipe's defaults for whatever the row's columns do not state."""


def errors_of(runs: Sequence[Run]) -> list[Errors]:
    fit, found = Fit(runs), []
    for model in dict.fromkeys(run.model for run in runs):
        own, others = [run for run in runs if run.model == model], [run for run in runs if run.model != model]
        costs, plain = fit.solve(without=model), [as_stated(run) for run in own]
        for run, tuned, stated in zip(own, fit.predict(costs, own), fit.predict(costs, plain), strict=True):
            baseline = usual_mfu_error(run, others)
            found.append(Errors(run, tuned / run.seconds - 1, error(run), baseline, stated / run.seconds - 1))
    return found


def as_stated(run: Run, switches: Sequence[str] = ()) -> Run:
    """Of all that is assumed about the run, only these fields of `communication` stay."""
    assumed = run.recipe.communication.to_json()
    spec = merge(spec_of(run.row), {"communication": {name: assumed[name] for name in switches}})
    return Run(run.row, recipe_of(spec), run.seconds)


def error(run: Run) -> float:
    return estimate_step(run.recipe).seconds / run.seconds - 1


def usual_mfu_error(run: Run, others: Sequence[Run]) -> float:
    """The rule of thumb: the median MFU of other models of its kind, at its precision and on its GPU."""

    def likeness(other: Run) -> tuple[bool, ...]:
        in_fp8 = [each.recipe.training.precision == "fp8" for each in (run, other)]
        return other.is_dense == run.is_dense, in_fp8[0] == in_fp8[1], other.gpu == run.gpu

    best = max(map(likeness, others))
    usual = median(mfu(each.recipe, each.gpu, each.seconds) for each in others if likeness(each) == best)
    return mfu(run.recipe, run.gpu, run.seconds) / usual - 1


def era(run: Run) -> str:
    """With this release came one CUDA graph for a step and fused experts, and about a third more speed."""
    is_late = run.row["framework"] == "megatron-bridge" and run.row["release"] >= "26.06"
    return "Bridge 26.06 and later" if is_late else "earlier"


def size(errors: Iterable[float]) -> float:
    return float(mean(map(abs, errors)))


def print_table(title: str, found: Sequence[Errors], *keys: Callable[[Run], str]) -> None:
    print(f"\n{title:24} rows  left out  its bias its worst   shipped usual MFU as stated  its bias")
    for key in (*keys, lambda _: "all"):
        groups = defaultdict(list)
        for errors in found:
            groups[key(errors.run)].append(errors)
        for name, group in sorted(groups.items()):
            _, left_out, shipped, baseline, stated = zip(*group, strict=True)
            print(
                f"{name:24}{len(group):5}{size(left_out):10.1%}{mean(left_out):+10.1%}"
                f"{max(left_out, key=abs):+10.1%}{size(shipped):10.1%}{size(baseline):10.1%}"
                f"{size(stated):10.1%}{mean(stated):+10.1%}"
            )
    models = {errors.run.model for errors in found}
    each = [size(errors.left_out for errors in found if errors.run.model == model) for model in models]
    print(f"{'mean of the models':24}{len(each):5}{mean(each):10.1%}")


def print_checks(found: Sequence[Errors]) -> None:
    theirs = {
        errors.run.row["id"]: float(stated[1]) / 1000 / errors.run.seconds - 1
        for errors in found
        if (stated := re.search(r"SimuMax predicts ([\d.]+) ms", errors.run.row["notes"]))
    }
    ours = [errors for errors in found if errors.run.row["id"] in theirs]
    print(
        f"\nOn SimuMax's {len(ours)} runs: left out {size(errors.left_out for errors in ours):.1%}, "
        f"shipped {size(errors.shipped for errors in ours):.1%}, SimuMax {size(theirs.values()):.1%}"
    )
    print("\nDense, shipped, as stated and then with one assumed switch after another:")
    for count in (0, 1, 2, len(SWITCHES)):
        plain = [error(as_stated(errors.run, SWITCHES[:count])) for errors in found if errors.run.is_dense]
        print(f"{size(plain):6.1%}, bias {mean(plain):+6.1%}  {' '.join(SWITCHES[:count])}")
    print("\nIn no fit:")
    converted = defaultdict(list)
    for run in runs_from_tflops():
        converted[run.row["group"]].append(error(run))
    for group, errors in converted.items():
        each = " ".join(f"{one:+.0%}" for one in errors)
        print(f"{group:24}{len(errors):5}{size(errors):10.1%}  from TFLOP/s: {each}")
    own = OWN_TOKENS_A_SECOND / estimate_step(recipe_of(OWN_RUN)).tokens_per_second - 1
    print(f"{'Kubetron on an H200':24}{1:5}{own:+10.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="list each row's error, and the rows left out")
    lists_rows = parser.parse_args().rows
    runs, unused = timed_runs()
    for reason, names in sorted(unused.items()):
        print(f"{len(names):4} not used: {reason}" + f": {' '.join(names)}" * lists_rows)
    found = errors_of(runs)
    for run, left_out, shipped, *_ in found if lists_rows else ():
        described = (
            f"{run.row['id']:28}{run.model:14}{run.gpu:6}{run.row['precision']:7}{Grid.of(run.recipe)!s:32}"
        )
        print(f"{described}{run.seconds:8.3f} s, left out {left_out:+7.1%}, shipped {shipped:+7.1%}")
    dense = [errors for errors in found if errors.run.is_dense]
    print_table("Dense", dense, lambda run: run.model, lambda run: run.gpu, lambda run: run.row["task"])
    sparse = [errors for errors in found if not errors.run.is_dense]
    print_table("With experts", sparse, lambda run: run.model, era)
    print_checks(found)
    sys.exit(any(size(errors.left_out for errors in kind) > TARGET for kind in (dense, sparse)))


if __name__ == "__main__":
    main()
