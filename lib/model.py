"""The model as a script sees it: a forward pass that scores a batch. run/build.py makes one."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from . import head, load, prefix_tree, ranks
from .batching import Batch, Layout
from .config import Plan
from .errors import error_context
from .frozen_blocks import FrozenBlocks

torch._dynamo.config.recompile_limit = 64  # dtypes, grad modes and kinds of layer add up
torch._dynamo.config.optimize_ddp = False  # it would split a block, but not its recomputation
torch._dynamo.config.specialize_float = True  # only sizes vary from call to call

DDP_OPTIONS: dict[str, Any] = {
    "gradient_as_bucket_view": True,  # all-reduce the gradients where they are, not in a copy
    "broadcast_buffers": False,  # they never change
    # An expert that no token picked gets no gradient. This also keeps DDP from regrouping
    # its buckets after the first step, which would make a resumed run round differently.
    "find_unused_parameters": True,
}


class Output(NamedTuple):
    scores: Tensor  # (N, ...)
    values: Tensor  # (N,) from the value head; zeros without one
    router_loss: Tensor  # a mixture of experts' balancing term, if it was asked for; else zero


class Policy:
    """Scores a batch's N scored tokens with a Model, or with DDP wrapped around one."""

    def __init__(self, module: nn.Module, balance_experts: bool = False) -> None:
        self.module, self.balance_experts = module, balance_experts

    def __call__(
        self, batch: Batch, score: head.Score | None, *others: Tensor, keep_logits: bool = False
    ) -> Output:
        """score(logits, targets, *others), run on a chunk of tokens at a time."""
        return self.module(batch, score, others, keep_logits, self.balance_experts)

    def logp(self, batch: Batch) -> Tensor:  # (N,)
        return self(batch, head.token_logp, keep_logits=True).scores

    def logits(self, batch: Batch) -> Tensor:  # (N, V)
        return self(batch, None).scores


