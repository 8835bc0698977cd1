"""Defaults for the options that change a run's cost and never its result."""

from argparse import Namespace as Args
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from . import load, ranks
from .data import Data
from .forward import CHUNK

CPU_TOKENS = 1024  # enough to keep the matrix products efficient
GPU_TOKENS = 16384  # an estimate of where more stops being faster
HEAD_BYTES = 14 * CHUNK["cuda"]  # one chunk of logits, its softmax and its gradient


class Plan(NamedTuple):
    tokens: int  # in a micro-batch
    checkpoint: bool  # recompute each block in backward()
    compile: bool
    shard: bool


def has_router(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def tokens_that_fit(model: Any, args: Args, memory: float, checkpointing: bool) -> int:
    """A cautious estimate of the largest micro-batch that a GPU of this size can take."""
    config = model.config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width

    # A trained weight has a gradient, Adam's two moments, a bfloat16 cast, and perhaps copies.
    copies = ("teacher" in args) + args.save_ema + bool(args.early_stop)
    held = sum(
        weight.numel() * (18 + 4 * copies if weight.requires_grad else weight.element_size())
        for weight in model.parameters()
    )
    if name := getattr(args, "teacher_model", None):
        with torch.device("meta"):
            other = AutoModelForCausalLM.from_config(load.config(name, args.trust_remote_code))
        held += other.num_parameters() * getattr(torch, args.dtype).itemsize
    per_layer = (40 * width + 10 * inner) * (1 if args.dtype == "bfloat16" else 2)
    if getattr(config, "_attn_implementation", None) == "eager":
        per_layer += 8 * config.num_attention_heads * args.max_length
    per_token = 4 * width * layers + 2 * per_layer if checkpointing else layers * per_layer
    if "divergence" in args:  # distillation holds the teacher's logits
        per_token += 4 * config.vocab_size
    free = 0.92 * memory - held / (ranks.size() if args.shard else 1) - HEAD_BYTES
    return int(free / per_token)


def plan(model: Any, args: Args, data: Data | None) -> Plan:
    shard = getattr(args, "shard", False) and ranks.size() > 1
    if data is None:
        return Plan(CPU_TOKENS, False, False, shard)
    tokens, checkpointing = args.micro_tokens, args.gradient_checkpointing
    if ranks.device().type == "cpu":  # where compiling costs minutes, and needs a C++ compiler
        return Plan(tokens or CPU_TOKENS, checkpointing, args.compile == "on", shard)

    steps = range(min(data.steps_per_epoch, 50))
    reply = getattr(args, "max_new_tokens", 0)
    sizes = [sum(len(s) + reply for s in e.sequences) for step in steps for e in data.batch(step)]
    if not tokens:
        memory = min(ranks.gather(torch.cuda.get_device_properties().total_memory))
        largest = max(*sizes, args.max_length)  # an example is never split
        if not checkpointing and tokens_that_fit(model, args, memory, False) < largest:
            ranks.say("checkpointing gradients, so that the longest rows fit in memory")
            checkpointing = True
        tokens = max(512, min(GPU_TOKENS, tokens_that_fit(model, args, memory, checkpointing)))

    # Compiling takes most of a minute and about halves the rest, so it needs a few minutes' work.
    work = sum(sizes) / len(steps) * data.steps * model.num_parameters() / ranks.size()
    long_enough = work > 2e15 or data.steps >= 1000
    pays = long_enough and not has_router(model)  # routing breaks a block into many graphs
    compiling = args.compile == "on" or (args.compile == "auto" and pays)
    return Plan(tokens, checkpointing, compiling, shard)
