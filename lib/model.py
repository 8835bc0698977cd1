"""The model as a script sees it: a forward pass that scores a batch, and how it is built."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from . import head, load, prefix_tree, ranks
from .batching import Batch, Layout
from .config import LoraConfig, ModelConfig, Plan
from .errors import UserError, error_context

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

    def __init__(self, model: Any, config: ModelConfig, plan: Plan, value_head: bool) -> None:
        super().__init__()
        self.model, self.plan, self.dtype = model, plan, getattr(torch, config.dtype)
        self.digest = fingerprint(model)
        self.transform = head.find_logit_transform(load.unwrap(model))
        self.value_head = None
        if value_head:
            width = model.get_output_embeddings().weight.shape[1]
            self.value_head = nn.Linear(width, 1, device=model.device)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        self.router_weight = 0.0
        self.has_new_adapter = False
        self.layout: Layout  # finish() sets these two
        self.meta_copy: Callable[[], Model]

    def autocast(self) -> torch.autocast:
        """Weights that train stay float32. Matrix products run in bfloat16."""
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(ranks.device().type, torch.bfloat16, enabled=enabled)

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
        with self.autocast():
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
        twin = self.meta_copy()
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
        return twin.to(ranks.device()) if self.plan.shard else twin


def parameter_groups(model: Model, weight_decay: float) -> list[dict[str, Any]]:
    """Weight decay applies to matrices, and not to norms or biases."""
    weights = model.trainable().values()
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def load_trainable(config: LoraConfig, stops: Sequence[int], device: Any = "cpu") -> Any:
    lora = load.Lora(
        r=config.lora_r,
        alpha=config.lora_alpha,
        targets=tuple(config.lora_targets),
        last_layers=config.lora_last_layers,
        stop_tokens=tuple(stops) if config.train_stop_tokens else (),
    )
    return load.trainable(
        config.model,
        dtype=getattr(torch, config.dtype),
        lora=lora if config.lora else None,
        from_scratch=config.from_scratch,
        load_in_4bit=config.load_in_4bit,
        device=device,
        seed=config.seed,
        trust_remote_code=config.trust_remote_code,
    )


def build_model(
    config: LoraConfig, plan: Plan, stops: Sequence[int] = (), value_head: bool = False
) -> Model:
    """The model to train, on its device. `stops` are the end-of-turn tokens in the data."""
    with ranks.one_first():
        pretrained = load_trainable(config, stops, ranks.device())
    model = check(pretrained, config, plan, value_head)
    if model.dtype == torch.bfloat16:
        load.dither_(pretrained, config.seed)  # or autocast would round small updates away
    model.has_new_adapter = config.lora and not load.adapter_config(config.model)
    text_config = pretrained.config.get_text_config()
    if hasattr(text_config, "output_router_logits") and not config.lora:
        model.router_weight = getattr(text_config, "router_aux_loss_coef", 0.0)
    finish(model)
    # DDP points gradients that exist at its own buffers, and zero_grad(set_to_none=False)
    # keeps them there. Otherwise each would be held twice.
    for weight in model.trainable().values():
        weight.grad = torch.zeros_like(weight)
    if not plan.shard:  # DDP complains if it looks for unused parameters and finds none
        model.unused = nn.Parameter(torch.zeros(0, device=ranks.device()))
    return model


def build_frozen(name: str, config: ModelConfig, plan: Plan) -> Model:
    """A model that will only score or sample."""
    with ranks.one_first():
        pretrained = load.frozen(
            name,
            dtype=getattr(torch, config.dtype),
            load_in_4bit=config.load_in_4bit,
            device=ranks.device(),
            trust_remote_code=config.trust_remote_code,
        )
    return finish(check(pretrained, config, replace(plan, shard=False), value_head=False))


def check(pretrained: Any, config: ModelConfig, plan: Plan, value_head: bool) -> Model:
    """Move the model to its device, test it there, and choose between a tree and padded rows."""
    if not plan.shard:  # FSDP moves one block at a time, so that no GPU holds them all
        pretrained.to(ranks.device())
    inner, tree = load.unwrap(pretrained), None
    with error_context(f"cannot use this {inner.config.model_type} model", UserError):
        model = Model(pretrained, config, plan, value_head)
        padded = prefix_tree.pad(prefix_tree.probe_sequences(inner), inner.device)
        if not prefix_tree.probe(inner, padded)[1] <= 1e-3:  # recurrent layers leave rounding error
            raise UserError("it is not causal: its tokens see later ones")
    if config.attention != "padded":
        try:
            tree = prefix_tree.enable(inner, config.attention, ranks.device(), model.dtype)
        except prefix_tree.Unsupported as reason:
            if config.attention != "auto":
                raise UserError(f"cannot use --attention {config.attention}: {reason}") from None
            ranks.say(f"using padded rows, since {reason}")
    if tree and tree.fallback:
        ranks.say(tree.fallback)
    model.layout = Layout(tree, plan.micro_tokens, plan.micro_logits)
    return model


def finish(model: Model) -> Model:
    for module in model.modules():  # peft would widen an adapter's input, only for autocast to
        if hasattr(module, "cast_input_dtype_enabled"):  # narrow it again
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
    with error_context("cannot use a model that keeps state between passes", RuntimeError):
        model.meta_copy = partial(meta_copy, meta_copy(model))  # taken before any wrapping
    wrap_blocks(model)
    return model


def meta_copy(model: Model) -> Model:
    """A copy whose parameters take no memory."""
    shared: dict[int, Any] = {id(model.layout): model.layout}
    for p in model.parameters():
        shared[id(p)] = nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), False)
        if hasattr(p, "quant_state"):  # the scales of 4-bit weights
            shared[id(p.quant_state)] = p.quant_state
    return copy.deepcopy(model, memo=shared)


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
    if plan.shard:
        mesh = init_device_mesh(ranks.device().type, (ranks.size(),))
        # Gathered in float32, a block would live on in autocast's copy, which FSDP cannot free.
        precision = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=precision)
        fully_shard(model, mesh=mesh, reshard_after_forward=True)  # or a teacher would go stale


def fingerprint(model: nn.Module) -> str:
    """A few numbers from every tensor: enough to tell, on resuming, if the model has changed."""
    sample = torch.cat([p.data.flatten()[:8].float() for p in model.parameters()])
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()
