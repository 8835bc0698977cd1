"""A tokenizer and a model, from a Hub id, a model's folder or an adapter's folder.

Every stored weight must find its place, and every place its weight. If not, ValueError says why.
"""

import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import peft
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "LICEN[CS]E*", "NOTICE*"]
# Stored, but no part of next-token prediction: draft layers, value heads and old mask buffers.
UNUSED = r"(^|\.)(mtp|v_head|masked_bias|(attn|attention)\.bias|inv_freq)(\.|$)"
# `pretrained` raises what the first message lists; an adapter overwrites the second's rows.
MUTED = r"(?s)LOAD REPORT(?!.*CONVERSION)|will be initialized from a multivariate normal"


@dataclass(frozen=True)
class Lora:
    r: int = 64
    alpha: int = 128
    targets: tuple[str, ...] = ()  # parts of layers' names; none means all-linear
    last_layers: int | None = None
    stop_tokens: tuple[int, ...] = ()  # the terminators that the data trains


@contextmanager
def loading(what: str) -> Iterator[None]:
    """The libraries raise errors of many kinds. Make each a ValueError of one line."""
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(lambda record: not re.search(MUTED, record.getMessage()))
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot load {what}: {' '.join(str(error).split())[:500]}") from error
    finally:
        logger.filters.pop()


@cache
def folder(name: str) -> Path:
    """Where a model's config and tokenizer lie. No weights are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(hub.snapshot_download(name, allow_patterns=SMALL_FILES))
    except hub.errors.GatedRepoError as error:
        advice = "accept its terms on the Hub, then log in with `hf auth login`"
        raise ValueError(f"{name} is gated: {advice}") from error
    except Exception as error:
        if cached := getattr(error, "snapshot_path", None):  # offline, and not all were cached
            return Path(cached)
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is neither a folder nor a model on the Hub ({cause})") from error


def adapter_config(name: str) -> dict[str, Any] | None:
    path = folder(name) / "adapter_config.json"
    with loading(str(path)):
        return json.loads(path.read_bytes()) if path.exists() else None


def base_of(name: str) -> str:
    """The model under an adapter; any other model is its own base."""
    adapter = adapter_config(name)
    return str(adapter.get("base_model_name_or_path")) if adapter else name


def describe_base(name: str) -> str:
    advice = "to use another, edit base_model_name_or_path in its adapter_config.json"
    return f"{base_of(name)}, the base of {name} ({advice})" if adapter_config(name) else name


def config_json(name: str) -> dict[str, Any]:
    with loading(describe_base(name)):
        return json.loads((folder(base_of(name)) / "config.json").read_bytes())


def is_4bit(name: str) -> bool:
    """Whether the model, or its base, is published in bitsandbytes' 4 bits."""
    quantization = config_json(name).get("quantization_config") or {}
    return bool(quantization.get("load_in_4bit"))


def config(name: str, *, trust_remote_code: bool = False) -> Any:
    fields = config_json(name)
    with loading(describe_base(name)):
        is_known = fields.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in fields and not (is_known or trust_remote_code):
            raise ValueError("it runs code of its own; pass --trust-remote-code to allow that")
        source = folder(base_of(name))
        settings = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        quantization = fields.get("quantization_config")
        if not quantization:
            vars(settings).pop("quantization_config", None)
        elif quantization.get("quant_method") in ("fp8", "mxfp4"):
            settings.quantization_config["dequantize"] = True
        elif not is_4bit(name):
            raise ValueError("its kind of quantisation cannot be trained; use unquantised weights")
    return settings


def folder_with(name: str, pattern: str) -> Path:
    """An adapter's own tokenizer and generation settings come before its base's."""
    return folder(name if any(folder(name).glob(pattern)) else base_of(name))


def tokenizer(
    name: str, *, chat_template: Path | None = None, trust_remote_code: bool = False
) -> Any:
    source = folder_with(name, "tokenizer*")
    if not any(source.glob("tokenizer*")):
        raise ValueError(f"{name} has no tokenizer files")
    with loading(f"the tokenizer of {name}"):
        loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    if chat_template:
        with loading(str(chat_template)):
            loaded.chat_template = Path(chat_template).read_text(encoding="utf-8-sig")
    return loaded


