"""Cut a step's examples into micro-batches of even cost, the same number for every rank."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import tree
from .layouts import Packed, Padded
from .ranks import to_device
from .tokens import Example

Cost = Callable[[int, int], int]  # the tokens computed for examples[i:j]


def inputs_of(example: Example) -> list[np.ndarray]:
    return [sequence.ids[:-1] for sequence in example.sequences]  # the last predicts nothing


def join(parts: Sequence[Any], kind: type = int) -> Tensor:
    """Lists or arrays, perhaps none, end to end on the device."""
    return to_device(np.concatenate([[], *parts]).astype(np.int64 if kind is int else np.float32))


class Batch:
    """What one forward pass takes. Its N scored tokens are in order, sequence by sequence."""

    def __init__(self, examples: Sequence[Example], layout: Padded | Packed) -> None:
        self.examples = examples
        sequences = [sequence for example in examples for sequence in example.sequences]
        counts = [sequence.count for sequence in sequences]
        self.lengths = join([counts], float)
        self.inputs, self.paths = layout(
            [ids for example in examples for ids in inputs_of(example)]
        )
        # The output at one position scores the token at the next.
        self.at = join([path[s.trained[1:]] for path, s in zip(self.paths, sequences, strict=True)])
        self.targets = join([sequence.ids[sequence.trained] for sequence in sequences])  # (N,)
        self.owner = join([np.repeat(np.arange(len(sequences)), counts)])  # (N,)

    def real(self) -> Tensor:
        """1 where the input is not padding, and at least once, so that it can divide."""
        mask = np.zeros(self.inputs["input_ids"].shape, np.int64)
        mask.flat[np.concatenate([[0], *self.paths])] = 1
        return to_device(mask)

    def sum_per_sequence(self, values: Tensor) -> Tensor:  # (N,) -> (sequences,)
        # In float32, a long sum would depend on the order in which a GPU adds it up.
        zeros = values.new_zeros(len(self.lengths), dtype=torch.float64)
        return zeros.index_add(0, self.owner, values.double()).float()


def padded_cost(examples: list[Example]) -> Cost:
    """Sorts the examples by length, so that little of a micro-batch is padding."""
    examples.sort(key=lambda example: max(map(len, example.sequences)))
    longest = [max(map(len, example.sequences)) for example in examples]
    rows = [0, *accumulate(len(example.sequences) for example in examples)]
    return lambda i, j: (rows[j] - rows[i]) * longest[j - 1]


def packed_cost(examples: list[Example], least: int) -> Cost:
    """Sorts the examples by their tokens, so that those with a common prefix go together."""
    examples.sort(key=lambda example: tree.sort_key(example.sequences[0].ids))
    inputs = [inputs_of(example) for example in examples]
    alone = [tree.size(sequences, least) for sequences in inputs]
    shared = [0, *(tree.overlap(a[0], b[0], least) for a, b in pairwise(inputs))]
    added = [0, *accumulate(size - common for size, common in zip(alone, shared, strict=False))]
    return lambda i, j: alone[i] + added[j] - added[i + 1]


def cut(
    examples: Sequence[Example], layout: Padded | Packed, budget: int, ranks: int
) -> list[list[Example]]:
    """Some parts may be empty. An example that is over the budget by itself gets its own."""
    ordered = list(examples)
    cost = (
        padded_cost(ordered) if isinstance(layout, Padded) else packed_cost(ordered, layout.least)
    )

    def parts(limit: int) -> list[list[Example]]:
        starts = [0]
        for j in range(1, len(ordered)):
            if cost(starts[-1], j + 1) > limit:
                starts.append(j)
        return [ordered[i:j] for i, j in zip(starts, [*starts[1:], len(ordered)], strict=True)]

    needed = len(parts(budget))
    needed += -needed % ranks
    # The lowest limit that still gives that many parts makes them as even as they can be.
    even = parts(bisect_left(range(budget), True, key=lambda limit: len(parts(limit)) <= needed))
    return even + [[] for _ in range(needed - len(even))]
