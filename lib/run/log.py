"""Where metrics and samples go: JSON Lines files, the console, and TensorBoard or W&B."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from .. import ranks
from .settings import OutputConfig

HEADLINES = ("loss", "reward", "reward_margin", "reward_accuracy", "chosen_win", "token_accuracy")
SAMPLE_SECONDS = 60  # between samples on the console


def summary(metrics: dict[str, float]) -> str:
    shown = [name for name in metrics if name.removeprefix("eval_") in HEADLINES]
    return ", ".join(f"{name} {metrics[name]:.4f}" for name in shown)


def open_after(path: Path, step: int) -> BinaryIO:
    """To append to, less the lines of later steps, which are about to be taken again."""
    file, end = open(path, "ab+"), 0  # noqa: SIM115
    file.seek(0)
    with suppress(ValueError):  # a line that a kill cut short
        while (line := file.readline()) and json.loads(line)["step"] <= step:
            end += len(line)
    file.truncate(end)
    return file


class Log:
    """Made on rank 0 alone."""

    def __init__(self, config: OutputConfig, options: dict[str, Any], start: int, end: int) -> None:
        self.folder, self.start, self.end = config.output_dir, start, end
        self.files = {"metrics": open_after(self.folder / "metrics.jsonl", start)}
        layout = "{n}/{total} |{bar}| {remaining} left{postfix}"
        self.bar = tqdm(
            initial=start, total=end, bar_format=layout, disable=not sys.stderr.isatty()
        )
        self.began = time.monotonic()
        self.printed_at = self.sampled_at = -float("inf")

        self.tensorboard: Any = None
        self.wandb: Any = None
        if "tensorboard" in config.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(self.folder / "tensorboard", purge_step=start + 1)
        if "wandb" in config.report_to:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "plaintune")
            self.wandb = wandb.init(
                project=project, name=self.folder.name, dir=self.folder, config=options
            )

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        if name not in self.files:
            self.files[name] = open_after(self.folder / f"{name}.jsonl", self.start)
        for row in rows:
            self.files[name].write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
        self.files[name].flush()

    def write_samples(self, samples: list[dict[str, Any]]) -> None:
        self.append("samples", samples)
        if time.monotonic() - self.sampled_at > SAMPLE_SECONDS:
            sample, self.sampled_at = samples[0], time.monotonic()
            reward = f" (reward {sample['reward']:.3g})" if "reward" in sample else ""
            ranks.say(f"sample{reward}: {sample['prompt'][-100:]!r} -> {sample['reply'][:300]!r}")

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self.append("metrics", [metrics])
        if self.tensorboard:
            for name in metrics.keys() - {"step"}:
                self.tensorboard.add_scalar(name, metrics[name], step)
        if self.wandb:
            self.wandb.log(metrics, step=step)

        text = f"{summary(metrics)}, {metrics.get('tokens_per_s', 0):,.0f} tokens/s"
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update()
        # A log file gets a line now and then in place of the bar.
        is_due = now - self.printed_at > 10 or step == self.end
        if "eval_loss" in metrics or (self.bar.disable and is_due):
            left = (now - self.began) / (step - self.start) * (self.end - step)
            ranks.say(f"step {step}/{self.end}: {text}, {tqdm.format_interval(left)} left")
            self.printed_at = now

    def sync(self) -> None:
        for file in self.files.values():
            os.fsync(file.fileno())

    def close(self) -> None:
        self.bar.close()
        for output in [*self.files.values(), self.tensorboard]:
            if output:
                with suppress(OSError):  # the disk may be full
                    output.close()
        if self.wandb:
            self.wandb.finish()