def generation_config(name: str, model_config: Any) -> Any:
    source = folder_with(name, "generation_config.json")
    if (source / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(source)
    return GenerationConfig.from_model_config(model_config)


def stop_tokens(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapter still inside it."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def text_parts(model: Any) -> list[nn.Module]:
    """All of a language model; of a multimodal one, the parts that text passes through."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def decoder_layers(model: Any) -> nn.ModuleList:
    """The stack of repeated blocks."""
    stacks = [m for m in text_parts(unwrap(model))[0].modules() if isinstance(m, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))


def name_of(model: Any, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def architecture(settings: Any, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """The published class, with any vision tower, and the options to build it with."""
    text = settings.get_text_config()
    options = {"config": settings, "trust_remote_code": trust_remote_code}
    if getattr(text, "attn_logit_softcapping", None):  # fused attention may skip the cap
        options["attn_implementation"] = "eager"
    if text is not settings and type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText, options
    return AutoModelForCausalLM, options


def random_model(name: str, trust_remote_code: bool) -> Any:
    settings = config(name, trust_remote_code=trust_remote_code)
    vars(settings).pop("quantization_config", None)
    auto_class, options = architecture(settings, trust_remote_code)
    with loading(name):
        model = auto_class.from_config(dtype=torch.float32, **options)
        model.generation_config = generation_config(name, settings)
    return model


def meta_model(name: str, *, trust_remote_code: bool = False) -> Any:
    """The base's architecture, unquantised, with weights that take no memory."""
    with torch.device("meta"):
        return random_model(name, trust_remote_code)


def pretrained(
    name: str,
    *,
    dtype: torch.dtype | str,
    load_in_4bit: bool = False,
    device: torch.device | str = "cpu",  # for 4-bit weights only; other models stay on the CPU
    trust_remote_code: bool = False,
) -> Any:
    """The stored model. If `name` is an adapter, that is on it, unmerged and trainable."""
    settings = config(name, trust_remote_code=trust_remote_code)
    auto_class, options = architecture(settings, trust_remote_code)
    options.update(dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True)
    with loading(describe_base(name)):
        if is_4bit(name):
            settings.quantization_config["bnb_4bit_compute_dtype"] = dtype
            options["device_map"] = {"": device}
        elif load_in_4bit:
            if hasattr(settings, "quantization_config"):
                raise ValueError("it is quantised in another way; drop --load-in-4bit")
            skeleton = meta_model(name, trust_remote_code=trust_remote_code)
            options.update(quantization_config=nf4(skeleton, dtype), device_map={"": device})
        model, report = auto_class.from_pretrained(base_of(name), **options)
        unexpected = [key for key in report["unexpected_keys"] if not re.search(UNUSED, key)]
        require_none(report["missing_keys"], "are missing")
        require_none(unexpected, "have no place in the model that its config describes")
        mismatched = [key for key, *_ in report["mismatched_keys"]]
        require_none(mismatched, "do not have its config's size")
        model.generation_config = generation_config(name, settings)
        if dtype == torch.float32 and not (load_in_4bit or is_4bit(name)):
            model.float()  # MXFP4 may be dequantised to bfloat16 regardless
        for layer in model.modules():
            if type(layer).__name__ == "Linear4bit":
                if getattr(layer.weight, "quant_state", None) is None:
                    raise ValueError("its config says 4 bits, but its weights are not")
                layer.support_avx512bf16_for_cpu = False  # that kernel is for inference only
    return with_stored_adapter(model, name) if adapter_config(name) else model


def require_none(keys: Collection[str], problem: str) -> None:
    if keys:
        raise ValueError(f"{len(keys)} of its weights {problem}, such as {min(keys)}")


def nf4(model: Any, dtype: torch.dtype | str) -> Any:
    """QLoRA's format, for the layers that LoRA can adapt."""
    adaptable = linear_layers(model, text_parts(model)[0])
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in linear if name not in adaptable],
    )


def linear_layers(model: Any, scope: nn.Module) -> list[str]:
    """The names of the linear layers in `scope`, and of weights that hold a stack of experts."""
    inside = set(scope.modules()) - {model.get_output_embeddings()}
    found = []
    for name, module in model.named_modules():
        if module in inside and type(module).__name__ in ("Linear", "Conv1D", "Linear4bit"):
            # Mamba's kernels read these weights directly, and would bypass an adapter.
            parent = type(model.get_submodule(name.rpartition(".")[0])).__name__
            if not (parent.endswith("Mixer") and name.endswith(("out_proj", "dt_proj"))):
                found.append(name)
        elif module in inside and name.endswith("experts"):
            weights = module.named_parameters(name, recurse=False)
            found += [full_name for full_name, weight in weights if weight.ndim == 3]
    return found


