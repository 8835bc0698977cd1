"""Which weights FTPO trains, and how fast, so that the rest of the model's behaviour stays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from .. import load
from ..config import LoraConfig
from ..data import Example
from ..model import Model

C = TypeVar("C", bound=LoraConfig)


def train_banned_rows_(
    optimizer: Optimizer, model: Model, rows: Sequence[Example], lr: float
) -> None:
    """Of the LM head, train only the rows of tokens that are rejected and never chosen, at `lr`.

    Such a token is unwanted in any context, and its own row is the most direct way to lower it.
    The blocks alone would do so by flattening every distribution, which makes the text stranger.
    """
    head = model.model.get_output_embeddings().weight
    if not (lr and head.requires_grad):
        return
    is_banned = torch.zeros(len(head), 1, device=head.device)
    is_banned[[int(row.sequences[0].ids[-1]) for row in rows]] = 1
    is_banned[[token for row in rows for token in row.extra.ids]] = 0
    if isinstance(head, DTensor):  # under --shard
        is_banned = distribute_tensor(is_banned, head.device_mesh, head.placements)

    def mask_gradient(*unused: Any) -> None:
        head.grad.mul_(is_banned)

    for group in optimizer.param_groups:
        group["params"] = [weight for weight in group["params"] if weight is not head]
    optimizer.add_param_group({"params": [head], "lr": lr, "weight_decay": 0.0})
    optimizer.register_step_pre_hook(mask_gradient)


def with_usual_adapter(config: C) -> C:
    """The last third of the blocks, which disturbs other text less than all of them do."""
    if not config.lora or config.lora_targets or load.adapter_config(config.model):
        return config
    model = load.meta_model(config.model, trust_remote_code=config.trust_remote_code)
    lm_head, targets = model.get_output_embeddings(), ["all-linear"]
    if lm_head.weight is not model.get_input_embeddings().weight:  # adapting it would untie it
        targets.append(load.name_of(model, lm_head))
    layers = config.lora_last_layers or math.ceil(len(load.decoder_layers(model)) / 3)
    return replace(config, lora_targets=targets, lora_last_layers=layers)
