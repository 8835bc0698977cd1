"""From hidden states to scores. Logits are the largest tensor in training, so it is chunked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import losses
from .config import Plan

Score = Callable[..., Tensor]  # (logits (n, V), targets (n,), *others (n, ...)) -> (n, ...)


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: cap * tanh(scale * x / cap), or just the scale."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits.float() / self.cap)


def row_blocks(*tensors: Tensor) -> Any:
    """On a CPU, a few rows at a time, so that their logits stay in its cache. On a GPU, all."""
    rows = 8 if tensors[0].is_cpu else max(1, len(tensors[0]))
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class TokenLogp(torch.autograd.Function):
    """losses.token_logp, keeping no float32 copy of the logits for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return torch.cat([losses.token_logp(*block) for block in row_blocks(logits, targets)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """The gradient of log p(target) is one_hot(target) - softmax(logits)."""
        logits, targets = ctx.saved_tensors
        result = torch.empty_like(logits)
        for block, target, scale, out in row_blocks(logits, targets, grad[:, None], result):
            gradient = block.softmax(-1, dtype=torch.float32).mul_(-scale)
            out.copy_(gradient.scatter_add_(1, target[:, None], scale))
        return result, None


def token_logp(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V), (n,) -> (n,)
    if torch.compiler.is_compiling():  # the compiler makes the same saving by itself
        return losses.token_logp(logits, targets)
    return TokenLogp.apply(logits, targets)


def score_chunk(
    head: nn.Module, transform: LogitTransform, score: Score, hidden: Tensor, *others: Tensor
) -> Tensor:
    return score(transform(head(hidden)), *others)


@cache
def compiled_score_chunk() -> Callable[..., Tensor]:
    return torch.compile(score_chunk, dynamic=True)


def score_in_chunks(
    head: Any,
    transform: LogitTransform,
    score: Score,
    per_token: tuple[Tensor, ...],  # hidden states, targets, and anything else that `score` takes
    plan: Plan,
    keep_logits: bool,  # for backward(), which otherwise computes each chunk's again
) -> Tensor:
    tokens = len(per_token[0])
    chunks = 1 + tokens * head.weight.shape[0] // plan.head_logits
    function = compiled_score_chunk() if plan.compile and tokens > 1 else score_chunk
    function = partial(function, head, transform, score)
    *earlier, last = zip(*(tensor.tensor_split(chunks) for tensor in per_token), strict=True)
    # Any other head would keep more than its logits: peft's, a copy of its matrix for each chunk.
    is_plain = isinstance(head, nn.Linear) and transform == LogitTransform()
    if keep_logits and is_plain and not plan.checkpointing:
        scores = [function(*chunk) for chunk in earlier]
    else:
        scores = [checkpoint(function, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.cat([*scores, function(*last)])  # backward() needs the last chunk first
