"""Small updates and 16-bit weights: noise that lets training see them, and saving keep them."""

from typing import Any

import torch
from torch import Tensor, nn

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32, when it is narrowed
CHUNK = 1_000_003  # values handled at once: they fit in a cache, and never line up with rows


def grid_of(weight: Tensor) -> torch.dtype:
    """The coarsest type that holds these values exactly."""
    parts = weight.flatten().split(CHUNK)
    for dtype in DROPPED_BITS:
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts):
            return dtype
    return weight.dtype


def add_rounding_noise_(weight: Tensor, grid: torch.dtype, generator: torch.Generator) -> None:
    """Move each float32 value at random, by less than half the spacing of `grid`.

    One that was on the grid still rounds to itself. Any other now rounds stochastically.
    """
    half = 2 ** (DROPPED_BITS[grid] - 1)
    parts = weight.view(-1).split(CHUNK)
    # Drawn on the CPU, to be the same on any device, and once for all parts, to be fast.
    noise = torch.randint(1 - half, half, parts[0].shape, dtype=torch.int32, generator=generator)
    noise = noise.to(weight.device)
    for part in parts:
        part.view(torch.int32).add_(noise[: len(part)] * (part != 0))


def autocast_matrices(model: Any) -> list[Tensor]:
    """The weights that autocast rounds: matrices, except those that are only looked up."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = dict.fromkeys(w for layer in layers for w in layer.parameters(recurse=False))
    return [weight for weight in weights if weight.ndim >= 2]


def dither_(model: Any, seed: int) -> None:
    """Let bfloat16 arithmetic see small updates.

    A published weight lies on bfloat16's grid, so autocast rounds a small update back. From a
    random point of the same rounding interval, the right share of weights cross into the next.
    """
    generator = torch.Generator().manual_seed(seed)
    is_merged = getattr(model, "has_merged_adapter", False)  # a small update, made already
    for weight in autocast_matrices(model):
        if weight.requires_grad:
            grid = torch.bfloat16 if is_merged else grid_of(weight.data)
            if grid in DROPPED_BITS:
                add_rounding_noise_(weight.data, grid, generator)
