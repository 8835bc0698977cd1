"""LoRA through peft: which layers get an adapter, and folding one back in."""

from argparse import Namespace as Args
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from . import ranks
from .errors import UserError, blame


def plain(model: Any) -> Any:
    """The transformers model, with any adapter still inside it."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def text_model(model: Any) -> list[nn.Module]:
    """All of a language model; of a multimodal one, the parts that text passes through."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def blocks(model: Any) -> nn.ModuleList:
    """The stack of repeated layers."""
    lists = [m for m in text_model(plain(model))[0].modules() if isinstance(m, nn.ModuleList)]
    return max(lists, key=lambda stack: sum(p.numel() for p in stack.parameters()))


def targets(model: Any, args: Args, adapt_head: bool) -> list[str]:
    """The full names of the layers to adapt, and of any weights that hold a stack of experts."""
    head, stack = model.get_output_embeddings(), blocks(model)
    scope = stack[-args.lora_last_layers :] if args.lora_last_layers else text_model(model)[0]
    inside, linear, heads = set(scope.modules()), [], []
    for name, module in model.named_modules():
        if module is head:
            heads.append(name)
        elif module in inside and type(module) in (nn.Linear, Conv1D):
            # Mamba's kernels read these weights directly, and would bypass an adapter.
            parent = type(model.get_submodule(name.rpartition(".")[0])).__name__
            if not (parent.endswith("Mixer") and name.endswith(("out_proj", "dt_proj"))):
                linear.append(name)
        elif module in inside and name.endswith("experts"):
            weights = module.named_parameters(name, recurse=False)
            linear += [full for full, weight in weights if weight.ndim == 3]

    found = []
    wanted = args.lora_targets or ["all-linear", *(heads if adapt_head else [])]
    for part in ",".join(wanted).split(","):
        matches = [name for name in linear + heads if f".{part}." in f".{name}."]
        if not (matches := linear if part == "all-linear" else matches):
            known = sorted({name.rpartition(".")[2] for name in linear + heads})
            raise UserError(f"--lora-targets {part} matches nothing; there are {', '.join(known)}")
        found += matches
    return sorted(set(found))


def add(model: Any, args: Args, adapt_head: bool) -> Any:
    names, weights = targets(model, args, adapt_head), dict(model.named_parameters())
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        target_modules=[name for name in names if name not in weights],
        target_parameters=[name for name in names if name in weights] or None,
    )
    with blame("peft cannot adapt this model", ValueError):
        return peft.get_peft_model(model, settings)


def continued(model: Any, args: Args) -> Any:
    own = model.peft_config["default"]
    shape_differs = args.lora_r not in (64, own.r) or args.lora_alpha not in (128, own.lora_alpha)
    if shape_differs or args.lora_targets or args.lora_last_layers:
        raise UserError(
            "--lora continues the adapter in --model, whose rank and layers are fixed; "
            "drop the other --lora flags, or start from a model saved with --merge"
        )
    ranks.say(f"continuing the adapter in {args.model}, on its own layers")
    return model


def leave_casts_to_autocast(model: Any) -> None:
    """peft widens each adapter's input to float32, which autocast would only narrow again."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def merged(model: Any) -> Any:
    """Whole weights. A head with an adapter is first untied, or the embeddings would move too."""
    inner = plain(model)
    head = getattr(inner.get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is inner.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        inner.config.tie_word_embeddings = False
        inner.config.get_text_config().tie_word_embeddings = False
    with torch.no_grad():
        return model.merge_and_unload()
