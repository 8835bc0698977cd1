"""A run's examples: the validation split, the number of steps, and the batch at each step."""

import hashlib
import math
from argparse import Namespace as Args
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from . import ranks, schedules
from .errors import UserError, blame
from .tokens import Example


@dataclass
class Counts:
    """Rows read = rows kept + rows dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)  # kept, but not whole

    def report(self, sources: list[str]) -> dict[str, Any]:
        read, name = self.kept + self.dropped.total(), ", ".join(sources)
        reasons = [f"{n:,} dropped: {reason}" for reason, n in self.dropped.most_common()]
        reasons += [f"{n:,} {what}" for what, n in self.changed.most_common()]
        if not self.kept:
            raise UserError("; ".join([f"{name}: no usable row among {read:,}", *reasons]))
        ranks.say("\n  ".join([f"{name}: {read:,} rows read, {self.kept:,} kept", *reasons]))
        return {"read": read} | vars(self)


@dataclass
class Source:
    """The examples made from one list of files."""

    examples: Sequence[Example]
    counts: dict[str, Any]
    digest: str  # of the tokens, so it changes with the data, the template and the tokenizer
    groups: np.ndarray  # for each example, a number shared by those that a split must not part
    runs: np.ndarray | None = None  # the same, for neighbours that a shuffle keeps together


def digest(examples: Iterable[Example]) -> str:
    state = hashlib.sha256()
    for example in examples:
        for sequence in example.sequences:
            state.update(sequence.ids.tobytes() + sequence.trained.tobytes())
        state.update(repr(example.extra).encode())
    return state.hexdigest()


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """0, 1, 2... for each new key, and the same number again for a key seen before."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


class Data:
    def __init__(self, args: Args, tokenizer: Any, stops: set[str], sources: list[Source]) -> None:
        """`sources` is that of --data, then that of --eval-data if there is one."""
        self.args, self.tokenizer, self.source = args, tokenizer, sources[0]
        self.stops: list[int] = sorted(tokenizer.convert_tokens_to_ids(list(stops)))
        self.digest = " ".join(source.digest for source in sources)

        held = self.hold_out(args.eval_fraction)
        self.train = np.flatnonzero(~held)  # indices into the source
        self.held_out = [self.source.examples[i] for i in np.flatnonzero(held).tolist()]
        self.counts = {"data": self.source.counts}
        if args.eval_data:
            self.held_out, self.counts["eval_data"] = list(sources[1].examples), sources[1].counts

        self.steps_per_epoch = math.ceil(len(self.train) / args.batch_size)
        self.steps: int = args.max_steps or math.ceil(args.epochs * self.steps_per_epoch)
        warmup = args.warmup_steps
        warmup = schedules.default_warmup(self.steps) if warmup is None else warmup
        with blame("--warmup-steps", ValueError):
            self.schedule = schedules.Schedule(
                args.schedule, self.steps, warmup, args.min_rate, args.cycle_length, args.t_mult
            )
        self.order = lru_cache(maxsize=1)(self.shuffle)
        ranks.say(
            f"{self.steps:,} steps of {args.batch_size} over {len(self.train):,} examples"
            + (f"; {len(self.held_out):,} more for validation" if self.held_out else "")
        )
        ranks.wait()  # however long the slowest rank took to get here

    def hold_out(self, fraction: float) -> np.ndarray:
        """Whole groups, in a seeded order, until they make up the fraction."""
        groups = self.source.groups
        if not fraction:
            return np.zeros(len(groups), bool)
        sizes = np.bincount(groups)
        order = np.random.default_rng(self.args.seed).permutation(len(sizes))
        enough = np.searchsorted(sizes[order].cumsum(), max(1, round(fraction * len(groups))))
        held = np.isin(groups, order[: enough + 1])
        if held.all():
            raise UserError("--eval-fraction leaves nothing to train on; lower it or add data")
        return held

    def shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self.args.seed, epoch + 1])
        runs = self.train if self.source.runs is None else self.source.runs[self.train]
        return self.train[np.argsort(random.permutation(runs.max() + 1)[runs], kind="stable")]

    def batch(self, step: int) -> list[Example]:
        """A function of the seed and the step alone: the same on every rank, and on resuming."""
        epoch, index = divmod(step, self.steps_per_epoch)
        size = self.args.batch_size
        return [self.source.examples[i] for i in self.order(epoch)[index * size :][:size]]
