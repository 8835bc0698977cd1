"""The memory plan: how many tokens a micro-batch takes, and whether to checkpoint and compile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from .. import load, prefix_tree, ranks
from ..config import Plan
from ..data import Data
from ..errors import UserError
from .settings import TrainConfig

USABLE = 0.88  # of a GPU's memory. The CUDA context and fragmentation take some of the rest.
TOKENS = range(128, 16384 + 1, 128)  # in a micro-batch. More are no faster.
CHUNKS = [2**25, 2**26, 2**27, 2**28]  # logits that the head computes at a time. Likewise.
NF4_BYTES = 0.52  # a 4-bit weight, with its share of the scales
LOGIT_BYTES = {"chunks": 16, "teacher": 48, "whole": 28}  # with float32 copies and gradients
RESCALING = ("final_logit_softcapping", "logit_scale", "logits_scaling")  # done in float32


class Shape:
    """A model's sizes. A matrix's features are its inputs and its outputs."""

    def __init__(self, name: str, config: TrainConfig) -> None:
        model = load.meta_model(name, trust_remote_code=config.trust_remote_code)
        settings, blocks = model.config.get_text_config(), load.decoder_layers(model)
        self.weights, self.layers = model.num_parameters(), len(blocks)
        self.vocabulary, self.width = model.get_output_embeddings().weight.shape
        self.stops, self.is_4bit = load.stop_tokens(model.generation_config), load.is_4bit(name)
        is_eager = settings._attn_implementation == "eager"  # which keeps (T, T) matrices
        self.eager_heads = getattr(settings, "num_attention_heads", 0) if is_eager else 0
        self.rescales_logits = any(getattr(settings, key, None) for key in RESCALING)

        matrices = [w for w in blocks.parameters() if w.ndim == 2]
        stacks = [w for key, w in blocks.named_parameters() if w.ndim == 3 and "experts" in key]
        self.dense, self.experts = sum(map(torch.numel, matrices)), sum(map(torch.numel, stacks))
        features = sum(sum(w.shape) for w in matrices)
        active = getattr(settings, "num_experts_per_tok", None) or 1
        self.token_features = features + sum(active * sum(w.shape[1:]) for w in stacks)
        all_features = features + sum(len(w) * sum(w.shape[1:]) for w in stacks)
        rank = (load.adapter_config(name) or {}).get("r", config.lora_r)
        self.adapter = rank * all_features * (config.lora_last_layers or self.layers) / self.layers

    def frozen_bytes(self, size: int, load_in_4bit: bool) -> float:
        quantised = self.dense if load_in_4bit or self.is_4bit else 0
        return (self.weights - quantised) * size + quantised * NF4_BYTES


@dataclass
class Job:
    shape: Shape
    data: Data
    gpus: int
    teacher: str | None = None  # its --teacher mode
    teacher_model: Shape | None = None
    logits: Literal["chunks", "teacher", "whole"] = "chunks"  # which exist for a whole micro-batch

    def peak(self, config: TrainConfig, tokens: int, chunk: int = Plan.head_logits) -> float:
        """The most bytes on a GPU, with `chunk` logits at a time. The factors are measured."""
        shape, size = self.shape, getattr(torch, config.dtype).itemsize
        head, checkpointing = shape.vocabulary * shape.width, config.gradient_checkpointing

        # What is always held. A weight that trains has a gradient, and Adam's two moments.
        trained, held, stored_size = shape.weights, 0.0, 4
        if config.lora:
            trained, stored_size = shape.adapter, size
            held = shape.frozen_bytes(size, config.load_in_4bit)
        copies = (self.teacher in ("ema", "snapshot")) + config.save_ema + bool(config.early_stop)
        held += trained * (16 + 4 * copies)
        if self.teacher == "fixed" and not self.teacher_model:  # its embeddings are not narrowed
            held += size * trained + (stored_size - size) * head
        casts = 2 * trained if size == 2 else 0  # autocast's
        if config.shard and self.gpus > 1:  # the embeddings and a few blocks are gathered whole
            gathered = 5 * stored_size * head + 12 * shape.weights / shape.layers
            held, casts = held / self.gpus + gathered, 0
        elif not config.lora or set(self.data.stops) - set(shape.stops):  # LoRA trains new stops
            held += 3 * size * head  # the embeddings' gradients, on their way
        if config.lora:  # peft adds an adapter to a copy of its experts
            held += size * shape.experts * (2 / shape.layers if checkpointing else 1)
        if self.teacher_model:
            held += self.teacher_model.frozen_bytes(size, config.load_in_4bit)

        # What a token keeps for the backward pass, before any compiler's savings.
        is_float32 = size == 4 or (shape.experts and not config.lora)  # autocast skips experts
        per_feature = 6 if is_float32 else 3 if config.lora else 4
        block = per_feature * shape.token_features / shape.layers
        block += 8 * shape.eager_heads * config.max_length
        kept = shape.layers * (stored_size * shape.width if checkpointing else block)
        if self.logits == "teacher" or (self.logits == "chunks" and not checkpointing):
            is_widened = self.logits == "teacher" and (self.teacher_model or shape).rescales_logits
            kept += (14 if is_widened else size) * shape.vocabulary

        # The backward pass works on the head, and then on one block at a time.
        working = max(casts + LOGIT_BYTES[self.logits] * chunk, 4 / 3 * block * tokens)
        return held + kept * tokens + working


def gpu_memory() -> int:
    is_gpu = ranks.device().type == "cuda"
    return min(ranks.gather(torch.cuda.get_device_properties().total_memory)) if is_gpu else 0


def plan_memory(config: TrainConfig, data: Data, teacher_model: Any = None, **needs: Any) -> Plan:
    """Fill in the flags for speed and memory that were not typed. `needs` are those of a Job."""
    shape, other = Shape(config.model, config), teacher_model and Shape(teacher_model, config)
    job, memory = Job(shape, data, ranks.size(), teacher_model=other, **needs), gpu_memory()
    plan = fit(job, config, memory) if memory else cpu_plan(job, config)
    tokens = scored = config.micro_tokens or plan.micro_tokens
    if job.logits == "whole":
        scored = min(tokens, plan.head_logits // shape.vocabulary)
    shard, compile = config.shard and ranks.size() > 1, should_compile(config, data, shape)
    return replace(plan, micro_tokens=tokens, micro_logits=scored, shard=shard, compile=compile)


def cpu_plan(job: Job, config: TrainConfig) -> Plan:
    """Each chunk of logits adds a gradient of the head's size, so few chunks are faster."""
    plan = Plan(checkpointing=config.gradient_checkpointing)
    is_saving_memory = config.lora or config.gradient_checkpointing or job.logits != "chunks"
    return plan if is_saving_memory else replace(plan, head_logits=2**26)


