"""Adaptive gradient clipping. This file can be pasted into any project.

After arXiv 2102.06171, but per tensor where the paper works per output row.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def clip_(weights: Iterable[Tensor], clip: float = 0.01, eps: float = 1e-3) -> None:
    """Hold each gradient's norm to clip * (its weight's norm + eps).

    Call it once a step, after the last backward(). A hook would clip each micro-batch apart.
    """
    for weight in weights:
        if weight.grad is not None:
            limit, norm = clip * (weight.norm() + eps), weight.grad.norm()
            weight.grad.mul_(torch.where(norm > limit, limit / (norm + 1e-6), 1.0))
