"""Fits the step-time constants to the published runs, and writes them where the planner reads them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from published_times import Run, timed_runs
from scipy.optimize import least_squares

from kubetron.planning.hardware import GPUS
from kubetron.planning.time import estimate_step
from kubetron.planning.time.constants import SHARED, Constants, constants_from

type Vector = NDArray[np.float64]
type Fitted = dict[str, dict[str, float]]

FITTED = Path(str(files("kubetron.planning.time") / "fitted.json"))
FITTED_GPUS = ("A100", "H100", "B200", "GB200", "GB300")
FOR_EACH_GPU = ("product_efficiency", "fp8_efficiency", "attention_efficiency")
FOR_EXPERTS = ("expert_seconds", "dispatch_efficiency", "routing_seconds")
START = asdict(Constants())
UNKNOWNS = [
    (gpu, name) for gpu in FITTED_GPUS for name in FOR_EACH_GPU if (gpu, name) != ("A100", "fp8_efficiency")
]
UNKNOWNS += [(SHARED, name) for name in START if name not in FOR_EACH_GPU]

NOISE = 0.04  # of a published time; an error beyond it counts linearly, not by its square
# How far a cost may lie from its starting value, as standard deviations of its logarithm.
DOUBT = 0.25
DOUBT_OF_A_TIME = 0.75
DOUBT_OF_A_CLOCK = 0.1  # shared by one GPU's efficiencies
DOUBT_BETWEEN_SIBLINGS = 0.05  # of one efficiency, between GPUs of one architecture
ROUNDS = 4


def prior_covariance() -> Vector:
    """Where few runs say how a GPU does at one thing, its siblings and its other efficiencies stand in."""

    def between(one: tuple[str, str], other: tuple[str, str]) -> float:
        (gpu, name), (other_gpu, other_name) = one, other
        if SHARED in (gpu, other_gpu):
            return (one == other) * (DOUBT if name.endswith("efficiency") else DOUBT_OF_A_TIME) ** 2
        are_siblings = gpu == other_gpu or (GPUS[gpu].is_blackwell and GPUS[other_gpu].is_blackwell)
        own = DOUBT_BETWEEN_SIBLINGS * (3 if name == "attention_efficiency" else 1)
        shared = are_siblings * (name == other_name) * DOUBT**2 + (gpu == other_gpu) * DOUBT_OF_A_CLOCK**2
        return shared + (one == other) * own**2

    return np.array([[between(one, other) for other in UNKNOWNS] for one in UNKNOWNS])


class Fit:
    """Each unknown is a cost, relative to its starting value: the inverse of an efficiency, or a time.

    A step's time is piecewise linear in those. So each run is reduced to its slopes, once a round, and
    fitting any subset of the runs is then a small problem in numpy alone.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.measured = runs, np.array([run.seconds for run in runs])
        self.is_efficiency = np.array([name.endswith("efficiency") for _, name in UNKNOWNS])
        self.start = np.array([START[name] for _, name in UNKNOWNS])
        self.around = np.ones(len(UNKNOWNS))
        for _ in range(ROUNDS):
            self._linearize(self.around)
            self.around = self.solve()

    def constants(self, costs: Vector) -> Fitted:
        fitted: Fitted = {}
        for (owner, name), value in zip(
            UNKNOWNS, self.start * costs ** (1 - 2 * self.is_efficiency), strict=True
        ):
            fitted.setdefault(owner, {})[name] = float(value)
        return fitted

    def predict(self, costs: Vector, runs: Sequence[Run]) -> Vector:
        fitted = self.constants(costs)
        by_gpu = {gpu: constants_from(fitted, gpu) for gpu in FITTED_GPUS}
        return np.array([estimate_step(run.recipe, constants=by_gpu[run.gpu]).seconds for run in runs])

    def solve(self, without: str = "") -> Vector:
        """Dense runs come first and alone, since those with experts are the noisier."""
        costs = np.ones(len(UNKNOWNS))
        for is_dense in (True, False):
            chosen = [
                at for at, run in enumerate(self.runs) if run.is_dense == is_dense and run.model != without
            ]
            free = np.array([(name in FOR_EXPERTS) != is_dense for _, name in UNKNOWNS])
            costs[free] = self._best(costs, free, chosen)
        return costs

    def _linearize(self, costs: Vector) -> None:
        times = self.predict(costs, self.runs)
        self.slopes = np.zeros((len(self.runs), len(costs)))
        for index, (owner, name) in enumerate(UNKNOWNS):
            touched = [
                at
                for at, run in enumerate(self.runs)
                if owner in (SHARED, run.gpu) and not (run.is_dense and name in FOR_EXPERTS)
            ]
            nudge = 0.1 * costs * (np.arange(len(costs)) == index)
            nudged = self.predict(costs + nudge, [self.runs[at] for at in touched])
            self.slopes[touched, index] = (nudged - times[touched]) / nudge[index]
        self.offsets = times - self.slopes @ costs

    def _best(self, costs: Vector, free: NDArray[np.bool_], chosen: list[int]) -> Vector:
        # A source that repeats one model on one GPU, at many sizes or releases, says less with each row.
        kinds = [(run.model, run.gpu, run.row["group"]) for run in (self.runs[at] for at in chosen)]
        weights = np.array([count**-0.25 for count in map(Counter(kinds).get, kinds)])
        slopes, measured = self.slopes[chosen], self.measured[chosen]
        fixed = self.offsets[chosen] + slopes[:, ~free] @ costs[~free]
        whitening = np.linalg.inv(np.linalg.cholesky(prior_covariance()[np.ix_(free, free)]))

        def residuals(guess: Vector) -> Vector:
            errors = ((fixed + slopes[:, free] @ guess) / measured - 1) / NOISE
            robust = np.sign(errors) * np.sqrt(2 * (np.sqrt(1 + errors**2) - 1))
            return np.concatenate([weights * robust, whitening @ np.log(guess)])

        least = np.where(self.is_efficiency, self.start, 0.05)[free]  # no efficiency exceeds 1
        return np.asarray(least_squares(residuals, costs[free], bounds=(least, np.inf)).x)


def main() -> None:
    fit = Fit(timed_runs()[0])
    fitted = fit.constants(fit.around)
    rounded = {
        owner: {name: float(f"{x:.3g}") for name, x in values.items()} for owner, values in fitted.items()
    }
    FITTED.write_text(text := json.dumps(rounded, indent=2) + "\n")
    print(f"{text}written to {FITTED}")


if __name__ == "__main__":
    main()
