"""A model made ready to score batches: on its device, compiled, and spread over the ranks."""

import copy
import hashlib
from argparse import Namespace as Args
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from . import batches, budget, lora, losses, probes, ranks
from .batches import Batch
from .data import Data
from .forward import Output, Score, Scorer
from .tokens import Example, count_scored


def hollow(module: Any) -> Any:
    """A copy of the module whose parameters take no memory."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, memo=empty)


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put these very tensors in a hollow module, frozen, keeping tied weights tied."""
    named = dict(module.named_parameters())
    new = {id(named[name]): nn.Parameter(w.detach(), False) for name, w in weights.items()}
    every = module.named_parameters(remove_duplicate=False)
    module.load_state_dict(
        {n: new[id(p)] for n, p in every if id(p) in new}, strict=False, assign=True
    )


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class Policy:
    def __init__(
        self,
        model: Any,
        args: Args,
        data: Data | None = None,
        value_head: bool = False,
        balance_experts: bool = False,
    ) -> None:
        """Without `data`, the model will only score and generate."""
        self.sharded = getattr(args, "shard", False) and ranks.size() > 1
        model.to("cpu" if self.sharded else ranks.device())
        inner = lora.plain(model)
        self.config = inner.config.get_text_config()
        self.own_attention = self.config._attn_implementation
        self.router_weight = 0.0
        if balance_experts and not args.lora and hasattr(self.config, "output_router_logits"):
            self.router_weight = getattr(self.config, "router_aux_loss_coef", 0.0)
        squash, self.layout = probes.examine(inner)
        self.micro_tokens, self.checkpointing, self.compiled = budget.CPU_TOKENS, False, False
        if data:
            self.micro_tokens, self.checkpointing, self.compiled = budget.settle(inner, args, data)
        # A few numbers from every tensor: enough to tell, on resuming, if the model has changed.
        sample = torch.cat([p.detach().flatten()[:8].float() for p in model.parameters()])
        self.digest = hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()

        scorer = Scorer(model, squash, args.dtype, value_head)
        self.skeleton = hollow(scorer)  # what copies are built from, before anything is wrapped
        self.scorer = self.parallel = self.prepare(scorer)
        self.weights = {name: p for name, p in scorer.named_parameters() if p.requires_grad}
        if ranks.size() > 1 and self.weights and not self.sharded:
            self.parallel = DistributedDataParallel(
                scorer,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=True,
            )
        self.tokens = 0  # trained on so far, over all ranks

    def prepare(self, scorer: Scorer) -> Any:
        scorer.compiled, blocks = self.compiled, lora.blocks(scorer.model)
        lora.leave_casts_to_autocast(scorer)
        torch._dynamo.config.recompile_limit = 64  # shapes, grad modes and kinds of layer add up
        for block in blocks:
            # Identical blocks share one compiled graph, so depth costs no compile time.
            if self.compiled:
                block.forward = torch.compile(block.forward)
            if self.checkpointing:
                block.forward = partial(recomputed, block.forward)
        if not self.sharded:
            return scorer
        # Each block moves to the device as it is sharded, so the whole model is never there.
        mesh = init_device_mesh(ranks.device().type, (ranks.size(),))
        for module in [*blocks, scorer]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        register_fsdp_forward_method(scorer, "generate")
        return scorer

    def frozen_copy(self, weights: Mapping[str, Tensor]) -> "Policy":
        """The same model with these tensors for its trainable weights. The rest are shared."""
        twin = copy.copy(self)
        twin.scorer = twin.parallel = self.prepare(hollow(self.skeleton).requires_grad_(False))
        fill(twin.scorer, dict(self.scorer.named_parameters()) | dict(weights))
        twin.weights = {}
        return twin

    def parameters(self) -> list[Tensor]:
        return list(self.weights.values())

    def micro_batches(self, examples: Sequence[Example], apart: bool = False) -> Iterator[Batch]:
        """This rank's share. With `apart`, an example's sequences need not stay together."""
        if apart:
            examples = [Example([s]) for example in examples for s in example.sequences]
        if torch.is_grad_enabled():
            self.tokens += sum(len(s) for example in examples for s in example.sequences)
        parts = batches.cut(examples, self.layout, self.micro_tokens, ranks.size())
        mine = parts[ranks.rank() :: ranks.size()]
        for i, part in enumerate(mine, 1):
            # DDP averages the gradients in the last backward(). FSDP does in each, to keep none.
            wait = self.parallel is not self.scorer and i < len(mine)
            with self.parallel.no_sync() if wait else nullcontext():
                yield Batch(part, self.layout)

    def __call__(self, batch: Batch, score: Score | None, *aligned: Tensor) -> Output:
        """score(logits, targets, *aligned) at the batch's scored tokens; with None, the logits."""
        training = torch.is_grad_enabled()
        module = self.parallel if training else self.scorer
        return module(batch, score, aligned, self.router_weight if training else 0.0)

    @torch.no_grad()
    def collect(
        self, examples: Sequence[Example], measure: Callable[[Batch], Tensor]
    ) -> list[Tensor]:
        """measure(batch), which has a row per scored token, split by example. All ranks get all."""
        mine = {}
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
