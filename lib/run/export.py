"""Save trained weights as a folder that transformers, vLLM and llama.cpp serve as trained.

No live model is needed: whatever was not trained is read from the source again.
"""

import copy
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
from . import rounding
from .build import lora_settings
from .folder import staged

TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "tekken.json", "chat_template.*", "additional_chat_templates/*", "*.py",
)  # fmt: skip
BASE_FILES = ("*processor_config.json", "*.py", "LICEN[CS]E*", "NOTICE*")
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
    base_generation = load.generation_config(load.base_of(config.model), skeleton.config)
    generation = copy.deepcopy(skeleton.generation_config)
    generation.eos_token_id = list(dict.fromkeys(stops + load.stop_tokens(generation))) or None
    generation._from_model_config = False  # or loading would take the stop tokens from there
    base_stops = load.stop_tokens(base_generation)
    new_stops = [token for token in load.stop_tokens(generation) if token not in base_stops]

    @contextmanager
    def model_folder(path: Path) -> Iterator[Path]:
        with staged(path) as scratch:
            yield scratch
            save_small_files(scratch, config, chat_template, new_stops)
            generation.to_json_file(scratch / "generation_config.json")
            for pattern in MODEL_FILES:  # an earlier save's would be loaded along with these
                for stale in path.glob(pattern):
                    stale.unlink()

    if not config.lora:
        model = source_model(config, config.model)
        put_weights(model, weights, config)
    else:
        settings, tensors = adapter_of(skeleton, weights, config, stops)
        reason = reason_to_merge(settings, tensors, config, new_stops)
        # The adapter is safe on the disk before any merge, which needs far more memory.
        with model_folder(folder / "adapter" if config.merge or reason else folder) as scratch:
            settings.save_pretrained(scratch)
            save_file(tensors, scratch / "adapter_model.safetensors", {"format": "pt"})
        if not (config.merge or reason):
            shutil.rmtree(folder / "adapter", ignore_errors=True)  # an earlier save's
            return
        if not config.merge:
            ranks.say(f"merging the adapter, since {reason}; it is also kept in adapter/")
        model = source_model(config, str(folder / "adapter"))
    with model_folder(folder) as scratch:
        save_weights(scratch, model, config, generation.eos_token_id if new_stops else None)


def adapter_of(
    skeleton: Any, weights: Mapping[str, Tensor], config: LoraConfig, stops: list[int]
) -> tuple[Any, dict[str, Tensor]]:
    """The adapter's settings and tensors, as peft stores them."""
    if load.adapter_config(config.model):
        settings, stored = load.stored_adapter(skeleton, config.model)
    else:
        settings, stored = load.new_adapter(skeleton, lora_settings(config, stops)), {}
    model = load.with_adapter(skeleton, settings)
    if odd := weights.keys() ^ {name for name, w in model.named_parameters() if w.requires_grad}:
        raise UserError(f"the trained weights do not match the adapter, as at {min(odd)}")
    trained = peft.get_peft_model_state_dict(model, dict(weights), save_embedding_layers=False)
    embeddings = {key: weight for key, weight in stored.items() if ".lora_" not in key}

    base = load.base_of(config.model)
    settings.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    settings.inference_mode = True
    names = settings.target_modules
    if isinstance(names, set):  # AutoModelForCausalLM may load the text model alone
        names |= {name.replace("model.language_model.", "model.") for name in names}
    return settings, {key: w.contiguous().clone() for key, w in (embeddings | trained).items()}


def reason_to_merge(
    settings: Any, tensors: Mapping[str, Tensor], config: LoraConfig, new_stops: list[int]
) -> str | None:
    """Why the adapter alone would not serve as it was trained, if it would not."""
    if new_stops:
        return "servers take their stop tokens from the base, which lacks the one that was trained"
    if config.load_in_4bit and not load.is_4bit(config.model):
        return "it was trained against 4-bit weights, which its base does not have"
    in_blocks = all(re.search(r"\.\d+\..*\.lora_[AB]\.weight$", key) for key in tensors)
    if settings.target_parameters or not in_blocks:
        return "vLLM or llama.cpp would drop what it holds besides the blocks' linear layers"
    is_rescaled = settings.use_rslora or settings.rank_pattern or settings.alpha_pattern
    if is_rescaled or settings.init_lora_weights not in (True, False, "gaussian"):
        return "vLLM or llama.cpp would ignore its variant of LoRA"
    return None


@torch.no_grad()
def source_model(config: LoraConfig, name: str) -> Any:
    """The weights that were trained against, in the source's dtype, with any adapter merged."""
    base, trust = load.base_of(name), config.trust_remote_code
    dtype = load.config(base, trust_remote_code=trust).dtype
    if config.from_scratch:
        torch.manual_seed(config.seed)
        model = load.random_model(base, trust).to(dtype)
    elif load.is_4bit(base):
        model = load.frozen(base, dtype=dtype or torch.bfloat16, trust_remote_code=trust)
        model = model.dequantize(model.dtype)
    else:
        model = load.frozen(base, dtype=dtype or "auto", trust_remote_code=trust)
        if config.load_in_4bit:
            round_to_nf4_(model, getattr(torch, config.dtype))
    return model if base == name else merged(model, name, config.seed)


