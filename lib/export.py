"""Save a trained model as a folder that plain transformers, or peft, loads."""

import copy
import json
import shutil
from argparse import Namespace as Args
from pathlib import Path
from typing import Any

import torch

from . import load, lora, ranks
from .checkpoint import Tensors, on_first_rank
from .data import Data
from .folder import staged
from .policy import Policy, fill, hollow

TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "chat_template.*", "*processor_config.json", "*.py",
)  # fmt: skip


def amend(path: Path, source: Path, **changes: Any) -> None:
    fields = json.loads(source.read_text(encoding="utf-8")) if source.exists() else {}
    path.write_text(json.dumps(fields | changes, indent=2) + "\n")


def save_weights(model: Any, source: Path, folder: Path) -> None:
    """Each tensor takes the source's dtype only if that changes no value.

    A fine-tune often moves a weight by less than bfloat16 can show, so trained ones stay float32.
    """
    original = json.loads((source / "config.json").read_text())
    narrow = dtype = getattr(
        torch, original.get("dtype") or original.get("torch_dtype") or "float32"
    )
    for weight in model.parameters():
        if torch.equal(weight.to(narrow).to(weight.dtype), weight):
            weight.data = weight.to(narrow)
        else:
            dtype = torch.float32
    model.save_pretrained(folder)
    # Newer libraries rename config fields, RoPE's among them, which older readers then reset.
    same_kind = original["model_type"] == model.config.model_type
    name = str(dtype).removeprefix("torch.")
    changes: dict[str, Any] = {"dtype": name, "torch_dtype": name}
    changes["tie_word_embeddings"] = (
        model.get_output_embeddings().weight is model.get_input_embeddings().weight
    )
    if same_kind and "text_config" in original:
        changes["text_config"] = original["text_config"] | changes
    amend(folder / "config.json", (source if same_kind else folder) / "config.json", **changes)


def save_tokenizer(model: Any, args: Args, data: Data, folder: Path) -> None:
    """The source's own files, the template that was used, and the stop tokens that were trained."""
    source = load.tokenizer_folder(args.model)
    for path in {path for pattern in TOKENIZER_FILES for path in source.glob(pattern)}:
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    if isinstance(template := data.tokenizer.chat_template, str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        path = folder / "tokenizer_config.json"
        amend(path, path, chat_template=template)

    settings = copy.deepcopy(model.generation_config)
    known = settings.eos_token_id if settings.eos_token_id is not None else []
    known = known if isinstance(known, list) else [known]
    settings.eos_token_id = list(dict.fromkeys(data.stops + known)) or None
    if args.lora and not args.merge and not set(data.stops) <= set(known):
        ranks.say(
            "transformers takes an adapter's stop tokens from its base, which lacks this one's: "
            "generate with the GenerationConfig in this folder, or save with --merge"
        )
    settings._from_model_config = False  # or loading would take the stop tokens from there
    settings.to_json_file(folder / "generation_config.json")


def save(policy: Policy, trained: Tensors, args: Args, data: Data, folder: Path) -> None:
    """The model with `trained` for its trainable weights. Every rank must call it."""
    frozen = {} if args.lora else dict(policy.scorer.named_parameters())
    weights = on_first_rank(frozen | dict(trained))
    if ranks.rank() == 0:
        scorer = hollow(policy.skeleton)
        fill(scorer, weights)
        model, source = scorer.model, load.folder(load.base_of(args.model))
        with staged(folder) as scratch:
            if args.lora:
                adapter = scratch / "adapter" if args.merge else scratch
                model.save_pretrained(adapter, save_embedding_layers=False)
                (adapter / "README.md").unlink(missing_ok=True)  # peft's blank model card
                save_tokenizer(model, args, data, adapter)
            if args.merge:
                # From the source again: the base was rounded to bfloat16 for training.
                model = lora.merged(
                    load.pretrained(str(adapter), torch.float32, args.trust_remote_code)
                )
            if args.merge or not args.lora:
                settings, model.generation_config = (
                    model.generation_config,
                    type(model.generation_config)(),
                )
                save_weights(model, source, scratch)  # which would refuse some published settings
                model.generation_config = settings
                save_tokenizer(model, args, data, scratch)
    ranks.wait()
