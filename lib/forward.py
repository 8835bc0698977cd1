"""One forward pass for every objective: hidden states at the scored positions, then the head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import lora
from .batches import Batch

CHUNK = {"cuda": 2**28, "cpu": 2**24}  # logits that exist at once
Score = Callable[..., Tensor]  # (logits (n, V), targets (n,), *aligned (n, ...)) -> (n, ...)


class Output(NamedTuple):
    scores: Tensor  # (N, ...)
    values: Tensor  # (N,) from the value head; zeros without one
    router_loss: Tensor  # a mixture of experts' balancing term, if it was asked for; else zero


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: cap * tanh(scale * x / cap), or just the scale."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits.float() / self.cap)


def run_body(model: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """What the model feeds its head, as (tokens, D), and its output. The head gets no rows."""
    caught = []

    def catch(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        caught.append(arguments[0])
        return arguments[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(catch):
        output = model(**inputs, use_cache=False)
    return caught[0].flatten(0, 1), output


def score_chunk(
    head: nn.Module, squash: Squash, score: Score, hidden: Tensor, *rest: Tensor
) -> Tensor:
    return score(squash(head(hidden)), *rest)


@cache
def compiled_chunk() -> Callable[..., Tensor]:
    return torch.compile(score_chunk, dynamic=True)


class Scorer(nn.Module):
    """The model and all that is done with its weights, as one module for DDP or FSDP to wrap."""

    def __init__(self, model: Any, squash: Squash, dtype: str, value_head: bool) -> None:
        super().__init__()
        self.model, self.squash, self.mixed = model, squash, dtype == "bfloat16"
        self.compiled = False
        self.value_head = None
        if value_head:
            width = model.get_output_embeddings().weight.shape[1]
            self.value_head = nn.Linear(width, 1, device=model.device)
            for weight in self.value_head.parameters():
                nn.init.zeros_(weight)

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.mixed)

    def forward(
        self, batch: Batch, score: Score | None, aligned: tuple[Tensor, ...], router: float
    ) -> Output:
        model, device = lora.plain(self.model), batch.at.device
        asked = {"output_router_logits": True, "attention_mask": batch.real()} if router else {}
        with self.autocast(device):
            hidden, output = run_body(model, **batch.inputs | asked)
            hidden = hidden.index_select(0, batch.at)  # (N, D)
            head = model.get_output_embeddings()
            if score is None:
                scores = self.squash(head(hidden))
            else:
                scores = self.in_chunks(head, score, hidden, batch.targets, *aligned)
        values = torch.zeros(len(hidden), device=device)
        if self.value_head is not None:
            values = self.value_head(hidden.float())[:, 0]
        router_loss = router * output.aux_loss if router else torch.zeros((), device=device)
        return Output(scores, values, router_loss)

    def in_chunks(self, head: Any, score: Score, *per_token: Tensor) -> Tensor:
        """Logits are the largest tensor in training, so only one chunk of them exists at a time."""
        rows = max(1, CHUNK[per_token[0].device.type] // head.weight.shape[0])
        function = compiled_chunk() if self.compiled and len(per_token[0]) else score_chunk
        function = partial(function, head, self.squash, score)
        *most, last = zip(*(tensor.split(rows) for tensor in per_token), strict=True)
        # The last chunk is the first that backward() needs, so it alone is kept for that.
        scores = [checkpoint(function, *chunk, use_reentrant=False) for chunk in most]
        return torch.cat([*scores, function(*last)])

    def generate(self, **options: Any) -> Tensor:
        with self.autocast(options["input_ids"].device):
            return lora.plain(self.model).generate(**options)