class Model(nn.Module):
    """A transformers model and all that uses its weights, as one module for DDP or FSDP to wrap."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,  # of the arithmetic
        plan: Plan,
        layout: Layout,
        transform: head.LogitTransform,
        value_head: bool = False,
        frozen_blocks: FrozenBlocks | None = None,
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.plan = model, dtype, plan
        self.layout, self.transform = layout, transform
        self.frozen_blocks = frozen_blocks or FrozenBlocks()
        self.digest, self.router_weight, self.has_new_adapter = "", 0.0, False  # see run/build.py
        self.value_head = None
        if value_head:
            width = model.get_output_embeddings().weight.shape[1]
            self.value_head = nn.Linear(width, 1, device=model.device)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        for layer in model.modules():
            if hasattr(layer, "cast_input_dtype_enabled"):  # peft's cast, which autocast undoes
                layer.cast_input_dtype_enabled = False
        skeleton = meta_copy(self)  # a wrapped block cannot be copied, so this comes first
        self.new_skeleton = lambda: meta_copy(skeleton)
        wrap_blocks(self)

    def forward(
        self,
        batch: Batch,
        score: head.Score | None,
        others: tuple[Tensor, ...],
        keep_logits: bool,
        balance_experts: bool,
    ) -> Output:
        model, inputs = load.unwrap(self.model), batch.inputs
        router_weight = self.router_weight if balance_experts else 0.0
        if router_weight:
            inputs = inputs | {"output_router_logits": True, "attention_mask": batch.padding_mask()}
        # Weights that train stay float32. Autocast runs the matrix products in bfloat16.
        with torch.autocast(ranks.device().type, torch.bfloat16, self.dtype == torch.bfloat16):
            with self.frozen_blocks.reusing(batch.frozen_outputs):
                hidden, output = prefix_tree.hidden_states(model, **inputs)
            hidden = hidden.index_select(0, batch.positions)  # (N, width): only these need logits
            lm_head = model.get_output_embeddings()
            if score is None:
                scores = self.transform(lm_head(hidden))
            else:
                per_token = hidden, batch.targets, *others
                scores = head.score_in_chunks(
                    lm_head, self.transform, score, per_token, self.plan, keep_logits
                )
        router_loss = router_weight * output.aux_loss if router_weight else hidden.new_zeros(())
        return Output(scores, self.values(hidden), router_loss)

    def values(self, hidden: Tensor) -> Tensor:  # (N, width) -> (N,)
        if self.value_head is None:
            return torch.zeros(len(hidden), device=hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.value_head(hidden.float())[:, 0]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad and p.numel()}

    def frozen_copy(self, weights: Mapping[str, Tensor], wrapped: bool = True) -> "Model":
        """The same model with these tensors for its trainable weights. It shares the others."""
        twin = self.new_skeleton()
        if wrapped:
            wrap_blocks(twin)
        own = dict(self.named_parameters())
        own |= {name: nn.Parameter(w.detach(), requires_grad=False) for name, w in weights.items()}
        filling = {parameter: own[name] for name, parameter in twin.named_parameters()}
        for module in twin.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, filling[parameter])  # tied weights stay tied
        return twin

    def sampling_copy(self) -> "Model":
        """Whole and uncompiled, with its weights rounded once and not by autocast at each token."""
        weights = {}
        for name, weight in self.named_parameters():
            if weight.dtype == torch.float32 or self.plan.shard:
                dtype = self.dtype if name.startswith("model.") else weight.dtype
                weights[name] = ranks.full_tensor(weight.to(dtype))
        twin = self.frozen_copy(weights, wrapped=False)
        if ranks.device().type == "cpu":
            prepack_(twin.model)
        return twin.to(ranks.device()) if self.plan.shard else twin


def parameter_groups(model: Model, weight_decay: float) -> list[dict[str, Any]]:
    """Weight decay applies to matrices, and not to norms or biases."""
    weights = model.trainable().values()
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def meta_copy(model: Model) -> Model:
    """A copy whose parameters take no memory."""
    shared: dict[int, Any] = {id(x): x for x in (model.layout, model.frozen_blocks)}
    for p in model.parameters():
        shared[id(p)] = nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), False)
        if hasattr(p, "quant_state"):  # the scales of 4-bit weights
            shared[id(p.quant_state)] = p.quant_state
    with error_context("cannot use a model that keeps state between passes", RuntimeError):
        return copy.deepcopy(model, memo=shared)


def prepack_(model: nn.Module) -> None:
    """A CPU reorders a matrix for every product, which is costly with few rows. Do that once.

    These are the operators that torch.compile uses. Where they fail, the layers stay as they are.
    """
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    if sum(layer.weight.nbytes for layer in layers) > 2 * 2**30:  # it takes a second copy
        return
    with suppress(AttributeError, RuntimeError):
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)  # for 32 rows or so
            options = dict(W=packed, B=layer.bias, attr="none", scalars=[], algorithm="")
            forward = partial(torch.ops.mkldnn._linear_pointwise.default, **options)
            forward(layer.weight[:1])  # a trial
            layer.forward = forward  # type: ignore[method-assign]


def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def wrap_blocks(model: Model) -> None:
    """Compile, checkpoint and shard each transformer block, as the plan says."""
    plan, blocks = model.plan, load.decoder_layers(model.model)
    for block in blocks:
        if plan.compile:  # identical blocks share one graph, so depth costs no compile time
            block.forward = torch.compile(block.forward, dynamic=True)
        if plan.checkpointing:
            block.forward = partial(checkpointed, block.forward)
    model.frozen_blocks.wrap(blocks)
    if plan.shard:
        mesh = init_device_mesh(ranks.device().type, (ranks.size(),))
        # Gathered in float32, a block would live on in autocast's copy, which FSDP cannot free.
        precision = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=precision)
        # Drop the gathered weights after each pass, or a teacher would miss its own updates.
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
