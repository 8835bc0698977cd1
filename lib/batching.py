"""Cut a step's examples into micro-batches of even cost, the same number for every rank."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import prefix_tree, ranks
from .data import Example, count_scored

Cost = Callable[[int, int], int]  # the tokens computed for examples[i:j]


@dataclass(frozen=True)
class Layout:
    """How a model takes its micro-batches."""

    tree: prefix_tree.PrefixTree | None  # computes a shared prompt once; None means padded rows
    max_tokens: int
    max_scored: int  # tokens that get logits. Equal sequences share tokens, but not logits.


def concat(parts: Sequence[Any], dtype: Any = np.int64) -> Tensor:
    """Lists or arrays, perhaps none, end to end on the device."""
    return prefix_tree.to_device(np.concatenate([[], *parts]).astype(dtype), ranks.device())


def input_ids(example: Example) -> list[np.ndarray]:
    return [sequence.ids[:-1] for sequence in example.sequences]  # the last predicts nothing


class Batch:
    """What one forward pass takes. Its N scored tokens are in order, sequence by sequence."""

    def __init__(self, examples: Sequence[Example], layout: Layout, is_last: bool = True) -> None:
        self.examples = examples
        self.is_last = is_last  # of this rank's micro-batches in the step
        sequences = [sequence for example in examples for sequence in example.sequences]
        self.tokens = sum(map(len, sequences))

        ids = [ids for example in examples for ids in input_ids(example)]
        packed = layout.tree(ids) if layout.tree else prefix_tree.pad(ids, ranks.device())
        self.inputs, self.paths = packed
        self.frozen_outputs: dict[Any, Tensor] = {}  # see frozen_blocks.py

        # `trained` is the loss mask. The output at one position scores the token at the next.
        pairs = zip(self.paths, sequences, strict=True)
        self.positions = concat([path[sequence.trained[1:]] for path, sequence in pairs])  # (N,)
        self.targets = concat([sequence.ids[sequence.trained] for sequence in sequences])  # (N,)
        counts = [sequence.count for sequence in sequences]
        self.lengths = concat([counts], np.float32)  # (sequences,) scored tokens in each
        self.sequence_index = concat([np.repeat(np.arange(len(sequences)), counts)])  # (N,)

    def sum_per_sequence(self, values: Tensor) -> Tensor:  # (N,) -> (sequences,)
        # In float32, a long sum would depend on the order in which a GPU adds it up.
        zeros = values.new_zeros(len(self.lengths), dtype=torch.float64)
        return zeros.index_add(0, self.sequence_index, values.double()).float()

    def padding_mask(self) -> Tensor:
        """0 on padding. The first token always counts, so that no mean divides by zero."""
        mask = np.zeros(self.inputs["input_ids"].shape, np.int64)
        mask.flat[np.concatenate([[0], *self.paths])] = 1
        return prefix_tree.to_device(mask, ranks.device())


def micro_batches(examples: Sequence[Example], layout: Layout) -> Iterator[Batch]:
    """This rank's part of the examples. Every rank gets as many batches, empty ones if need be."""
    mine = cut(examples, layout, ranks.size())[ranks.rank() :: ranks.size()]
    for number, part in enumerate(mine, 1):
        yield Batch(part, layout, is_last=number == len(mine))


def gather_per_token(
    examples: Sequence[Example], layout: Layout, measure: Callable[[Batch], Tensor]
) -> Tensor:
    """measure(batch) for all the examples' scored tokens, in order, on every rank's CPU."""
    numbered = [Example(example.sequences, extra=i) for i, example in enumerate(examples)]
    mine: dict[int, np.ndarray] = {}
    for batch in micro_batches(numbered, layout):
        parts = measure(batch).cpu().split([count_scored([e]) for e in batch.examples])
        mine |= {e.extra: part.numpy() for e, part in zip(batch.examples, parts, strict=True)}
    found = {i: part for theirs in ranks.gather(mine) for i, part in theirs.items()}
    return torch.tensor(np.concatenate([found[i] for i in range(len(examples))]))


def separate(examples: Sequence[Example]) -> list[Example]:
    """An example for each sequence, for a loss that does not need them in one micro-batch."""
    return [Example([s], e.row, e.extra) for e in examples for s in e.sequences]


def sort_for_padding(examples: list[Example]) -> Cost:
    """Sort by length, so that little of a micro-batch is padding."""
    examples.sort(key=lambda example: max(map(len, example.sequences)))
    longest = [max(map(len, example.sequences)) for example in examples]
    rows = [0, *accumulate(len(example.sequences) for example in examples)]
    return lambda i, j: (rows[j] - rows[i]) * longest[j - 1]


def sort_for_tree(examples: list[Example], min_shared_prefix: int) -> Cost:
    """Sort by tokens, so that examples with a common prefix go together."""
    examples.sort(key=lambda example: prefix_tree.sort_key(example.sequences[0].ids))
    inputs = [input_ids(example) for example in examples]
    alone = [prefix_tree.count_tokens(ids, min_shared_prefix) for ids in inputs]
    shared = [0]  # by each example, with the one before it
    for before, ids in pairwise(inputs):
        shared.append(prefix_tree.shared_prefix(before[0], ids[0], min_shared_prefix))
    total = [0, *accumulate(size - common for size, common in zip(alone, shared, strict=False))]
    return lambda i, j: alone[i] + total[j] - total[i + 1]


def cut(examples: Sequence[Example], layout: Layout, world_size: int) -> list[list[Example]]:
    """Micro-batches for all ranks. An example that is over the limit by itself gets its own."""
    ordered = list(examples)
    if layout.tree:
        cost = sort_for_tree(ordered, layout.tree.min_shared_prefix)
    else:
        cost = sort_for_padding(ordered)
    scored = [0, *accumulate(count_scored([example]) for example in ordered)]

    def fill_up_to(max_tokens: int) -> list[list[Example]]:
        starts = [0]
        for j in range(1, len(ordered)):
            i = starts[-1]
            if cost(i, j + 1) > max_tokens or scored[j + 1] - scored[i] > layout.max_scored:
                starts.append(j)
        return [ordered[i:j] for i, j in pairwise([*starts, len(ordered)])]

    needed = prefix_tree.round_up(len(fill_up_to(layout.max_tokens)), world_size)
    # The lowest limit that still gives that many parts makes them as even as they can be.
    limits = range(layout.max_tokens)
    lowest = bisect_left(limits, True, key=lambda limit: len(fill_up_to(limit)) <= needed)
    parts = fill_up_to(lowest)
    return parts + [[] for _ in range(needed - len(parts))]
