"""Experiments on a freshly loaded model, in place of a list of the families that we know.

They find how it finishes its logits and whether it can take a prefix tree. A model that fails
them gets the padded layout, or is refused.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import ranks
from .errors import UserError, blame
from .forward import Squash, run_body
from .layouts import Packed, Padded


def sequences(model: Any) -> list[np.ndarray]:
    """Two branches from one prefix, and a stranger. Special tokens would magnify rounding."""
    middle = model.get_input_embeddings().weight.shape[0] // 2
    return [middle + np.array(ids) for ids in ([0, 1, 2, 3], [0, 1, 4, 5, 6], [7, 8, 9])]


@torch.no_grad()
def find_squash(model: Any) -> Squash:
    """Swap known numbers in for the head's output, and see what comes out as logits."""
    head, ids = model.get_output_embeddings(), torch.tensor([[5, 6]], device=model.device)
    ramp = torch.linspace(-100, 100, head.weight.shape[0], device=model.device)
    tiny, huge = 2.0**-20, 2.0**40
    ramp[0], ramp[1] = tiny, huge
    with head.register_forward_hook(lambda module, inputs, out: ramp.expand_as(out).clone()):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    scale, top = logits[0].item() / tiny, logits[1].item()
    squash = Squash(scale, cap=top if top < scale * huge / 2 else None)
    if logits.shape != ramp.shape or not torch.allclose(squash(ramp), logits, 1e-4, 1e-6):
        raise UserError("its logits are not a scaled or capped copy of its head's output")
    return squash


def trial(model: Any, layout: Padded | Packed) -> tuple[Tensor, bool]:
    """The hidden states of sequences(), and whether a token depends on one that it must not see."""
    inputs, paths = layout(sequences(model))
    nudge = torch.zeros(inputs["input_ids"].numel(), 1, device=model.device, requires_grad=True)

    def nudged(module: nn.Module, ids: Any, embeddings: Tensor) -> Tensor:
        noise = torch.linspace(-1, 1, embeddings.shape[-1], device=nudge.device)
        return embeddings + (nudge * noise).view_as(embeddings).to(embeddings.dtype)

    with model.get_input_embeddings().register_forward_hook(nudged):
        hidden = run_body(model, **inputs)[0].float()
    seen = paths[1][:-1]  # a token with a sibling before it, and its own future after
    (gradient,) = torch.autograd.grad(hidden[seen[-1]].sin().sum(), nudge)
    influence = gradient[:, 0].abs().cpu().numpy()
    # A recurrent layer's running sums leave rounding error where attention leaves exact zeros.
    noise = 1e-3 * influence.max() if isinstance(layout, Padded) else 0
    return hidden[np.concatenate(paths)].detach(), not np.delete(influence, seen).max() <= noise


def why_no_tree(model: Any, layout: Packed, expected: Tensor) -> str | None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    try:
        set_attention(model, "tree")
        if model.config.get_text_config()._attn_implementation != "tree":
            return "its attention cannot be replaced"
        hidden, leaks = trial(model, layout)
        if model.dtype != torch.float32:  # two kernels round too differently to be compared
            alone = [run_body(model, **layout([ids])[0])[0][: len(ids)] for ids in sequences(model)]
            expected = torch.cat(alone).detach().float()
    except Exception as error:  # whatever it does with the tree, it does not do it right
        return str(error) if isinstance(error, NotImplementedError) else "it fails on a tree"
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.02
    if leaks or not (hidden - expected).norm() <= tolerance * expected.norm():
        return "its sequences would not score as they do alone"
    return None


def set_attention(model: Any, name: str) -> None:
    nested = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if nested else name)


def examine(model: Any) -> tuple[Squash, Padded | Packed]:
    """Leaves the model with the attention that its layout needs."""
    config = model.config.get_text_config()
    own_attention, window = config._attn_implementation, getattr(config, "sliding_window", None)
    with blame(f"cannot train this {config.model_type} model", Exception):
        squash = find_squash(model)
        expected, leaks = trial(model, Padded(model.device))
        if leaks:
            raise UserError("it is not causal: its tokens see later ones")
    device = ranks.device()
    if reason := why_no_tree(model, Packed(model.device, window, flex=False), expected):
        ranks.say(f"using padded rows, since {reason}")
        set_attention(model, own_attention)
        return squash, Padded(device)
    head_size = config.hidden_size // config.num_attention_heads  # FlexAttention's least is 16
    return squash, Packed(device, window, flex=device.type == "cuda" and head_size >= 16)
