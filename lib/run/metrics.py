"""A step's metrics, combined over its micro-batches and ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..errors import UserError

REDUCTIONS: dict[str, Callable[[np.ndarray], float]] = {
    "sum": np.sum,
    "mean": np.mean,
    "median": lambda values: np.quantile(values, 0.5, method="lower"),
    "exp_mean": lambda values: math.exp(min(values.mean(), 700)),
    "first": lambda values: values[0],
}
Values = Tensor | float | Sequence[float] | np.ndarray


class Metrics:
    """Each call adds values under some names. A name that gets no value is left out of the step."""

    def __init__(self) -> None:
        self.parts: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def add(self, reduction: str, named: dict[str, Values]) -> None:
        for name, values in named.items():
            if not isinstance(values, Tensor):
                values = torch.tensor(values, dtype=torch.float64)
            self.parts[name, reduction].append(ranks.full_tensor(values.detach()))

    def sum(self, **named: Values) -> None:
        """For counts, and for terms that are divided by a global count already, as the loss is."""
        self.add("sum", named)

    def mean(self, **named: Values) -> None:
        """Pass a value for each row or token, so that how the batch is cut does not matter."""
        self.add("mean", named)

    def median(self, **named: Values) -> None:
        self.add("median", named)

    def exp_mean(self, **named: Values) -> None:
        self.add("exp_mean", named)

    def set(self, **named: Values) -> None:
        """For a number that is the same on every rank."""
        self.add("first", named)

    def reduce(self) -> dict[str, float]:
        """The same result on every rank. This is where a step waits for the device."""
        mine = {}
        for (name, reduction), parts in self.parts.items():
            values = torch.cat([part.flatten().double() for part in parts]).cpu().numpy()
            if reduction == "mean" and parts[0].ndim == 0:
                values = values[~np.isnan(values)]  # the .mean() of an empty micro-batch
            mine[name, reduction] = values
        everyone, results = ranks.gather(mine), {}
        for name, reduction in dict.fromkeys(key for theirs in everyone for key in theirs):
            values = np.concatenate([theirs.get((name, reduction), []) for theirs in everyone])
            if len(values):
                results[name] = float(REDUCTIONS[reduction](values))
        return results


class OnEveryRank(UserError):
    """An error that all ranks raise together, so that they can gather a sharded checkpoint."""


class Diverged(UserError):
    """The loss is not finite, so the weights that gave it are not worth a checkpoint."""


def check_finite(results: dict[str, float]) -> None:
    """Call it before the optimiser's step, so that a NaN never reaches the weights."""
    for name, error in (("loss", Diverged), ("grad_norm", OnEveryRank)):
        if not math.isfinite(results[name]):
            raise error(
                f"{name} is {results[name]}, so the run stops with that step not applied; "
                "try a lower --lr, or --dtype float32"
            )
