"""Add a step's metrics up over its micro-batches and ranks."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from . import ranks
from .errors import UserError

Metrics = dict[str, Tensor]


class Tally:
    """A scalar is a share of the batch's value, and shares are summed. A vector holds a value per
    row or token, and those are averaged. Either way, how the batch was cut does not matter.
    """

    def __init__(self) -> None:
        self.parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, loss: Tensor, metrics: Metrics) -> None:
        for name, value in ({"loss": loss} | metrics).items():
            self.parts[name].append(value.detach().float())

    def read(self, grad_norm: Tensor | None = None) -> dict[str, float]:
        """The one place where a training step waits for the device."""
        if grad_norm is not None:
            self.parts["grad_norm"] = [ranks.whole(grad_norm).float()[None]]
        flat = [torch.cat([part.flatten() for part in parts]) for parts in self.parts.values()]
        on_host = torch.cat(flat).cpu().double().split([len(values) for values in flat])
        mine = {
            name: values.numpy()
            if name.startswith("median")
            else (values.sum().item(), len(values))
            for name, values in zip(self.parts, on_host, strict=True)
        }
        everyone, metrics = ranks.gather(mine), {}
        for name, parts in self.parts.items():
            found = [theirs[name] for theirs in everyone]
            if name.startswith("median"):
                metrics[name] = float(np.quantile(np.concatenate(found), 0.5, method="lower"))
            else:
                total, count = np.sum(found, axis=0).tolist()
                metrics[name] = total / count if parts[0].ndim else total
        if "perplexity" in metrics:  # it was added up as its logarithm
            metrics["perplexity"] = math.exp(min(metrics["perplexity"], 700))
        return metrics

    def checked(self, step: int, grad_norm: Tensor) -> dict[str, float]:
        """The step's metrics. Call it before the optimiser's step, which it may forbid."""
        metrics = self.read(grad_norm)
        for name in ("loss", "grad_norm"):
            if not math.isfinite(metrics[name]):
                raise UserError(
                    f"step {step + 1}: {name} is {metrics[name]}, so the run stops with that "
                    "step not applied; try a lower --lr, or --dtype float32"
                )
        return metrics
