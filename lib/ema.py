"""An exponential moving average of weights. This file can be pasted into any project."""

from collections.abc import Mapping

import torch
from torch import Tensor


class EMA:
    """`shadow` follows `weights`, a mapping such as dict(model.named_parameters()).

    It starts as a copy, which dominates it for about 1 / (1 - decay) steps. With `debias`, as in
    Adam, that copy counts for nothing: the shadow is an average of the trained weights alone.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], decay: float = 0.999, debias: bool = False
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError("decay must be between 0 and 1")
        self.weights, self.decay = weights, decay
        self.debias, self.updates = debias, 0
        # In bfloat16, a thousandth of a small difference rounds to nothing: it would never move.
        self.shadow = {name: w.detach().to(torch.float32, copy=True) for name, w in weights.items()}

    @torch.no_grad()
    def update(self) -> None:
        """shadow = decay * shadow + (1 - decay) * weight. Call it after each optimiser step."""
        self.updates += 1
        share = 1 - self.decay
        if self.debias:
            share = share / (1 - self.decay**self.updates) if share else 1 / self.updates
        for name, shadow in self.shadow.items():
            shadow.lerp_(self.weights[name].float(), share)
