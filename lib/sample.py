"""Batched sampling from the model, split over the ranks, on transformers' generate()."""

from argparse import Namespace as Args
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from . import load, lora, probes, ranks
from .layouts import Packed
from .policy import Policy


class Draw(transformers.LogitsProcessor):
    """Each reply has its own random numbers, so neither its batch nor its rank changes it."""

    def __init__(self, uniform: Tensor) -> None:  # (replies, max_new_tokens)
        self.columns = iter(uniform.T.contiguous())

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        below = scores.softmax(-1).cumsum(-1)
        point = next(self.columns)[:, None] * below[:, -1:]
        token = torch.searchsorted(below, point, right=True).clamp(max=scores.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter(1, token, 0.0)


def filters(args: Args) -> list[Any]:
    """Only the miner trims the distribution. A trainer must sample the one that it scores."""
    chain: list[Any] = [transformers.TemperatureLogitsWarper(float(args.temperature))]
    if getattr(args, "top_k", 0):
        chain.append(transformers.TopKLogitsWarper(args.top_k))
    if getattr(args, "top_p", 1) < 1:
        chain.append(transformers.TopPLogitsWarper(args.top_p))
    if getattr(args, "min_p", 0):
        chain.append(transformers.MinPLogitsWarper(args.min_p))
    return chain


@contextmanager
def generating(policy: Policy) -> Iterator[list[int]]:
    """The model with its own attention and none of its publisher's sampling settings.

    Yields the stop tokens that those settings named.
    """
    model, packed = lora.plain(policy.scorer.model), isinstance(policy.layout, Packed)
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    probes.set_attention(model, policy.own_attention)
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield load.stop_tokens(settings)
    finally:
        model.generation_config = settings
        probes.set_attention(model, "tree" if packed else policy.own_attention)


def replies(
    policy: Policy,
    prompts: Sequence[np.ndarray],
    stops: list[int],
    args: Args,
    step: int = -1,
    first: int = 0,
) -> list[np.ndarray]:
    """A reply to each prompt, on every rank, with its stop token if it reached one.

    A reply's randomness comes from the seed, the step and its number, counted from `first`.
    """
    seeds = ([args.seed, step + 1, first + i, 1] for i in range(len(prompts)))
    uniform = np.array(
        [np.random.default_rng(s).random(args.max_new_tokens, np.float32) for s in seeds]
    )

    def generate(indices: Sequence[int]) -> list[np.ndarray]:
        mine = list(indices) or [0]  # a sharded model needs every rank in every pass
        width = max(len(prompts[i]) for i in mine)
        rows = [np.pad(prompts[i], (width - len(prompts[i]), 0), constant_values=-1) for i in mine]
        ids = torch.tensor(np.stack(rows)).long()
        drawing = [*filters(args), Draw(ranks.to_device(uniform[mine]))] if args.temperature else []
        with generating(policy) as own_stops:
            ends = stops + own_stops
            output = policy.scorer.generate(
                input_ids=ranks.to_device(ids.clamp(min=0)),
                attention_mask=ranks.to_device((ids >= 0).long()),
                logits_processor=transformers.LogitsProcessorList(drawing),
                max_new_tokens=args.max_new_tokens,
                eos_token_id=ends,
                pad_token_id=ends[0],
                use_cache=True,
                synced_gpus=policy.plan.shard,
            )
        written = output[: len(indices), width:].cpu().numpy()
        return [row[: np.argmax([*np.isin(row, ends), True]) + 1] for row in written]

    indices, size = range(len(prompts)), args.sample_batch * ranks.size()
    return [
        reply for i in indices[::size] for reply in ranks.share(generate, indices[i : i + size])
    ]
