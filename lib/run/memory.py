"""The memory plan: how many tokens a micro-batch takes, and whether to checkpoint and compile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from .. import load, prefix_tree, ranks
from ..config import Plan, TrainConfig
from ..data import Data
from ..errors import UserError

USABLE = 0.85  # of a GPU's memory. The CUDA context and fragmentation take some of the rest.
MAX_TOKENS = 16384  # larger micro-batches are no faster
CHUNK_BYTES = 14  # for each logit in a chunk of the head: itself, its softmax and its gradient
WHOLE_BYTES = 36  # for each logit that a loss such as FTPO's takes all at once
NF4_BYTES = 0.52  # a 4-bit weight, with its share of the scales


@dataclass(frozen=True)
class Needs:
    """What an objective holds besides the policy."""

    teacher: str | None = None  # its --teacher mode
    teacher_model: str | None = None
    logits: Literal["chunks", "teacher", "whole"] = "chunks"  # which exist for a whole micro-batch


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    width: int
    vocabulary: int
    block_matrices: int  # the weights in one block's linear layers
    block_features: int  # the inputs and outputs of those that one token passes through
    adapter_features: int  # the same, with every expert
    dense_heads: int  # attention heads, if their weights are held as (T, T) matrices
    has_experts: bool


def shape_of(model: Any) -> Shape:
    config, blocks = model.config.get_text_config(), load.decoder_layers(model)
    matrices = [weight.shape for weight in blocks.parameters() if weight.ndim == 2]
    stacks = [
        weight.shape
        for module in blocks.modules()
        if not isinstance(module, nn.Conv1d)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 3
    ]
    dense = sum(rows + columns for rows, columns in matrices)
    one_expert = sum(rows + columns for _, rows, columns in stacks)
    every_expert = sum(experts * (rows + columns) for experts, rows, columns in stacks)
    active_experts = getattr(config, "num_experts_per_tok", None) or 1
    is_eager = config._attn_implementation == "eager"
    vocabulary, width = model.get_output_embeddings().weight.shape
    return Shape(
        parameters=model.num_parameters(),
        layers=len(blocks),
        width=width,
        vocabulary=vocabulary,
        block_matrices=sum(shape.numel() for shape in matrices) // len(blocks),
        block_features=(dense + one_expert * active_experts) // len(blocks),
        adapter_features=(dense + every_expert) // len(blocks),
        dense_heads=getattr(config, "num_attention_heads", 0) if is_eager else 0,
        has_experts=hasattr(config, "output_router_logits"),
    )


def frozen_bytes(shape: Shape, config: TrainConfig) -> float:
    size = getattr(torch, config.dtype).itemsize
    quantised = shape.block_matrices * shape.layers if config.load_in_4bit else 0
    return (shape.parameters - quantised) * size + quantised * NF4_BYTES


def fixed_bytes(shape: Shape, config: TrainConfig, needs: Needs, world_size: int) -> float:
    """What a GPU holds whatever the micro-batch: weights, gradients, Adam's moments and copies."""
    is_mixed, head = config.dtype == "bfloat16", shape.vocabulary * shape.width
    trained, frozen = shape.parameters, 0.0
    if config.lora:
        trained = config.lora_r * shape.adapter_features * (config.lora_last_layers or shape.layers)
        frozen = frozen_bytes(shape, config)
    copies = (needs.teacher in ("ema", "snapshot")) + config.save_ema + bool(config.early_stop)
    held = frozen + trained * (16 + 4 * copies)
    if needs.teacher == "fixed" and not needs.teacher_model:
        held += 2 * trained + 2 * head if is_mixed and not config.lora else 4 * trained

    if config.shard and world_size > 1:  # the embeddings and a few blocks are gathered whole
        block = (shape.parameters - head) / shape.layers
        held = held / world_size + (8 if config.lora else 28) * head + 12 * block
    else:
        held += 2 * trained if is_mixed else 0  # autocast's copies
        held += 0 if config.lora else 8 * head  # the embeddings' gradients, on their way
    if needs.teacher_model:
        other = load.meta_model(needs.teacher_model, trust_remote_code=config.trust_remote_code)
        held += frozen_bytes(shape_of(other), config)
    return held


def token_bytes(shape: Shape, config: TrainConfig, needs: Needs) -> float:
    """The activations that a token keeps for the backward pass, before any compiler's savings."""
    size, checkpointing = getattr(torch, config.dtype).itemsize, config.gradient_checkpointing
    per_feature = 6 if size == 4 else 3 if config.lora else 4  # measured
    block = per_feature * shape.block_features + 8 * shape.dense_heads * config.max_length
    total = shape.layers * 4 * shape.width + 2 * block if checkpointing else shape.layers * block
    if needs.logits == "teacher" or (needs.logits == "chunks" and not checkpointing):
        total += size * shape.vocabulary
    return total


