"""What is wrapped around a Scorer for speed, memory and ranks, and copies that share weights."""

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from . import lora, ranks
from .budget import Plan
from .errors import blame
from .forward import Scorer


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def prepare(scorer: Scorer, plan: Plan) -> Scorer:
    """Compile, checkpoint and shard it block by block, in place."""
    scorer.compiled, blocks = plan.compile, lora.blocks(scorer.model)
    lora.leave_casts_to_autocast(scorer)
    torch._dynamo.config.recompile_limit = 64  # shapes, grad modes and kinds of layer add up
    torch._dynamo.config.optimize_ddp = False  # it would split a block, but not its recomputation
    for block in blocks:
        if plan.compile:  # identical blocks share one graph, so depth costs no compile time
            block.forward = torch.compile(block.forward)
        if plan.checkpoint:
            block.forward = partial(recomputed, block.forward)
    if plan.shard:
        # Each block moves to the device as it is sharded, so the whole model is never there.
        mesh = init_device_mesh(ranks.device().type, (ranks.size(),))
        # Gathered in float32, a block would live on in autocast's copy, which FSDP cannot free.
        narrow = torch.bfloat16 if scorer.mixed else None
        precision = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=precision)
        fully_shard(scorer, mesh=mesh, reshard_after_forward=True)  # or a teacher would go stale
        register_fsdp_forward_method(scorer, "generate")
    return scorer


def replicated(scorer: Scorer) -> DistributedDataParallel:
    """DDP that looks for unused weights, such as an expert that no token picked.

    That also stops it regrouping gradients after its first step, which would make a resumed run
    round differently.
    """
    ddp = partial(DistributedDataParallel, broadcast_buffers=False, find_unused_parameters=True)
    # Finding none, it advises against looking: once a process, and straight from C++ to stderr.
    # A throwaway module takes that warning, unseen.
    throwaway, stderr = ddp(nn.Linear(1, 1, device=ranks.device())), os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    throwaway(torch.ones(1, device=ranks.device()))
    os.dup2(stderr, 2)
    return ddp(scorer, gradient_as_bucket_view=True)


def hollow(module: Any) -> Any:
    """A frozen copy of the module whose parameters take no memory."""
    empty = {id(p): nn.Parameter(p.to("meta"), False) for p in module.parameters()}
    with blame("cannot train a model that keeps state between forward passes", RuntimeError):
        return copy.deepcopy(module, memo=empty)


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put these very tensors in a hollow module, keeping tied weights tied."""
    named = dict(module.named_parameters())
    new = {id(named[name]): nn.Parameter(w.detach(), False) for name, w in weights.items()}
    every = module.named_parameters(remove_duplicate=False)
    state = {name: new[id(p)] for name, p in every if id(p) in new}
    module.load_state_dict(state, strict=False, assign=True)
