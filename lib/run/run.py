"""A run's output folder while it trains: metrics, stopping rules, checkpoints and the model."""

import json
import os
import signal
import time
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import VERSION, load, ranks
from ..data import Data, Example
from ..ema import EMA
from ..errors import UserError
from ..model import Model
from ..sampling import Reply
from ..teacher import Teacher
from . import checkpoint, folder
from .launch import Interrupted
from .log import Log, summary
from .metrics import Diverged, OnEveryRank
from .settings import TrainConfig
from .stopping import Stopping

SAVE_SECONDS = 30 * 60
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")


class Run:
    """A checkpoint holds the model's trainable weights, and the state of all that is named here.

    Use it in a `with` block: if the block fails, the last whole step is checkpointed.
    """

    def __init__(
        self,
        config: TrainConfig,
        data: Data,
        model: Model,
        teacher: Teacher | None = None,
        **state: Optimizer | LRScheduler,
    ) -> None:
        self.config, self.data, self.model, self.teacher = config, data, model, teacher
        self.optimizers = {name: x for name, x in state.items() if isinstance(x, Optimizer)}
        self.schedulers = [x for x in state.values() if isinstance(x, LRScheduler)]
        self.weights, self.stopping = model.trainable(), Stopping(config)
        self.average = EMA(self.weights, config.ema_decay, debias=True) if config.save_ema else None
        self.best = {n: w.detach().clone() for n, w in self.weights.items() if config.early_stop}
        self.record = describe(config, data, model.digest + (teacher.digest if teacher else ""))
        # A stopping rule needs enough validations to choose from.
        watches_validation = any(name.startswith("eval_") for name in self.stopping.names)
        usual = min(100, max(1, data.steps // 20)) if watches_validation else 100
        self.eval_every = config.eval_every or usual

        self.steps_done = self.steps_saved = 0
        self.line: dict[str, float] = {}  # the metrics of a step that is not yet logged
        self.logged = dict.fromkeys(["step", "tokens_per_s"])  # the names of the metrics so far
        self.is_mid_update = self.was_finished = False
        self.my_signal = self.signal = 0  # received by this rank; agreed on by all
        self.log: Log | None = None

    def __enter__(self) -> Self:
        self.lock = folder.claim(self.config.output_dir, self.config) if ranks.rank() == 0 else None
        for optimizer in self.optimizers.values():
            optimizer.register_step_pre_hook(lambda *unused: setattr(self, "is_mid_update", True))
        self.handlers = {}
        for number in (getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup sets it
                self.handlers[number] = signal.signal(number, self.on_signal)
        return self

    def on_signal(self, number: int, frame: Any) -> None:
        if number == self.my_signal == signal.SIGINT:  # a second Ctrl-C
            os._exit(128 + number)
        self.my_signal = number  # acted on between steps, where all ranks can agree

    def resume(self) -> int:
        """Restore the last checkpoint, if there is one. Returns the number of steps done."""
        output_dir = self.config.output_dir
        found = checkpoint.latest(output_dir)
        earlier = folder.read(output_dir)
        if earlier.get("finished"):
            changes = require_same_run(earlier, self.record)
            self.was_finished = not changes.keys() & folder.CHANGES_THE_RESULT
            if self.was_finished:
                return self.data.steps
            if not found:
                raise UserError(f"{output_dir} finished with no checkpoint; pass it as --model")
        if found:
            self.restore(found)
        ranks.wait()
        folder.write(output_dir, self.record)
        if ranks.rank() == 0:
            self.log = Log(self.config, self.record["options"], self.steps_done, self.data.steps)
        self.saved_at = time.monotonic()
        self.start_step()
        return self.data.steps if self.should_stop else self.steps_done

    def restore(self, found: checkpoint.Checkpoint) -> None:
        changes, step = require_same_run(found.record, self.record), found.state["step"]
        if step > self.data.steps:
            raise UserError(f"cannot end at step {self.data.steps}: this run has taken {step}")
        self.stopping.resume(found.state["stopping"], set(changes))
        for group, tensors in self.tensors().items():
            found.restore(group, tensors)
        if self.teacher and self.teacher.remembers and "teacher_scores" in found.groups:
            stored = found.read("teacher_scores")
            keys, logp = stored["keys"].tolist(), stored["logp"].tolist()
            self.teacher.scores = dict(zip(keys, logp, strict=True))
        for name, optimizer in self.optimizers.items():
            found.restore_optimizer(name, optimizer, self.weights)
        for scheduler in self.schedulers:  # replayed, so that it follows a new length or rate
            for _ in range(step):
                scheduler.step()
        if self.average:  # format 1's was not debiased, and goes on as it was
            self.average.updates, self.average.debias = step, found.state.get("debiased", False)
        self.steps_done = self.steps_saved = step
        self.record = found.record | self.record
        ranks.say(f"resuming after step {step}")
        for name, (before, now) in changes.items():
            ranks.say(f"{folder.as_flag(name)} was {before} and is now {now}")
            change = {"step": step, "option": name, "from": before, "to": now}
            self.record.setdefault("changes", []).append(change)

    def tensors(self) -> dict[str, checkpoint.Tensors]:
        groups: dict[str, checkpoint.Tensors] = {
            "weights": self.weights,
            "teacher": self.teacher.weights if self.teacher else {},
            "ema": self.average.shadow if self.average else {},
            "best": self.best if self.stopping.state["best"] is not None else {},
        }
        return {name: tensors for name, tensors in groups.items() if tensors}

    def start_step(self) -> None:
        """Every generator restarts from the seed and the step, which are thus its whole state."""
        sequence = np.random.SeedSequence([self.config.seed, ranks.rank(), self.steps_done + 1])
        transformers.set_seed(int(sequence.generate_state(1)[0]))
        self.began = time.perf_counter()

    def count_step(self, results: dict[str, float]) -> None:
        """Call it when an update is whole, the scheduler's and the teacher's parts included."""
        self.logged |= dict.fromkeys([*results, *self.record.get("before_training", {})])
        for name in self.stopping.names - self.logged.keys():
            raise UserError(f"cannot stop on {name}; this run logs {', '.join(self.logged)}")
        if self.average:
            self.average.update()
        self.steps_done += 1
        self.line = {"step": self.steps_done, **results}
        if "tokens" in results:
            self.line["tokens"] = int(results["tokens"])
            self.line["tokens_per_s"] = results["tokens"] / (time.perf_counter() - self.began)
        self.apply_stopping_rules(self.stopping.window_means(self.line))
        self.is_mid_update = False

    def apply_stopping_rules(self, values: dict[str, float]) -> None:
        if self.stopping.update(self.steps_done, values):
            for name, best in self.best.items():
                best.copy_(self.weights[name].detach())

    def validation_due(self) -> bool:
        """Before the first step, every --eval-every steps, and after the last."""
        if not self.data.held_out or self.was_finished:
            return False
        if not self.line:
            return self.steps_done == 0
        is_last = self.steps_done == self.data.steps or self.stopping.state["reason"]
        return bool(is_last) or self.steps_done % self.eval_every == 0

    def add_validation(self, results: dict[str, float]) -> None:
        results = {f"eval_{name}": value for name, value in results.items()}
        self.apply_stopping_rules(results)
        if self.teacher:
            self.teacher.share_scores()
        if self.line:
            self.line |= results
        else:
            self.record["before_training"] = results
            ranks.say(f"before training: {summary(results)}")
            self.start_step()

    def log_samples(
        self, prompts: list[Example], replies: list[Reply], rewards: list[Any] | None = None
    ) -> None:
        rows = []
        for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            row = {"step": self.steps_done + 1, "prompt": prompt.extra.text}
            row |= {"reply": reply.text(self.data.tokenizer), "truncated": reply.truncated}
            rows.append(row | (rewards[i] if rewards else {}))
        if self.log:
            self.log.write_samples(rows)

    def log_and_checkpoint(self) -> None:
        self.flush_line()
        # Clocks and signals differ between ranks; what is done about them must not.
        every = self.config.save_every
        is_overdue = every is None and time.monotonic() - self.saved_at > SAVE_SECONDS
        overdue, signals = zip(*ranks.gather((is_overdue, self.my_signal)), strict=True)
        self.signal = max(signals)
        if self.signal or any(overdue) or (every and self.steps_done % every == 0):
            self.save_checkpoint()
            ranks.wait()
        self.start_step()

    def flush_line(self) -> None:
        line, self.line = self.line, {}
        if self.log and line:
            self.log.write_metrics(line)

    @property
    def should_stop(self) -> bool:
        return bool(self.signal or self.stopping.state["reason"])

    def save_checkpoint(self) -> None:
        if self.log:
            self.log.sync()
        groups, numbers = self.tensors(), {}
        if self.teacher and (scores := self.teacher.scores):  # scored anew, they'd round otherwise
            keys, logp = torch.tensor(list(scores)), torch.tensor(list(scores.values()))
            groups["teacher_scores"] = {"keys": keys, "logp": logp}
        for name, optimizer in self.optimizers.items():
            kinds, numbers[name] = checkpoint.optimizer_state(optimizer, self.weights)
            groups |= {f"{name}.{kind}": tensors for kind, tensors in kinds.items()}
        state = {"step": self.steps_done, "stopping": self.stopping.state, "numbers": numbers}
        state |= {"debiased": bool(self.average and self.average.debias), "run": self.record}
        checkpoint.save(self.config.output_dir, state, groups)
        self.steps_saved, self.saved_at = self.steps_done, time.monotonic()

    def save_model(self) -> None:
        """Save the trained model, unless a signal cut the run short."""
        output_dir, state = self.config.output_dir, self.stopping.state
        if self.was_finished:
            return ranks.say(f"the run in {output_dir} has already finished")
        if self.log:
            self.log.bar.close()
        if self.signal:
            ranks.say(f"interrupted; continue with --resume --output-dir {output_dir}")
            raise Interrupted(self.signal)
        if 0 < self.steps_saved < self.steps_done:  # so that a long run can be made longer
            self.save_checkpoint()
        if state["reason"]:
            ranks.say(f"stopped after step {self.steps_done}: {state['reason']}")
        if state["best"] is not None:
            ranks.say(f"keeping the best model, from step {state['best_step']}")
        groups = self.tensors()
        models = {
            output_dir / "ema": groups.get("ema"),
            output_dir: groups.get("best", self.weights),
        }
        for path, weights in models.items():
            if whole := checkpoint.on_first_rank(weights or {}):
                checkpoint.save_model(path, whole, self.config, self.record)
        folder.write(output_dir, self.record | {"finished": self.steps_done})
        ranks.wait()
        ranks.say(f"saved the model in {output_dir}")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # Sharded weights need every rank, and another may be waiting in a different collective.
        can_save = not self.model.plan.shard or isinstance(error, OnEveryRank)
        is_whole = not self.is_mid_update and not isinstance(error, Diverged)
        if error and can_save and is_whole and self.steps_done > self.steps_saved:
            try:
                self.flush_line()
                self.save_checkpoint()
                ranks.say(f"checkpointed step {self.steps_done}; continue with --resume")
            except Exception as failure:
                ranks.say(f"step {self.steps_done} could not be checkpointed: {failure}")
        if self.log:
            self.log.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if self.lock:
            self.lock.release()


def describe(config: TrainConfig, data: Data, model_digest: str) -> folder.Record:
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {
        "options": json.loads(json.dumps(asdict(config), default=str)),
        "versions": {"plaintune": VERSION} | libraries,
        "ranks": ranks.size(),
        "counts": data.counts,
        "digests": {"data": data.digest, "files": data.source_digest, "model": model_digest},
        "stops": data.stops,
        "chat_template": data.tokenizer.chat_template,
    }


def require_same_run(old: folder.Record, new: folder.Record) -> dict[str, list[Any]]:
    """The options that have changed, if the model and the data have not."""
    changes = folder.changed_options(old["options"], new["options"])
    release = old["versions"]["plaintune"]
    # Release 0.1 loaded some multimodal models in part, so its digest of them is not comparable.
    is_comparable = release != "0.1.0" or "text_config" not in load.config_json(
        new["options"]["model"]
    )
    if is_comparable and old["digests"]["model"] != new["digests"]["model"]:
        raise UserError("cannot resume: the model is not what this run began with")
    if old["digests"]["data"] != new["digests"]["data"]:
        if "files" in old["digests"]:
            same_files = old["digests"]["files"] == new["digests"]["files"]
        else:  # release 0.1 kept only the count of rows
            same_files = old["counts"]["data"]["read"] == new["counts"]["data"]["read"]
        if release == VERSION or not same_files or changes.keys() & {"columns", "chat_template"}:
            raise UserError("cannot resume: the data is not what this run began with")
        ranks.say(f"plaintune {release} read these rows differently; using the corrected tokens")
    return changes
