"""What happens between a loop's steps: validate, log, checkpoint, stop, and at the end save."""

import signal
import time
from argparse import Namespace as Args
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from . import checkpoint, export, folder, ranks
from .data import Data
from .ema import EMA
from .log import Log, summary
from .policy import Policy
from .stopping import Stopping
from .tally import Metrics, Tally
from .teacher import Teacher
from .tokens import Example

Shares = Iterator[tuple[Tensor, Metrics]]  # for each micro-batch, its share of the loss
Objective = Callable[[list[Example]], Shares]
SAVE_SECONDS = 30 * 60


class Run:
    def __init__(
        self,
        args: Args,
        data: Data,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        objective: Objective,
        teacher: Teacher | None = None,
    ) -> None:
        self.args, self.data, self.policy = args, data, policy
        self.optimizer, self.objective, self.teacher = optimizer, objective, teacher
        self.stopping = Stopping(args)
        self.average = EMA(policy.weights, args.ema_decay) if args.save_ema else None
        self.best = {n: w.detach().clone() for n, w in policy.weights.items() if args.early_stop}
        self.record = folder.describe(args, data.counts, data=data.digest, model=policy.digest)
        self.step = self.saved_step = self.interrupted = 0  # `step` counts those taken

        earlier, found = folder.read(args.output_dir), checkpoint.latest(args.output_dir)
        if found:
            path, state = found
            folder.require_same(state["run"], self.record)
            checkpoint.restore(path, self.tensors())
            self.step = self.saved_step = state["step"]
            self.stopping.state, self.record = state["stopping"], state["run"] | self.record
            ranks.say(f"resuming after step {self.step}")
        elif earlier.get("finished"):
            folder.require_same(earlier, self.record)
            ranks.say(f"the run in {args.output_dir} has already finished")
            ranks.leave(0)
        folder.write(args.output_dir, self.record)
        self.log = Log(args, self.step, data.steps) if ranks.rank() == 0 else None

    def tensors(self) -> dict[str, checkpoint.Tensors]:
        return {
            "weights": self.policy.weights,
            "teacher": self.teacher.weights if self.teacher else {},
            "ema": self.average.shadow if self.average else {},
            "best": self.best,
            **checkpoint.moments(self.optimizer, self.policy.weights),
        }

    def seed(self, *keys: int) -> None:
        """Every generator restarts from the seed and the step, which are thus its whole state."""
        sequence = np.random.SeedSequence([self.args.seed, ranks.rank(), *keys])
        transformers.set_seed(int(sequence.generate_state(1)[0]))

    def steps(self) -> Iterator[int]:
        """The steps that remain, counted from 0. Each comes with its learning rate set."""
        if self.data.held_out and self.step == 0:
            self.record["before_training"] = self.evaluate()
            ranks.say(f"before training: {summary(self.record['before_training'])}")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.on_signal)
        self.saved_at = time.monotonic()
        while self.step < self.data.steps and not self.stopping.state["reason"]:
            self.seed(self.step + 1)
            for group in self.optimizer.param_groups:
                group["lr"] = self.args.lr * self.data.schedule(self.step)
            self.began, self.policy.tokens = time.perf_counter(), 0
            yield self.step

    def on_signal(self, number: int, frame: Any) -> None:
        self.interrupted = number  # acted on between steps, where all ranks can agree

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The held-out examples are one large batch."""
        self.seed(0)
        tally = Tally()
        for loss, metrics in self.objective(self.data.held_out):
            tally.add(loss, metrics)
        return {f"eval_{name}": value for name, value in tally.read().items()}

    def end_step(self, measured: dict[str, float]) -> None:
        args, self.step = self.args, self.step + 1
        if self.average:
            self.average.update()
        tokens, seconds = self.policy.tokens, time.perf_counter() - self.began
        metrics = {"step": self.step, **measured, "lr": self.optimizer.param_groups[0]["lr"]}
        metrics |= {"tokens": tokens, "tokens_per_s": tokens / seconds}
        self.stopping.check([*metrics, *self.record.get("before_training", {})])

        # Clocks and signals differ between ranks; what is done about them must not.
        overdue = args.save_every is None and time.monotonic() - self.saved_at > SAVE_SECONDS
        reports = ranks.gather((metrics, overdue, self.interrupted))
        (metrics, overdue, _), interrupted = reports[0], max(report[2] for report in reports)

        due = self.step % args.eval_every == 0 or self.step == self.data.steps
        if self.data.held_out and due:
            metrics |= self.evaluate()
        if self.stopping.update(metrics):
            for name, best in self.best.items():
                best.copy_(self.policy.weights[name].detach())
        if self.data.held_out and not due and self.stopping.state["reason"]:
            metrics |= self.evaluate()
        if self.log:
            self.log.write(metrics)

        if interrupted or overdue or (args.save_every and self.step % args.save_every == 0):
            self.save_checkpoint()
        if interrupted:
            self.close(f"interrupted; continue with --resume --output-dir {args.output_dir}")
            ranks.leave(128 + interrupted)

    def save_checkpoint(self) -> None:
        if self.log:
            self.log.sync()
        state = {"step": self.step, "seed": self.args.seed, "stopping": self.stopping.state}
        checkpoint.save(self.args.output_dir, state | {"run": self.record}, self.tensors())
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def close(self, *words: str) -> None:
        if self.log:
            self.log.close()
        for line in words:
            ranks.say(line)

    def finish(self) -> None:
        args, state, words = self.args, self.stopping.state, []
        if 0 < self.saved_step < self.step:  # a long run must not depend on the export working
            self.save_checkpoint()
        if state["reason"]:
            words.append(f"stopped after step {self.step}: {state['reason']}")
        weights: checkpoint.Tensors = self.policy.weights
        if state["best"] is not None:
            weights = self.best
            words.append(f"keeping the best model, from step {state['best_step']}")
        self.close(*words)
        self.optimizer.state.clear()  # room for the export
        if self.average:
            export.save(self.policy, self.average.shadow, args, self.data, args.output_dir / "ema")
        export.save(self.policy, weights, args, self.data, args.output_dir)
        folder.write(args.output_dir, self.record | {"finished": self.step})
        ranks.say(f"saved the model in {args.output_dir}")
