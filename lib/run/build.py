"""Build a Model: load it, test it on its device, choose its attention, and wrap its blocks."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import frozen_blocks, load, prefix_tree, ranks
from ..batching import Layout
from ..config import LoraConfig, ModelConfig, Plan
from ..errors import UserError, error_context
from ..head import LogitTransform
from ..model import Model
from . import rounding


def loading_options(config: ModelConfig) -> dict[str, Any]:
    options = {"load_in_4bit": config.load_in_4bit, "trust_remote_code": config.trust_remote_code}
    return options | {"dtype": getattr(torch, config.dtype), "device": ranks.device()}


def lora_settings(config: LoraConfig, stops: Sequence[int]) -> load.Lora:
    targets, tokens = tuple(config.lora_targets), tuple(stops) if config.train_stop_tokens else ()
    return load.Lora(config.lora_r, config.lora_alpha, targets, config.lora_last_layers, tokens)


def build_model(
    config: LoraConfig, plan: Plan, stops: Sequence[int] = (), value_head: bool = False
) -> Model:
    """The model to train. `stops` are the end-of-turn tokens in the data."""
    with ranks.one_first():
        pretrained = load.trainable(
            config.model,
            lora=lora_settings(config, stops) if config.lora else None,
            from_scratch=config.from_scratch,
            seed=config.seed,
            **loading_options(config),
        )
    layout, transform = examine(pretrained, config, plan)
    digest = fingerprint(pretrained)
    if config.dtype == "bfloat16":
        rounding.dither_(pretrained, config.seed)  # or autocast would round small updates away
    frozen = None
    if layout.tree and not plan.shard:
        probe = layout.tree(prefix_tree.probe_sequences(pretrained))
        frozen = frozen_blocks.find(load.unwrap(pretrained), probe.inputs)
    dtype = getattr(torch, config.dtype)
    model = Model(pretrained, dtype, plan, layout, transform, value_head, frozen)
    model.digest = digest
    model.has_new_adapter = config.lora and not load.adapter_config(config.model)
    text_config = pretrained.config.get_text_config()
    if hasattr(text_config, "output_router_logits") and not config.lora:
        model.router_weight = getattr(text_config, "router_aux_loss_coef", 0.0)

    # Preallocate .grad, so that DDP makes it a view of its own buffer and holds no second copy.
    for weight in model.trainable().values():
        weight.grad = torch.zeros_like(weight)
    if not plan.shard:  # an empty parameter: DDP warns if find_unused_parameters finds none
        model.unused = nn.Parameter(torch.zeros(0, device=ranks.device()))
    return model


def build_frozen(name: str, config: ModelConfig, plan: Plan) -> Model:
    """A model that will only score or sample."""
    plan = replace(plan, shard=False)
    with ranks.one_first():
        pretrained = load.frozen(name, **loading_options(config))
    model = Model(
        pretrained, getattr(torch, config.dtype), plan, *examine(pretrained, config, plan)
    )
    model.digest = fingerprint(pretrained)
    return model


def examine(pretrained: Any, config: ModelConfig, plan: Plan) -> tuple[Layout, LogitTransform]:
    """Move the model to its device, test it there, and choose between a tree and padded rows."""
    if not plan.shard:  # FSDP moves one block at a time, so that no GPU holds them all
        pretrained.to(ranks.device())
    model, tree = load.unwrap(pretrained), None
    with error_context(f"cannot use this {model.config.model_type} model", Exception):
        transform = find_logit_transform(model)
        padded = prefix_tree.pad(prefix_tree.probe_sequences(model), model.device)
        if not prefix_tree.probe(model, padded)[1] <= 1e-3:  # recurrent layers leave rounding error
            raise UserError("it is not causal: its tokens see later ones")
    if config.attention != "padded":
        try:
            dtype = getattr(torch, config.dtype)
            tree = prefix_tree.enable(model, config.attention, ranks.device(), dtype)
        except prefix_tree.Unsupported as reason:
            if config.attention != "auto":
                raise UserError(f"cannot use --attention {config.attention}: {reason}") from None
            ranks.say(f"using padded rows, since {reason}")
    if len(set(ranks.gather(tree and tree.min_shared_prefix))) > 1:  # they would cut batches apart
        raise UserError("not every rank's device runs FlexAttention; pass --attention tiles")
    if tree and tree.fallback:
        ranks.say(tree.fallback)
    return Layout(tree, plan.micro_tokens, plan.micro_logits), transform


@torch.no_grad()
def find_logit_transform(model: Any) -> LogitTransform:
    """Replace the head's output with known numbers, and see what comes out as logits."""
    head, ids = model.get_output_embeddings(), torch.tensor([[5, 6]], device=model.device)
    known = torch.linspace(-100, 100, head.weight.shape[0], device=model.device)
    tiny, huge = 2.0**-20, 2.0**40  # one shows the scale, and the other the cap
    known[0], known[1] = tiny, huge
    with head.register_forward_hook(lambda module, inputs, out: known.expand_as(out).clone()):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    scale, top = logits[0].item() / tiny, logits[1].item()
    transform = LogitTransform(scale, cap=top if top < scale * huge / 2 else None)
    if logits.shape != known.shape or not torch.allclose(transform(known), logits, 1e-4, 1e-6):
        raise UserError("its logits are not a scaled or capped copy of its head's output")
    return transform


def fingerprint(model: nn.Module) -> str:
    """A few numbers from every tensor: enough to tell, on resuming, if the model has changed."""
    sample = torch.cat([p.data.flatten()[:8].float() for p in model.parameters()])
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()