def fit(job: Job, config: TrainConfig, memory: int) -> Plan:
    """The largest micro-batch for a GPU. It must hold the longest example, which is never split."""
    usable, longest = USABLE * memory, job.data.longest
    needed = max(longest, 1024)  # fewer tokens would leave the GPU idle
    if not config.gradient_checkpointing and job.peak(config, needed) > usable:
        ranks.say("using gradient checkpointing, to save memory")
        config = replace(config, gradient_checkpointing=True)
    if job.peak(config, longest) > usable:
        advice = ", or ".join(remedies(job, config, usable)) or "a smaller model"
        if job.peak(config, longest) > memory:
            raise UserError(f"this run does not fit in {memory / 2**30:.1f} GiB; use {advice}")
        ranks.say(f"this run only just fits; if it runs out of memory, use {advice}")

    # Chunks of logits take up to half of what is spare, and more tokens take the rest.
    chunks = [n for n in CHUNKS if job.peak(config, needed, 2 * n) <= usable]
    chunk = max(chunks, default=Plan.head_logits)
    tokens = max([longest] + [n for n in TOKENS if job.peak(config, n, chunk) <= usable])
    return Plan(micro_tokens=tokens, head_logits=chunk, checkpointing=config.gradient_checkpointing)


def remedies(job: Job, config: TrainConfig, memory: float) -> Iterator[str]:
    def fits(tokens: int = job.data.longest, gpus: int = job.gpus, **flags: Any) -> bool:
        return replace(job, gpus=gpus).peak(replace(config, **flags), tokens) <= memory

    if fits(lora=True):
        yield "--lora"
    elif not config.shard and fits(lora=True, load_in_4bit=True):
        yield "--lora --load-in-4bit"
    enough = [gpus for gpus in (2, 4, 8, 16, 32, 64) if fits(gpus=gpus, shard=True)]
    if enough and not (config.load_in_4bit or job.shape.is_4bit):
        yield f"--shard on {enough[0]} GPUs"
    if lengths := [n for n in range(128, config.max_length, 128) if fits(2 * n, max_length=n)]:
        yield f"--max-length {lengths[-1]}"  # with room for a pair


def should_compile(config: TrainConfig, data: Data, shape: Shape) -> bool:
    """Compiling takes about half a minute, and about halves the rest of the run."""
    tokens = sum(len(s) for example in data.batch(0) for s in example.sequences) * data.steps
    is_long = tokens * shape.weights / ranks.size() > 2e15 or data.steps >= 1000
    pays = is_long and gpu_memory() and not shape.experts  # routing breaks a block's graph
    if config.compile == "off" or (config.compile == "auto" and not pays):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=ranks.device()))
    except Exception as error:  # no Triton, or no C compiler
        if config.compile == "on":
            raise UserError(f"cannot use --compile on: {prefix_tree.first_line(error)}") from error
        ranks.say(f"not compiling, since the compiler fails here ({prefix_tree.first_line(error)})")
        return False
    return True
