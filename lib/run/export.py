"""Save trained weights as a folder that transformers, vLLM and llama.cpp serve as trained.

No live model is needed: whatever was not trained is read from the source again.
"""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from .. import load, ranks
from ..config import LoraConfig
from ..errors import UserError
from .folder import staged

KEPT_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "tekken.json", "chat_template.*", "additional_chat_templates/*",
    "*processor_config.json", "*.py", "LICEN[CS]E*", "NOTICE*",
)  # fmt: skip
MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_*.json", "adapter_*.safetensors")
DRAFT_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def save(
    folder: Path,
    weights: Mapping[str, Tensor],  # by their names in load.trainable's model
    config: LoraConfig,
    stops: list[int],  # the terminators that were trained
    chat_template: Any,
) -> None:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise UserError(f"{name} is not finite, so no model was saved; lower --lr")
    skeleton = load.meta_model(config.model, trust_remote_code=config.trust_remote_code)
    base_stops = load.stop_tokens(
        load.generation_config(load.base_of(config.model), skeleton.config)
    )
    generation = skeleton.generation_config
    all_stops = list(dict.fromkeys(stops + load.stop_tokens(generation)))
    new_stops = [token for token in all_stops if token not in base_stops]

    source = config.model
    if config.lora:
        settings, tensors = adapter_of(skeleton, weights, config, stops)
        reason = reason_to_merge(skeleton, settings, tensors, config, new_stops)
        merge = config.merge or reason
        destination = folder / "adapter" if merge else folder
    generation.eos_token_id = all_stops or None
    generation._from_model_config = False  # or loading would take the stop tokens from there

    if config.lora:  # safe on the disk before any merge, which needs far more memory
        with staged(destination) as scratch:
            settings.save_pretrained(scratch)
            save_file(tensors, scratch / "adapter_model.safetensors", {"format": "pt"})
            save_small_files(scratch, config, generation, new_stops, chat_template)
            remove_stale_files(destination, scratch)
        if not merge:
            return
        if not config.merge:
            ranks.say(f"merging the adapter, since {reason}; it is also kept in {destination}")
        source = str(destination)

    model = whole_model(source, {} if config.lora else weights, config)
    with staged(folder) as scratch:
        save_weights(scratch, model, config, all_stops if new_stops else [])
        save_small_files(scratch, config, generation, new_stops, chat_template)
        remove_stale_files(folder, scratch)


def remove_stale_files(folder: Path, scratch: Path) -> None:
    """An earlier save's shards or adapter would be loaded along with the new files."""
    for pattern in MODEL_FILES:
        for path in folder.glob(pattern):
            if not (scratch / path.name).exists():
                path.unlink()


def adapter_of(
    skeleton: Any, weights: Mapping[str, Tensor], config: LoraConfig, stops: list[int]
) -> tuple[Any, dict[str, Tensor]]:
    """The adapter's settings and tensors, as peft stores them."""
    stored: dict[str, Tensor] = {}
    if load.adapter_config(config.model) and not config.from_scratch:
        settings, stored = load.stored_adapter(skeleton, config.model)
    else:
        tokens = tuple(stops) if config.train_stop_tokens else ()
        targets = tuple(config.lora_targets)
        lora = load.Lora(config.lora_r, config.lora_alpha, targets, config.lora_last_layers, tokens)
        settings = load.new_adapter(skeleton, lora)
    model = load.with_adapter(skeleton, settings)
    require_same_names(model, weights)
    trained = peft.get_peft_model_state_dict(model, dict(weights), save_embedding_layers=False)
    embeddings = {key: weight for key, weight in stored.items() if ".lora_" not in key}
    base = load.base_of(config.model)
    settings.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    settings.inference_mode = True
    return settings, {key: w.contiguous().clone() for key, w in (embeddings | trained).items()}


def require_same_names(model: Any, weights: Mapping[str, Tensor]) -> None:
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if odd := trainable ^ weights.keys():
        raise UserError(f"the trained weights do not match the model, as at {min(odd)}")


def reason_to_merge(
    model: Any, settings: Any, tensors: Mapping[str, Tensor], config: LoraConfig, stops: list[int]
) -> str | None:
    """Why the adapter alone would not serve as it was trained, if it would not."""
    if stops:
        return "servers take their stop tokens from the base, which lacks the one that was trained"
    if config.load_in_4bit and not load.is_4bit(config.model):
        return "it was trained against 4-bit weights, which its base does not have"
    blocks = load.name_of(model, load.decoder_layers(model))
    plain_lora = rf".*\.{blocks}\..*\.lora_[AB]\.weight"
    if settings.target_parameters or not all(re.fullmatch(plain_lora, key) for key in tensors):
        return "vLLM or llama.cpp would drop what it holds besides the blocks' linear layers"
    is_rescaled = settings.use_rslora or settings.rank_pattern or settings.alpha_pattern
    if is_rescaled or settings.init_lora_weights not in (True, False, "gaussian"):
        return "vLLM or llama.cpp would ignore its variant of LoRA"
    return None


