"""The flags that this folder reads, and TrainConfig, which joins them to those of config.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..config import (
    Amount,
    BatchConfig,
    Count,
    EmaConfig,
    LoraConfig,
    Natural,
    OptimizerConfig,
    flag,
    flags,
)


@dataclass(frozen=True)
class StoppingConfig:
    """stopping"""

    stop_at: str | None = flag(None, "as in 'chosen_win>=0.85'", metavar="RULE")
    early_stop: str | None = flag(None, "as in eval_loss:min; keeps the best", metavar="GOAL")
    patience: Count = flag(10, "values in a row that may fail to beat the best")
    min_delta: Amount = flag(0.0, "by how much they must beat it")
    stop_window: Count = flag(10, "steps over which a training metric is averaged first")


@dataclass(frozen=True)
class CostConfig:
    """speed and memory (these never change the result)"""

    micro_tokens: Count | None = flag(None, "tokens in a forward pass (default: what fits)")
    gradient_checkpointing: bool = flag(False, "recompute activations to save memory")
    compile: Literal["auto", "on", "off"] = flag("auto", "auto compiles a long run on a GPU")
    shard: bool = flag(False, "split the model and optimiser over the ranks (FSDP2)")


@dataclass(frozen=True)
class OutputConfig(EmaConfig):
    """output"""

    output_dir: Path = flag(None, "(default: a new folder under runs/)")
    dry_run: bool = flag(False, "show what would be trained, and load no weights")
    eval_every: Count | None = flag(None, "steps between validations (default: 100, or fewer)")
    save_every: Natural | None = flag(None, "steps between checkpoints (default: 30 minutes)")
    resume: bool = flag(False, "continue from the last checkpoint in --output-dir, if any")
    save_ema: bool = flag(False, "also save the moving average of the weights, in ema/")
    report_to: list[str] = flags("also log there", choices=("tensorboard", "wandb"))
    script: str = ""


@dataclass(frozen=True)
class TrainConfig(
    OutputConfig, CostConfig, StoppingConfig, OptimizerConfig, BatchConfig, LoraConfig
):
    """What every trainer has."""
