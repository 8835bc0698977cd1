"""Learning-rate schedules. This file can be pasted into any project."""

import math
from dataclasses import dataclass

KINDS = ("cosine", "sgdr", "linear", "constant")


def default_warmup(total_steps: int) -> int:
    return min(1000, total_steps // 10)


def preference_lr(width: int, total_steps: int, lora: bool = False) -> float:
    """A peak rate for DPO or PPO: the published one from 500 steps on, and higher on a short run.

    Zephyr and Tulu 3 (width 4,096) use 5e-7, and SmolLM2 1e-6. An adapter takes ten times more.
    """
    published = min(1e-6, 0.0022 / width) * (10 if lora else 1)
    highest = 5e-5 if lora else 0.01 / width
    return min(highest, published * max(1, 500 / total_steps))


@dataclass(frozen=True)
class Schedule:
    """Call it with a step, counted from 0, for the multiplier of the peak rate."""

    kind: str
    total_steps: int
    warmup_steps: int = 0
    min_rate: float = 0.05  # a floor under the curve, not a rescaling of it
    cycle_length: int = 1000  # sgdr (arXiv 1608.03983): the first cycle's steps
    t_mult: float = 2.0  # sgdr: each cycle is this many times longer than the last

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"the schedule must be one of {', '.join(KINDS)}")
        if self.warmup_steps < 0:
            raise ValueError("warmup_steps must not be negative")
        if not 0 <= self.min_rate <= 1:
            raise ValueError("min_rate must be between 0 and 1")
        if self.cycle_length <= 0:
            raise ValueError("cycle_length must be positive")
        if not self.t_mult >= 1:
            raise ValueError("t_mult must be at least 1")
        if self.kind in ("cosine", "linear") and self.warmup_steps >= self.total_steps:
            raise ValueError(f"warmup_steps must be less than the run's {self.total_steps} steps")

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return max(self.min_rate, step / self.warmup_steps)
        if self.kind == "constant":
            return 1.0
        done: float = step - self.warmup_steps
        length: float = self.total_steps - self.warmup_steps
        if self.kind == "sgdr":
            length = self.cycle_length
            while done >= length:
                done, length = done - length, length * self.t_mult
        progress = min(1.0, done / length)
        curve = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return max(self.min_rate, curve)
