"""The settings: a frozen dataclass for each concern, and a command-line flag for each field.

A script's Config inherits the concerns that it has. A function asks for the narrowest one.
Those that no step reads, such as checkpoints and stopping rules, are in run/settings.py.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from . import schedules
from .errors import UserError, error_context

# The parser refuses a value that fails its type's test.
Count = Annotated[int, "1 or more", lambda x: x >= 1]
Natural = Annotated[int, "0 or more", lambda x: x >= 0]
Seed = Annotated[int, "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32]
Positive = Annotated[float, "above 0", lambda x: 0 < x < math.inf]
Amount = Annotated[float, "0 or more", lambda x: 0 <= x < math.inf]
Fraction = Annotated[float, "between 0 and 1", lambda x: 0 <= x <= 1]
Growth = Annotated[float, "1 or more", lambda x: 1 <= x < math.inf]


def flag(default: Any, help: str, **argparse_options: Any) -> Any:
    """A field that can be set from the command line. The parser fills in the other fields."""
    return field(default=default, metadata={"help": help, **argparse_options})


def flags(help: str, **argparse_options: Any) -> Any:
    """A flag that takes a list, and may be repeated."""
    metadata = {"help": help, "action": "extend", **argparse_options}
    return field(default_factory=list, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    """model"""

    model: str = flag("", "a Hub id, or the folder of a model, an adapter or a checkpoint")
    dtype: Literal["auto", "float32", "bfloat16"] = flag("auto", "the precision of the arithmetic")
    load_in_4bit: bool = flag(False, "hold the frozen weights in 4 bits (QLoRA)")
    attention: Literal["auto", "flex", "tiles", "padded"] = flag("auto", "auto takes the fastest")
    trust_remote_code: bool = flag(False, "let the model's own Python files run")
    seed: Seed = flag(0, "decides the order, the split, new weights and samples")
    width: int = 0  # the model's hidden size


@dataclass(frozen=True)
class LoraConfig(ModelConfig):
    """LoRA"""

    lora: bool = flag(False, "train an adapter, or continue the one in --model")
    lora_r: Count = flag(64, "its rank")
    lora_alpha: Count = flag(128, "its output is scaled by alpha / rank")
    lora_targets: list[str] = flags("layers to adapt (default: all-linear)")
    lora_last_layers: Count | None = flag(None, "adapt only the last N blocks")
    merge: bool = flag(False, "save whole weights, with the adapter folded in")
    from_scratch: bool = False  # a flag in train_seq.py
    train_stop_tokens: bool = True  # LoRA also trains the embedding of a stop token that is new


@dataclass(frozen=True)
class TemplateConfig(ModelConfig):
    """chat template"""

    chat_template: Path | None = flag(None, "a Jinja file to use in place of the model's template")
    chat_template_kwargs: str = flag("{}", """its settings, as in '{"enable_thinking": false}'""")
    raw: bool = flag(False, "take string prompts as they stand, with no chat template")
    max_length: Count = flag(2048, "tokens in a sequence, up to the model's limit")
    started: str = "2000-01-01 00:00:00"  # when the run began, for templates that print the date


@dataclass(frozen=True)
class DataConfig(TemplateConfig):
    """data"""

    data: list[str] = flags("files, folders, or Hub datasets as OWNER/NAME:SPLIT")
    columns: list[str] = flags("rename fields, as in question=prompt", metavar="OLD=NEW")


@dataclass(frozen=True)
class BatchConfig(DataConfig):
    """batches and validation"""

    epochs: Positive = flag(1, "passes over the data")
    max_steps: Count | None = flag(None, "take this many steps instead, repeating the data")
    batch_size: Count = flag(16, "rows in a step, over all ranks")
    eval_data: list[str] = flags("files to validate on")
    eval_fraction: Fraction = flag(0.0, "or hold out this share of --data")


@dataclass(frozen=True)
class OptimizerConfig:
    """optimiser (AdamW)"""

    lr: Amount = flag(None, "the peak learning rate (default: see docs/objectives.md)")
    weight_decay: Amount = flag(0.0, "decoupled weight decay, on matrices only")
    max_grad_norm: Amount = flag(1.0, "clip the whole gradient to this norm; 0 is off")
    agc: Amount = flag(0.0, "clip each tensor's gradient to this share of its norm, often 0.01")
    schedule: Literal["cosine", "sgdr", "linear", "constant"] = flag("cosine", "after warm-up")
    warmup_steps: Natural | None = flag(None, "(default: a tenth of the run, at most 1000)")
    min_rate: Fraction = flag(0.05, "the rate's floor, as a share of --lr")
    cycle_length: Count = flag(1000, "sgdr: steps in the first cycle")
    t_mult: Growth = flag(2.0, "sgdr: each cycle is this many times longer than the last")

    def with_default_lr(self, lr: float) -> Self:
        """Each script has its own default, and calls this once it knows the run's length."""
        return replace(self, lr=lr) if self.lr is None else self

    def lr_schedule(self, steps: int) -> schedules.Schedule:
        warmup = schedules.default_warmup(steps) if self.warmup_steps is None else self.warmup_steps
        with error_context("--warmup-steps", ValueError):
            return schedules.Schedule(
                self.schedule, steps, warmup, self.min_rate, self.cycle_length, self.t_mult
            )


@dataclass(frozen=True)
class EmaConfig:
    """moving average"""

    ema_decay: Fraction = flag(0.999, "its decay per step, for --save-ema and --teacher ema")


@dataclass(frozen=True)
class TeacherConfig(EmaConfig):
    """teacher (the reference model)"""

    teacher: Literal["fixed", "ema", "snapshot", "dynamic"] = flag("fixed", "which weights it has")
    snapshot_every: Count = flag(100, "snapshot: steps between copies")

    def check_reference(self, needed: bool) -> None:
        """For an objective that measures how far the policy has moved from its teacher."""
        if self.teacher == "dynamic":
            raise UserError("--teacher dynamic is the policy, which would cancel the reference")
        if self.teacher != "fixed" and not needed:
            raise UserError("these settings use no reference model, so they take no --teacher")


@dataclass(frozen=True)
class SamplingConfig(ModelConfig):
    """sampling"""

    max_new_tokens: Count = flag(512, "the longest reply (default: 512, or half of --max-length)")
    temperature: Amount = flag(1.0, "0 is greedy")
    sample_batch: Count | None = flag(None, "replies generated at once (default: what fits)")


@dataclass(frozen=True)
class FilterConfig(SamplingConfig):
    """sampling filters"""  # not for a trainer, which must sample the distribution that it scores

    top_k: Natural = flag(0, "keep this many tokens; 0 is off")
    top_p: Fraction = flag(1.0, "keep the likeliest tokens that add up to this")
    min_p: Fraction = flag(0.0, "keep tokens with this share of the best one's probability")


@dataclass(frozen=True)
class Plan:
    """How a run uses its device: the flags for speed and memory, filled in by plan_memory."""

    micro_tokens: int = 2048  # tokens in a micro-batch
    micro_logits: int = 2048  # scored tokens in a micro-batch
    head_logits: int = 2**24  # logits that the head computes at a time
    checkpointing: bool = False
    compile: bool = False
    shard: bool = False
