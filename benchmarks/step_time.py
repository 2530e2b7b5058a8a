"""Kubetron's step time as a ratio to that of Megatron-LM's own loop, on one rank."""

import argparse
import random
import sys
import time
from statistics import median, quantiles

from megatron_loop import megatron_loop
from turns import kubetron_loop, recipe_of, warmed_up

TARGET = 1.02
FEWEST_ROUNDS = 8
# Each takes a few tenths of a second a step, and leaves room for both sides at once.
SPECS = {
    "cpu": {
        "model": {
            "layers": 4,
            "hiddenSize": 256,
            "ffnHiddenSize": 768,
            "attentionHeads": 8,
            "kvHeads": 2,
            "vocabSize": 2048,
        },
        "training": {"globalBatchSize": 4, "microBatchSize": 2, "sequenceLength": 192, "precision": "fp32"},
    },
    "gpu": {
        "model": {
            "layers": 8,
            "hiddenSize": 2048,
            "ffnHiddenSize": 8192,
            "attentionHeads": 32,
            "kvHeads": 8,
            "vocabSize": 32_000,
        },
        "training": {"globalBatchSize": 16, "microBatchSize": 2, "sequenceLength": 2048, "precision": "bf16"},
    },
}
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
COMPARED_STEPS = 4  # later ones drift apart where kernels are not deterministic


def describe(name: str, ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """Prints the median ratio of neighbouring turns, and returns its bootstrapped 95% interval."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    draw = random.Random(0).choices
    low, *_, high = quantiles((median(draw(ratios, k=len(ratios))) for _ in range(2000)), n=40)
    first, middle, third = quantiles(ratios)
    print(
        f"{name}: {median(ours):.4f} s against {median(theirs):.4f} s a step; ratio {middle:.3f} "
        f"(95% interval {low:.3f} to {high:.3f}; quartiles {first:.3f} and {third:.3f})"
    )
    return low, high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SPECS, default="cpu")
    parser.add_argument("--seconds", type=float, default=120, help="to measure for, after the warm-up")
    parser.add_argument("--steps", type=int, default=2, help="steps in a turn")
    parser.add_argument("--control", action="store_true", help="Kubetron against itself, to show the noise")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    recipe = recipe_of(SPECS[arguments.device] | {"resources": {"device": arguments.device}})
    with warmed_up(recipe, kubetron_loop, kubetron_loop if arguments.control else megatron_loop) as sides:
        rounds, end = 0, time.monotonic() + arguments.seconds
        while rounds < FEWEST_ROUNDS or time.monotonic() < end:
            for side in reversed(sides) if rounds % 2 else sides:
                side.take_turn(arguments.steps)
            rounds += 1
    ours, theirs = sides

    gaps = [abs(ours.losses[step] - theirs.losses[step]) for step in range(1, COMPARED_STEPS + 1)]
    if not all(gap <= LOSS_TOLERANCE[recipe.training.precision] for gap in gaps):
        sys.exit(f"the two loops did not train the same thing: their first losses differ by {gaps}")
    baseline = "itself" if arguments.control else "Megatron-LM"
    print(f"Kubetron against {baseline} on the {arguments.device}, over {rounds} rounds")
    print(f"the first {COMPARED_STEPS} losses differ by at most {max(gaps):.1e}")
    low, high = describe("wall time", ours.wall, theirs.wall)
    if arguments.device == "cpu":
        describe("processor time", ours.processor, theirs.processor)
    verdict = "met" if high <= TARGET else "missed" if low > TARGET else "undecided; raise --seconds"
    print(f"target of {TARGET}x in wall time: {verdict}")
    sys.exit(low > TARGET)


if __name__ == "__main__":
    main()
