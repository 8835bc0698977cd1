"""Two ways to hand a model several sequences: padded rows, or one row that is a prefix tree.

Each gives the model's inputs and, for every sequence, where its tokens lie in the flattened
output. In both, every sequence scores as it would alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import attention, tree
from .ranks import to_device

Laid = tuple[dict[str, Any], list[np.ndarray]]


@dataclass
class Padded:
    """A row for each sequence, with the model's own attention. It suits any causal model."""

    device: torch.device

    def __call__(self, sequences: Sequence[np.ndarray]) -> Laid:
        width = max([2, *map(len, sequences)])
        ids = np.zeros((max(1, len(sequences)), width), np.int64)  # a rank with no rows still runs
        for row, sequence in zip(ids, sequences, strict=False):
            row[: len(sequence)] = sequence  # the padding comes after, so it needs no mask
        paths = [i * width + np.arange(len(sequence)) for i, sequence in enumerate(sequences)]
        return {"input_ids": to_device(ids, self.device)}, paths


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
        mask = attention.block_mask if self.flex else attention.tiles
        ids = to_device(row.ids[None], self.device)
        return {
            "input_ids": ids,
            "position_ids": to_device(row.depth[None], self.device),
            "attention_mask": torch.ones_like(ids),  # with none, transformers waits for the GPU
            "tree_masks": {w: mask(row, w, self.device) for w in {None, self.window}},
        }, row.paths
