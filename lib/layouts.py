"""Two ways to hand a model several sequences: padded rows, or one row that is a prefix tree.

Each gives the model's inputs and, for every sequence, where its tokens lie in the flattened
output. Every sequence scores as it would alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import attention, tree
from .ranks import to_device

Laid = tuple[dict[str, Any], list[np.ndarray]]


def as_inputs(
    paths: list[np.ndarray], device: torch.device, **arrays: np.ndarray
) -> dict[str, Any]:
    real = np.zeros(arrays["input_ids"].shape, np.int64)
    real.flat[np.concatenate([[0], *paths])] = 1  # never all padding, which would divide by zero
    move: Any = to_device if device.type == "cuda" else torch.as_tensor
    return {name: move(array) for name, array in (arrays | {"attention_mask": real}).items()}


@dataclass
class Padded:
    """A row for each sequence, with the model's own attention. It suits any causal model."""

    device: torch.device

    def __call__(self, sequences: Sequence[np.ndarray]) -> Laid:
        width = max([2, *map(len, sequences)])
        ids = np.zeros((max(1, len(sequences)), width), np.int64)  # a rank with no rows still runs
        for row, sequence in zip(ids, sequences, strict=False):
            row[: len(sequence)] = sequence  # the padding comes after, so no token sees it
        paths = [i * width + np.arange(len(sequence)) for i, sequence in enumerate(sequences)]
        return as_inputs(paths, self.device, input_ids=ids), paths


@dataclass
class Packed:
    """One row with no padding, in which shared prefixes are computed once."""

    device: torch.device
    window: int | None  # of the layers with sliding attention
    flex: bool

    @property
    def least(self) -> int:
        """FlexAttention computes whole tiles: a short prefix saves less than those it wakes."""
        return 32 if self.flex else 1

    def __call__(self, sequences: Sequence[np.ndarray]) -> Laid:
        # Kernels are built per shape, so rows are rounded up to few of them.
        row = tree.pack(sequences, self.least, multiple=attention.TILE if self.flex else 32)
        inputs = as_inputs(
            row.paths, self.device, input_ids=row.ids[None], position_ids=row.depth[None]
        )
        inputs["tree_masks"] = {
            window: attention.block_mask(row, window)
            if self.flex
            else attention.tiles(row, window, self.device)
            for window in {None, self.window}
        }
        return inputs, row.paths