def narrowed(weight: Tensor, source: Tensor, generator: torch.Generator | None) -> Tensor:
    """A float32 weight at its source's precision: rounded stochastically, given a generator."""
    grid = load.grid_of(source) if source.ndim >= 2 else source.dtype
    if generator and grid in load.DROPPED_BITS:
        weight = load.dithered(weight, grid, generator)
    return weight.to(grid).to(source.dtype)


@torch.no_grad()
def whole_model(source: str, weights: Mapping[str, Tensor], config: LoraConfig) -> Any:
    """The source in its own dtype, with its adapter merged and then these weights put in."""
    trust = config.trust_remote_code
    generator = torch.Generator().manual_seed(config.seed + 1)  # not the noise of load.dither_
    dtype = load.config(source, trust_remote_code=trust).dtype
    if config.from_scratch:
        model = load.trainable(
            source,
            dtype=torch.float32,
            from_scratch=True,
            seed=config.seed,
            trust_remote_code=trust,
        ).to(dtype)
    elif config.load_in_4bit or load.is_4bit(source):  # the weights that were trained against
        model = load.base_model(source, getattr(torch, config.dtype), True, "cpu", trust)
        model = model.dequantize().to(dtype)
    else:
        model = load.base_model(source, dtype or "auto", False, "cpu", trust)
    if load.adapter_config(source):
        model = merged(load.with_stored_adapter(model, source), model.dtype, generator)

    # What autocast rounded to nearest was validated so; the rest was validated in float32.
    rounded = set(load.autocast_matrices(model)) if config.dtype == "bfloat16" else set()
    for name, trained in weights.items():
        weight = model.get_parameter(name)
        weight.data = narrowed(trained, weight, None if weight in rounded else generator)
    return model


def merged(model: Any, dtype: torch.dtype, generator: torch.Generator) -> Any:
    """Merge in float32, a layer at a time. Rounding to nearest would undo a small update."""
    load.untie_adapted_head_(load.unwrap(model))
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            sources = {weight: weight.data for weight in layer.get_base_layer().parameters()}
            for weight, source in sources.items():
                weight.data = source.to(torch.float32, copy=True)
            layer.merge()
            for weight, source in sources.items():
                weight.data = narrowed(weight.data, source, generator)
    model = model.unload()
    for weight in model.parameters():
        if weight.requires_grad:  # a whole layer that the adapter held
            weight.data = narrowed(weight.data, weight.to(dtype), generator)
    return model


def draft_layers(model: Any, source: Path) -> dict[str, Tensor]:
    """Layers for multi-token prediction, which a config declares but transformers skips."""
    last = model.config.get_text_config().num_hidden_layers
    tensors = {}
    for path in source.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in list(file.keys()):
                if re.match(rf"(model\.)?(mtp|(language_model\.)?layers\.{last})\.", key):
                    tensors[key] = file.get_tensor(key)
    return tensors


def save_weights(folder: Path, model: Any, config: LoraConfig, stops: list[int]) -> None:
    # Newer libraries rename config fields, RoPE's among them, which older readers then reset.
    # So the source's config.json is kept, and amended.
    source = load.folder(load.base_of(config.model))
    fields = json.loads((source / "config.json").read_bytes())
    is_quantized = fields.pop("quantization_config", None)
    drafts = {} if is_quantized or config.from_scratch else draft_layers(model, source)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    dtype = str(embedding.dtype).removeprefix("torch.")
    text_fields = fields.get("text_config", fields)
    for part in (fields, text_fields):
        part.update(dtype=dtype, torch_dtype=dtype, tie_word_embeddings=head is embedding)
        part.update({count: 0 for count in DRAFT_LAYER_COUNTS if count in part and not drafts})
        if stops:
            part["eos_token_id"] = stops
    text_fields["vocab_size"] = model.config.get_text_config().vocab_size
    model.generation_config = GenerationConfig()  # saving refuses some published ones
    model.save_pretrained(folder, state_dict=model.state_dict() | drafts)
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def amend(path: Path, **changes: Any) -> None:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes, indent=2) + "\n")


def save_small_files(
    folder: Path, config: LoraConfig, generation: Any, new_stops: list[int], chat_template: Any
) -> None:
    """The source's tokenizer and licence, the template and stop tokens as trained, and a card."""
    source = load.folder_with(config.model, "tokenizer*")
    for path in {path for pattern in KEPT_FILES for path in source.glob(pattern) if path.is_file()}:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if isinstance(chat_template, str):
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        amend(folder / "tokenizer_config.json", chat_template=chat_template)
    if new_stops:  # llama.cpp stops on the tokenizer's EOS
        tokenizer = load.tokenizer(config.model, trust_remote_code=config.trust_remote_code)
        eos = tokenizer.convert_ids_to_tokens(new_stops[0])
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            amend(folder / name, eos_token=eos)
    generation.to_json_file(folder / "generation_config.json")
    base = load.base_of(config.model)
    origin = "" if Path(base).is_dir() else f"base_model: {base}\n"  # the Hub refuses a path
    card = f"---\n{origin}tags: [plaintune]\n---\nTrained with plaintune, from {Path(base).name}.\n"
    (folder / "README.md").write_text(card, encoding="utf-8")
