"""A tokenizer and a model, from a Hub id, a model's folder or an adapter's folder."""

import json
from argparse import Namespace as Args
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from . import lora, ranks
from .errors import UserError, blame
from .files import open_text

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]


@cache
def folder(name: str) -> Path:
    """Where a model's config and tokenizer lie. No weights are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=SMALL_FILES))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"{name} is neither a folder nor a model to be had on the Hub ({cause})"
        ) from error


def base_of(name: str) -> str:
    """The model under an adapter; any other model is its own base."""
    path = folder(name) / "adapter_config.json"
    return json.loads(path.read_text())["base_model_name_or_path"] if path.exists() else name


def tokenizer_folder(name: str) -> Path:
    return folder(name if any(folder(name).glob("tokenizer*")) else base_of(name))


def config(name: str, trust: bool) -> Any:
    path = folder(base_of(name)) / "config.json"
    if not path.exists():
        raise UserError(f"{name} has no config.json; is it a model's folder, from a finished run?")
    with blame(f"cannot load {name}", ValueError):
        fields = json.loads(path.read_text())
        is_known = fields.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in fields and not (is_known or trust):
            raise UserError("it runs code of its own; pass --trust-remote-code to allow that")
        if "quantization_config" in fields:
            raise UserError("it is quantised; use the model's unquantised weights")
        return AutoConfig.from_pretrained(path.parent, trust_remote_code=trust)


def longest_sequence(text_config: Any) -> int | None:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, the frequencies follow the longest sequence in the batch, not each one's own.
        return rope["original_max_position_embeddings"]
    limit = getattr(text_config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def tokenizer(args: Args) -> Any:
    source = tokenizer_folder(args.model)
    if not any(source.glob("tokenizer*")):
        raise UserError(f"{args.model} has no tokenizer files")
    with blame(f"cannot load the tokenizer of {args.model}", ValueError, ImportError):
        loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=args.trust_remote_code)
    if args.chat_template:
        with open_text(args.chat_template) as file:
            loaded.chat_template = file.read()
    return loaded


def pretrained(name: str, dtype: torch.dtype, trust: bool) -> Any:
    """A model on the CPU. Given an adapter's folder, that adapter is on it, and trainable."""
    base, settings = base_of(name), config(name, trust)
    with blame(f"cannot load {name}", Exception):
        model, report = AutoModelForCausalLM.from_pretrained(
            str(Path(base).resolve()) if Path(base).is_dir() else base,  # an adapter records this
            dtype=dtype,
            trust_remote_code=trust,
            output_loading_info=True,
            **attention(settings),
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"it lacks {len(missing)} weights of a causal LM, such as {missing[0]}")
        if (folder(name) / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder(name))
        if base == name:
            return model
        return peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")


def frozen(name: str, args: Args) -> Any:
    """A model that will only score or generate."""
    with ranks.one_first():
        net = pretrained(name, getattr(torch, args.dtype), args.trust_remote_code)
    return net.requires_grad_(False).eval()


def stop_tokens(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def attention(settings: Any) -> dict[str, str]:
    """PyTorch's fused attention cannot soft-cap its scores, and some versions skip the cap."""
    capped = getattr(settings.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if capped else {}


def model(args: Args, adapt_head: bool = False) -> Any:
    """The model to train, on the CPU: float32 where it is trainable, and with dropout off."""
    transformers.set_seed(args.seed)
    trust = args.trust_remote_code
    if getattr(args, "from_scratch", False):
        settings = config(args.model, trust)
        net = AutoModelForCausalLM.from_config(
            settings, dtype=torch.float32, trust_remote_code=trust, **attention(settings)
        )
    else:
        dtype = getattr(torch, args.dtype) if args.lora else torch.float32
        with ranks.one_first():
            net = pretrained(args.model, dtype, trust)

    has_adapter = isinstance(net, peft.PeftModel)
    if args.lora:
        net = lora.continued(net, args) if has_adapter else lora.add(net, args, adapt_head)
    else:
        net = lora.merged(net) if has_adapter else net
        net.requires_grad_(False)  # a vision or audio tower stays as it is
        for part in lora.text_model(net):
            part.requires_grad_(True)
    return net.eval()
