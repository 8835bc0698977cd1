"""Under --lora-last-layers, a policy and its reference share their lower blocks: run them once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from . import load, prefix_tree


class FrozenBlocks:
    """A model's first `count` blocks. The model and its frozen copies share this one object."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        # During a pass, what its batch holds. An unrelated model would use another key.
        self.outputs: dict[FrozenBlocks, Any] | None = None

    def wrap(self, blocks: nn.ModuleList) -> None:
        for i in range(self.count):
            blocks[i].forward = partial(self.run, blocks[i].forward, i == self.count - 1)

    @contextmanager
    def reusing(self, outputs: dict[Any, Any]) -> Iterator[None]:
        self.outputs = outputs
        try:
            yield
        finally:
            self.outputs = None

    def run(self, forward: Callable[..., Any], is_last: bool, *args: Any, **kwargs: Any) -> Any:
        if self.outputs and self in self.outputs:  # a second pass: each returns the last's output
            return self.outputs[self]
        output = forward(*args, **kwargs)
        if is_last and self.outputs is not None:
            self.outputs[self] = output
        return output


def find(model: Any, inputs: dict[str, Any]) -> FrozenBlocks:
    """The blocks below all that trains, if a trial on these inputs shows that skipping works."""
    blocks = load.decoder_layers(model)
    trained = {weight for weight in model.parameters() if weight.requires_grad}
    lower = list(takewhile(lambda block: trained.isdisjoint(block.parameters()), blocks))
    if not lower:
        return FrozenBlocks()
    frozen = FrozenBlocks(len(lower))
    frozen.wrap(blocks)
    outputs: dict[FrozenBlocks, Any] = {}
    try:
        # With autograd on, their output shows whether anything below them trains.
        with frozen.reusing(outputs), torch.enable_grad():
            first, second = (prefix_tree.hidden_states(model, **inputs)[0] for _ in range(2))
        works = torch.equal(first, second) and not outputs[frozen].requires_grad
    except Exception:  # a block hands on more than one tensor, such as its keys and values
        works = False
    for block in lower:
        del block.forward  # back to its class's
    return frozen if works else FrozenBlocks()
