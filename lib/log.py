"""Where metrics go: metrics.jsonl, the progress bar, and TensorBoard or Weights & Biases."""

import json
import os
import sys
import time
from argparse import Namespace as Args
from typing import Any

from tqdm import tqdm

from . import ranks

HEADLINES = ("loss", "reward", "reward_margin", "reward_accuracy", "chosen_win", "token_accuracy")


def summary(metrics: dict[str, float]) -> str:
    shown = [name for name in metrics if name.removeprefix("eval_") in HEADLINES]
    return ", ".join(f"{name} {metrics[name]:.4f}" for name in shown)


class Log:
    """Made on rank 0 alone."""

    def __init__(self, args: Args, start: int, steps: int) -> None:
        self.file = open(args.output_dir / "metrics.jsonl", "ab+")  # noqa: SIM115
        self.file.seek(0)  # the steps after the checkpoint are about to be taken again
        self.file.truncate(sum(len(self.file.readline()) for _ in range(start)))
        layout = "{n}/{total} |{bar}| {remaining} left{postfix}"
        self.bar = tqdm(
            initial=start, total=steps, bar_format=layout, disable=not sys.stderr.isatty()
        )
        self.start, self.began, self.printed = start, time.monotonic(), 0.0

        self.board: Any = None
        self.wandb: Any = None
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(args.output_dir / "tensorboard", purge_step=start + 1)
        if "wandb" in args.report_to:
            import wandb

            self.wandb = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "plaintune"),
                name=args.output_dir.name,
                dir=args.output_dir,
                config=json.loads(json.dumps(vars(args), default=str)),
            )

    def write(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self.file.write(json.dumps(metrics).encode() + b"\n")
        self.file.flush()
        if self.board:
            for name in metrics.keys() - {"step"}:
                self.board.add_scalar(name, metrics[name], step)
        if self.wandb:
            self.wandb.log(metrics, step=step)

        text = f"{summary(metrics)}, {metrics['tokens_per_s']:,.0f} tokens/s"
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update()
        # A log file gets a line now and then in place of the bar.
        due = now - self.printed > 10 or step == self.bar.total
        if "eval_loss" in metrics or (self.bar.disable and due):
            left = (now - self.began) / (step - self.start) * (self.bar.total - step)
            ranks.say(f"step {step}/{self.bar.total}: {text}, {tqdm.format_interval(left)} left")
            self.printed = now

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.bar.close()
        self.file.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
