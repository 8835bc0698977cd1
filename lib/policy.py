"""The model as a script sees it: it cuts a step's examples into batches, and scores them."""

import copy
import hashlib
from argparse import Namespace as Args
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from . import batches, budget, lora, losses, probes, ranks, wrapping
from .batches import Batch
from .data import Data
from .forward import Output, Score, Scorer
from .tokens import Example, count_scored


class Policy:
    def __init__(
        self,
        model: Any,
        args: Args,
        data: Data | None = None,  # without it, the model will only score and generate
        value_head: bool = False,
        balance_experts: bool = False,  # whether Output.router_loss is wanted
    ) -> None:
        inner = lora.plain(model)
        config = inner.config.get_text_config()
        self.plan = budget.plan(inner, args, data)
        model.to("cpu" if self.plan.shard else ranks.device())
        self.own_attention = config._attn_implementation
        squash, self.layout = probes.examine(inner)
        balancing = balance_experts and not args.lora and budget.has_router(inner)
        self.router_weight = getattr(config, "router_aux_loss_coef", 0.0) if balancing else 0.0
        # A few numbers from every tensor: enough to tell, on resuming, if the model has changed.
        sample = torch.cat([p.detach().flatten()[:8].float() for p in model.parameters()])
        self.digest = hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()

        scorer = Scorer(model, squash, args.dtype, value_head)
        self.skeleton = wrapping.hollow(scorer)  # what copies are made from
        self.scorer = wrapping.prepare(scorer, self.plan)
        self.weights = {name: p for name, p in scorer.named_parameters() if p.requires_grad}
        is_replica = ranks.size() > 1 and self.weights and not self.plan.shard
        self.ddp = wrapping.replicated(scorer) if is_replica else None
        self.tokens = 0  # trained on in this step, over all ranks

    def frozen_copy(self, weights: Mapping[str, Tensor]) -> "Policy":
        """The same model with these tensors for its trainable weights. The rest are shared."""
        twin = copy.copy(self)
        twin.scorer = wrapping.prepare(wrapping.hollow(self.skeleton), self.plan)
        wrapping.fill(twin.scorer, dict(self.scorer.named_parameters()) | dict(weights))
        twin.weights, twin.ddp = {}, None
        return twin

    def parameters(self) -> list[Tensor]:
        return list(self.weights.values())

    def micro_batches(self, examples: Sequence[Example], apart: bool = False) -> Iterator[Batch]:
        """This rank's share. With `apart`, an example's sequences need not stay together."""
        if apart:
            examples = [Example([s]) for example in examples for s in example.sequences]
        if torch.is_grad_enabled():
            self.tokens += sum(len(s) for example in examples for s in example.sequences)
        parts = batches.cut(examples, self.layout, self.plan.tokens, ranks.size())
        mine = parts[ranks.rank() :: ranks.size()]
        for i, part in enumerate(mine, 1):
            # DDP averages the gradients in the last backward(). FSDP does in each, to keep none.
            with self.ddp.no_sync() if self.ddp and i < len(mine) else nullcontext():
                yield Batch(part, self.layout)

    def __call__(self, batch: Batch, score: Score | None, *aligned: Tensor) -> Output:
        """score(logits, targets, *aligned) at the batch's scored tokens; with None, the logits."""
        training = torch.is_grad_enabled()
        module = self.ddp if self.ddp and training else self.scorer
        return module(batch, score, aligned, self.router_weight if training else 0.0)

    @torch.no_grad()
    def collect(
        self, examples: Sequence[Example], measure: Callable[[Batch], Tensor]
    ) -> list[Tensor]:
        """measure(batch), which has a row per scored token, split by example. All ranks get all."""
        mine: dict[int, Any] = {}
        numbered = [Example(example.sequences, i) for i, example in enumerate(examples)]
        for batch in self.micro_batches(numbered):
            parts = measure(batch).cpu().split([count_scored([e]) for e in batch.examples])
            mine |= {e.extra: part.numpy() for e, part in zip(batch.examples, parts, strict=True)}
        found = {i: part for theirs in ranks.gather(mine) for i, part in theirs.items()}
        return [torch.tensor(found[i]) for i in range(len(examples))]

    def logp(self, batch: Batch) -> Tensor:  # (N,)
        return self(batch, losses.token_logp).scores

    def logits(self, batch: Batch) -> Tensor:  # (N, V)
        return self(batch, None).scores