def merged(model: Any, adapter: str, seed: int) -> Any:
    """Merge in float32, a layer at a time. Rounding to nearest would undo a small update."""
    dtype, generator = model.dtype, torch.Generator().manual_seed(seed + 1)  # not dither_'s noise
    model = load.with_stored_adapter(model, adapter)
    load.untie_adapted_head_(load.unwrap(model))
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            sources = {weight: weight.data for weight in layer.get_base_layer().parameters()}
            for weight, source in sources.items():
                weight.data = source.to(torch.float32, copy=True)
            layer.merge()
            for weight, source in sources.items():
                weight.data = narrowed(weight.data, source, generator)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        model = model.merge_and_unload()
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype != dtype:  # a whole layer that the adapter held
            weight.data = narrowed(weight.data, weight.to(dtype), generator)
    return model


def round_to_nf4_(model: Any, dtype: torch.dtype) -> None:
    """The values that --load-in-4bit computed with. Only one layer is on the device at a time."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    layers = dict(model.named_modules())
    for name in layers.keys() & load.linear_layers(model, load.text_parts(model)[0]):
        layer = layers[name]
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T  # GPT-2's
        values = weight.to(ranks.device(), dtype).contiguous()
        packed, state = quantize_4bit(values, quant_type="nf4", compress_statistics=True)
        weight.copy_(dequantize_4bit(packed, state))


def put_weights(model: Any, weights: Mapping[str, Tensor], config: LoraConfig) -> None:
    parameters = dict(model.named_parameters())
    text = {weight for part in load.text_parts(model) for weight in part.parameters()}
    if odd := weights.keys() ^ {name for name, weight in parameters.items() if weight in text}:
        raise UserError(f"the trained weights do not match the model, as at {min(odd)}")
    # What autocast rounded to nearest was validated so. The rest was validated in float32.
    nearest = set(rounding.autocast_matrices(model)) if config.dtype == "bfloat16" else set()
    generator = torch.Generator().manual_seed(config.seed + 2)
    for name, weight in parameters.items():
        if name in weights:
            weight.data = narrowed(weights[name], weight, None if weight in nearest else generator)


def narrowed(weight: Tensor, source: Tensor, generator: torch.Generator | None) -> Tensor:
    """A float32 weight at its source's precision: rounded stochastically, given a generator."""
    grid = rounding.grid_of(source) if source.ndim >= 2 else source.dtype
    if generator and grid in rounding.DROPPED_BITS:
        weight = weight.clone(memory_format=torch.contiguous_format)
        rounding.add_rounding_noise_(weight, grid, generator)
    return weight.to(grid).to(source.dtype)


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


def save_weights(folder: Path, model: Any, config: LoraConfig, stops: list[int] | None) -> None:
    # Newer libraries rename config fields, RoPE's among them, which older readers then reset.
    # So the source's config.json is kept, and amended.
    source = load.folder(load.base_of(config.model))
    fields = load.config_json(config.model)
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
    tensors = model.state_dict()
    if is_quantized:  # a model saves by undoing how it was loaded, so a fresh one must do it
        with torch.device("meta"):
            model = type(model)(model.config)
        model.load_state_dict(tensors, assign=True)
    model.generation_config = GenerationConfig()  # saving refuses some published ones
    model.save_pretrained(folder, state_dict=tensors | drafts)
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def amend(path: Path, **changes: Any) -> None:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes, indent=2) + "\n")


def save_small_files(folder: Path, config: LoraConfig, template: Any, new_stops: list[int]) -> None:
    """The source's tokenizer and licence, the template and stop token as trained, and a card."""
    base = load.base_of(config.model)
    tokenizer_folder = load.folder_with(config.model, "tokenizer*")
    for source, patterns in ((load.folder(base), BASE_FILES), (tokenizer_folder, TOKENIZER_FILES)):
        for path in [path for pattern in patterns for path in source.glob(pattern)]:
            if path.is_file():
                destination = folder / path.relative_to(source)
                destination.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, destination)
    if isinstance(template, str):  # it replaces all of the source's
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        (folder / "chat_template.json").unlink(missing_ok=True)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        amend(folder / "tokenizer_config.json", chat_template=template)
    if new_stops:  # llama.cpp stops on the tokenizer's EOS
        tokenizer = load.tokenizer(config.model, trust_remote_code=config.trust_remote_code)
        for path in (folder / "tokenizer_config.json", *folder.glob("special_tokens_map.json")):
            amend(path, eos_token=tokenizer.convert_ids_to_tokens(new_stops[0]))
    origin = "" if Path(base).is_dir() else f"base_model: {base}\n"  # the Hub refuses a path
    card = f"---\n{origin}tags: [plaintune]\n---\nTrained with plaintune, from {Path(base).name}.\n"
    (folder / "README.md").write_text(card, encoding="utf-8")
