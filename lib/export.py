"""Save a trained model as a folder that plain transformers, or peft, loads."""

import copy
import json
import shutil
from argparse import Namespace as Args
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from . import load, lora, ranks
from .checkpoint import Tensors, on_first_rank
from .data import Data
from .folder import staged
from .policy import Policy
from .wrapping import fill, hollow

TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "chat_template.*", "*processor_config.json", "*.py",
)  # fmt: skip


def amend(path: Path, source: Path, **changes: Any) -> None:
    fields = json.loads(source.read_text(encoding="utf-8")) if source.exists() else {}
    path.write_text(json.dumps(fields | changes, indent=2) + "\n")


def narrow(model: Any, dtype: torch.dtype) -> torch.dtype:
    """Give each tensor the source's dtype if that changes no value. Returns the widest left.

    A fine-tune often moves a weight by less than bfloat16 can show, so trained ones stay float32.
    """
    for weight in model.parameters():
        if torch.equal(weight.to(dtype).to(weight.dtype), weight):
            weight.data = weight.to(dtype)
    return dtype if all(weight.dtype == dtype for weight in model.parameters()) else torch.float32


def save_weights(model: Any, source: Path, folder: Path) -> None:
    original = json.loads((source / "config.json").read_text())
    name = original.get("dtype") or original.get("torch_dtype") or "float32"
    name = str(narrow(model, getattr(torch, name))).removeprefix("torch.")
    model.generation_config = GenerationConfig()  # saving refuses some published ones
    model.save_pretrained(folder)

    # Newer libraries rename config fields, RoPE's among them, which older readers then reset.
    # So the source's config is kept, unless this is only the text model out of it.
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    changes: dict[str, Any] = {"dtype": name, "torch_dtype": name, "tie_word_embeddings": tied}
    if original["model_type"] != model.config.model_type:
        source = folder
    elif "text_config" in original:
        changes["text_config"] = original["text_config"] | changes
    amend(folder / "config.json", source / "config.json", **changes)


def save_tokenizer(settings: Any, args: Args, data: Data, folder: Path) -> None:
    """The source's own files, the template that was used, and the generation settings."""
    source = load.tokenizer_folder(args.model)
    for path in {path for pattern in TOKENIZER_FILES for path in source.glob(pattern)}:
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    if isinstance(template := data.tokenizer.chat_template, str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        path = folder / "tokenizer_config.json"
        amend(path, path, chat_template=template)
    settings.to_json_file(folder / "generation_config.json")


def with_stops(settings: Any, args: Args, data: Data) -> Any:
    """The model's generation settings, stopping also on the terminators that were trained."""
    settings, known = copy.deepcopy(settings), load.stop_tokens(settings)
    settings.eos_token_id = list(dict.fromkeys(data.stops + known)) or None
    settings._from_model_config = False  # or loading would take the stop tokens from there
    if args.lora and not args.merge and not set(data.stops) <= set(known):
        ranks.say(
            "transformers takes an adapter's stop tokens from its base, which lacks this one's: "
            "generate with the GenerationConfig in this folder, or save with --merge"
        )
    return settings


def save(policy: Policy, trained: Tensors, args: Args, data: Data, folder: Path) -> None:
    """The model with `trained` for its trainable weights. Every rank must call it."""
    frozen = {} if args.lora else dict(policy.scorer.named_parameters())
    weights = on_first_rank(frozen | dict(trained))
    if ranks.rank() == 0:
        scorer = hollow(policy.skeleton)
        fill(scorer, weights)
        model = scorer.model
        settings = with_stops(model.generation_config, args, data)
        if args.lora:  # safe on the disk before any merge, which needs far more memory
            with staged(folder / "adapter" if args.merge else folder) as scratch:
                model.save_pretrained(scratch, save_embedding_layers=False)
                (scratch / "README.md").unlink(missing_ok=True)  # peft's blank model card
                save_tokenizer(settings, args, data, scratch)
        if args.merge:  # on the source's weights again, since training rounded them
            model = load.pretrained(str(folder / "adapter"), torch.float32, args.trust_remote_code)
            model = lora.merged(model)
        if args.merge or not args.lora:
            with staged(folder) as scratch:
                save_weights(model, load.folder(load.base_of(args.model)), scratch)
                save_tokenizer(settings, args, data, scratch)
    ranks.wait()