def new_adapter(model: Any, lora: Lora) -> Any:
    """peft's settings for an adapter on this model."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    scope = decoder_layers(model)[-lora.last_layers :] if lora.last_layers else text_parts(model)[0]
    linear = linear_layers(model, scope)
    known = [*linear, name_of(model, head)]
    targets = set()
    for part in ",".join(lora.targets or ["all-linear"]).split(","):
        matches = linear if part == "all-linear" else [n for n in known if f".{part}." in f".{n}."]
        matches = known[-1:] if part == "lm_head" else matches  # whatever this model calls it
        if not matches:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
            raise ValueError(f"--lora-targets {part} matches nothing; there are {choices}")
        targets.update(matches)
    experts = targets & dict(model.named_parameters()).keys()

    # A base model never trained the rows of a chat template's terminator, and no other layer
    # can tell them from the other unused rows.
    new_stops = sorted(set(lora.stop_tokens) - set(stop_tokens(model.generation_config)))
    rows = {}
    if new_stops and name_of(model, head) not in targets:
        rows[name_of(model, embedding)] = new_stops  # peft keeps a tied head tied
        if head.weight is not embedding.weight:
            rows[name_of(model, head)] = new_stops
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,
        target_modules=sorted(targets - experts),
        target_parameters=sorted(experts) or None,
        trainable_token_indices=rows or None,
        fan_in_fan_out=any(type(m).__name__ == "Conv1D" for m in scope.modules()),
    )


def stored_adapter(model: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """An adapter's settings and weights, under the names that they have in this model."""
    settings = peft.PeftConfig.from_pretrained(folder(name))
    if settings.peft_type != "LORA" or settings.alora_invocation_tokens:
        raise ValueError("it is not a plain LoRA adapter")
    settings.task_type, settings.inference_mode = "CAUSAL_LM", False
    settings.base_model_name_or_path = None  # peft fills it in
    weights = peft.load_peft_weights(name, device="cpu")
    # peft stores a resized layer that was trained whole under two names.
    weights = {key: weight for key, weight in weights.items() if ".modules_to_save." not in key}
    decoder = name_of(model, text_parts(model)[0])
    if not decoder:
        return settings, weights

    def renamed(key: str) -> str:  # it may have been trained on the text model alone
        return re.sub(r"\bmodel\.(?=layers|embed_tokens)", f"{decoder}.", key)

    for field in ("target_modules", "target_parameters"):
        if isinstance(getattr(settings, field), list | set):
            setattr(settings, field, sorted({renamed(key) for key in getattr(settings, field)}))
    return settings, {renamed(key): weight for key, weight in weights.items()}


def with_adapter(model: Any, settings: Any) -> Any:
    with loading("an adapter on this model"):
        model = peft.get_peft_model(model, settings)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


def with_stored_adapter(model: Any, name: str) -> Any:
    with loading(f"the adapter {name}"):
        settings, weights = stored_adapter(model, name)
        embedding = name_of(model, model.get_input_embeddings())
        for key, weight in weights.items():  # an adapter that added tokens holds whole embeddings
            if re.search(rf"\.{embedding}(\.token_adapter)?(\.base_layer)?\.weight$", key):
                model.resize_token_embeddings(len(weight))
        model = with_adapter(model, settings)
        report = peft.set_peft_model_state_dict(model, weights)
        own = {key for key, weight in model.named_parameters() if weight.requires_grad}
        require_none(report.unexpected_keys, "have no place in its base")
        require_none(own.intersection(report.missing_keys), "are missing")
    return model


def untie_adapted_head_(model: Any) -> None:
    """Before merging: an adapter on one of two tied layers must not change the other."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = any(isinstance(layer, peft.tuners.lora.LoraLayer) for layer in (embedding, head))
    if is_adapted and head.weight is embedding.weight:
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone(), False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def frozen(name: str, **options: Any) -> Any:
    """A model that will only score or generate. The options are those of `pretrained`."""
    return pretrained(name, **options).requires_grad_(False).eval()


def trainable(
    name: str,
    *,
    dtype: torch.dtype,  # of the arithmetic
    lora: Lora | None = None,
    from_scratch: bool = False,
    seed: int = 0,
    **options: Any,  # those of `pretrained`
) -> Any:
    """The model to train: float32 where it is trainable, and with dropout off."""
    transformers.set_seed(seed)
    if from_scratch:
        model = random_model(name, options.get("trust_remote_code", False))
    elif not lora and (options.get("load_in_4bit") or is_4bit(name)):
        raise ValueError(f"4-bit weights train only with --lora: {describe_base(name)}")
    else:
        model = pretrained(name, dtype=dtype if lora else torch.float32, **options)

    has_adapter = isinstance(model, peft.PeftModel)
    if lora:
        return (model if has_adapter else with_adapter(model, new_adapter(model, lora))).eval()
    if has_adapter:
        untie_adapted_head_(unwrap(model))
        model = model.merge_and_unload()
        model.has_merged_adapter = True  # so its weights are off bfloat16's grid by a small update
    model.requires_grad_(False)  # a vision or audio tower stays as it is
    for part in text_parts(model):
        part.requires_grad_(True)
    return model.eval()