def gpu_memory() -> int | None:
    if ranks.device().type != "cuda":
        return None
    return min(ranks.gather(torch.cuda.get_device_properties().total_memory))


def plan_memory(config: TrainConfig, data: Data, **needs: Any) -> Plan:
    """Fill in the flags for speed and memory that were not typed. `needs` are those of Needs."""
    shape = shape_of(load.meta_model(config.model, trust_remote_code=config.trust_remote_code))
    if adapter := load.adapter_config(config.model):
        config = replace(config, lora_r=adapter.get("r", config.lora_r))
    config = replace(config, load_in_4bit=config.load_in_4bit or load.is_4bit(config.model))
    plan = Plan(checkpointing=config.gradient_checkpointing, compile=config.compile == "on")
    if memory := gpu_memory():
        plan = fit(shape, config, Needs(**needs), data.longest, memory)
        if config.compile == "on" or (config.compile == "auto" and compiling_pays(shape, data)):
            plan = replace(plan, compile=True)
    if plan.compile and (failure := why_no_compiler()):
        if config.compile == "on":
            raise UserError(f"cannot use --compile on: {failure}")
        ranks.say(f"not compiling, since {failure}")
        plan = replace(plan, compile=False)

    tokens = logits = config.micro_tokens or plan.micro_tokens
    if Needs(**needs).logits == "whole":
        logits = min(tokens, plan.head_logits * CHUNK_BYTES // WHOLE_BYTES // shape.vocabulary + 1)
    shard = config.shard and ranks.size() > 1
    return replace(plan, micro_tokens=tokens, micro_logits=logits, shard=shard)


def head_logits(memory: int) -> int:
    return memory // 400  # with smaller chunks, adding up the head's gradients takes longer


def capacity(
    shape: Shape, config: TrainConfig, needs: Needs, memory: float, world_size: int
) -> int:
    """The tokens that fit in a micro-batch, in this much of each GPU's memory."""
    held = fixed_bytes(shape, config, needs, world_size) + CHUNK_BYTES * head_logits(int(memory))
    return int((memory - held) / token_bytes(shape, config, needs))


def fit(shape: Shape, config: TrainConfig, needs: Needs, longest: int, memory: int) -> Plan:
    """The largest micro-batch for a GPU. It must hold the longest example, which is never split."""
    usable, checkpointed = USABLE * memory, replace(config, gradient_checkpointing=True)
    if capacity(shape, checkpointed, needs, memory, ranks.size()) < longest:
        advice = ", or ".join(remedies(shape, checkpointed, needs, longest, usable))
        raise UserError(
            f"this run does not fit in a GPU of {memory / 2**30:.0f} GiB; "
            f"use {advice or 'a smaller model'}"
        )
    needed = max(longest, 1024)  # smaller micro-batches would leave the GPU idle
    if config != checkpointed and capacity(shape, config, needs, usable, ranks.size()) < needed:
        ranks.say("using gradient checkpointing, so that the longest rows fit in memory")
        config = checkpointed
    tokens = capacity(shape, config, needs, usable, ranks.size())
    return Plan(
        micro_tokens=min(MAX_TOKENS, max(tokens // 128, 1) * 128),
        head_logits=head_logits(int(usable)),
        checkpointing=config.gradient_checkpointing,
    )


def remedies(
    shape: Shape, config: TrainConfig, needs: Needs, longest: int, memory: float
) -> Iterator[str]:
    """Flags with which the run would fit."""

    def fits(world_size: int = ranks.size(), **changes: Any) -> bool:
        return capacity(shape, replace(config, **changes), needs, memory, world_size) >= longest

    if fits(lora=True):
        yield "--lora"
    elif fits(lora=True, load_in_4bit=True, shard=False):
        yield "--lora --load-in-4bit"
    enough = [gpus for gpus in (2, 4, 8, 16, 32, 64) if fits(gpus, shard=True)]
    if enough and not config.load_in_4bit:
        yield f"--shard on {enough[0]} GPUs"
    tokens = capacity(shape, config, needs, memory, ranks.size())
    if tokens >= 256:
        yield f"--max-length {tokens // 256 * 128}"  # a pair is two sequences


def compiling_pays(shape: Shape, data: Data) -> bool:
    """Compiling takes about half a minute, and about halves the rest of the run."""
    steps = range(min(data.steps_per_epoch, 20))
    tokens = sum(len(s) for step in steps for e in data.batch(step) for s in e.sequences)
    work = tokens / len(steps) * data.steps * shape.parameters / ranks.size()
    is_long = work > 2e15 or data.steps >= 1000
    return is_long and not shape.has_experts  # routing breaks a block into many graphs


def why_no_compiler() -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=ranks.device()))
    except Exception as error:  # no Triton, or no C compiler
        return f"torch.compile fails here ({prefix_tree.first_line(error)})"
    return None
