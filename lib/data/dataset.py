"""A run's examples: the validation split, the number of steps, and the batch at each step."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from .. import prefix_tree, ranks
from ..config import BatchConfig
from ..errors import UserError, error_context
from .fields import Dropped, Fields
from .files import records, source_digest
from .tokens import ChosenTokens, Example, Prompt, marked

T = TypeVar("T")


class Source:
    """The files of --data, or of --eval-data, and what became of their rows."""

    examples: Sequence[Example]
    digest: str  # of the tokens, so it changes with the data, the template and the tokenizer
    longest: int  # the tokens in the longest sequence
    groups: np.ndarray  # examples with the same number stay on one side of the validation split
    runs: np.ndarray | None = None  # examples with the same number stay together in a shuffle

    def __init__(self, paths: list[str], columns: list[str], own_fields: Sequence[str] = ()):
        self.paths, self.columns, self.own_fields = paths, columns, own_fields
        self.dropped: Counter[str] = Counter()  # rows, by reason
        self.changed: Counter[str] = Counter()  # rows that were kept, but not whole
        self.files_digest = source_digest(paths, columns)

    @staticmethod
    def all(config: BatchConfig, own_fields: Sequence[str] = ()) -> list["Source"]:
        lists = [config.data, config.eval_data] if config.eval_data else [config.data]
        return [Source(paths, config.columns, own_fields) for paths in lists]

    def parse(
        self, parse_row: Callable[[Fields], T], paths: Sequence[str] = ()
    ) -> Iterator[tuple[Fields, T]]:
        """Parse each row. Count the rows that are dropped, and the fields that go unused."""
        for path in paths or self.paths:
            for where, record in records(path, self.columns):
                row = Fields(record, where)
                try:
                    with error_context(where, UnicodeError, RecursionError):
                        row.set_aside(self.own_fields)
                        result = parse_row(row)
                except Dropped as reason:
                    self.dropped[str(reason)] += 1
                    continue
                self.changed.update(row.left_out())
                yield row, result

    def keep(self, examples: list[Example], groups: np.ndarray) -> None:
        self.report(kept=len(examples))
        self.examples, self.groups, self.digest = examples, groups, digest(examples)
        self.longest = max(len(sequence) for example in examples for sequence in example.sequences)

    def report(self, kept: int) -> None:
        """Rows read = rows kept + rows dropped."""
        read, name = kept + self.dropped.total(), ", ".join(self.paths)
        reasons = [f"{n:,} dropped: {reason}" for reason, n in self.dropped.most_common()]
        reasons += [f"{n:,} {what}" for what, n in self.changed.most_common()]
        if not kept:
            raise UserError("; ".join([f"{name}: no usable row among {read:,}", *reasons]))
        ranks.say("\n  ".join([f"{name}: {read:,} rows read, {kept:,} kept", *reasons]))
        self.counts = {"read": read, "kept": kept, "dropped": self.dropped, "changed": self.changed}


def digest(examples: Iterable[Example]) -> str:
    """Stored runs hold this value and compare it on resuming, so its recipe must not change."""
    state = hashlib.sha256()
    for example in examples:
        for sequence in example.sequences:
            state.update(sequence.ids.tobytes() + sequence.trained.tobytes())
        if isinstance(example.extra, Prompt):
            state.update(f"Prompt(text={example.extra.text!r}, row={example.row!r})".encode())
        elif isinstance(example.extra, ChosenTokens):
            state.update(repr(example.extra.ids).encode())
        else:
            state.update(b"None")
    return state.hexdigest()


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """0, 1, 2... for each new key, and the same number again for a key seen before."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


@dataclass
class Subset(Sequence[Example]):
    """Some of the examples, fetched on demand: a corpus may not fit in memory."""

    examples: Sequence[Example]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.examples[i] for i in self.indices[index]]
        return self.examples[self.indices[index]]


class Data:
    def __init__(
        self, config: BatchConfig, tokenizer: Any, stops: list[int], sources: list[Source]
    ) -> None:
        """`sources` is that of --data, then that of --eval-data if there is one."""
        self.config, self.tokenizer, self.stops = config, tokenizer, stops
        self.source = sources[0]
        self.counts = {"data": self.source.counts}
        self.digest = " ".join(source.digest for source in sources)
        self.source_digest = " ".join(source.files_digest for source in sources)
        self.longest = max(source.longest for source in sources)  # tokens in a forward pass

        is_held_out = self.split(config.eval_fraction)
        self.train = Subset(self.source.examples, np.flatnonzero(~is_held_out))
        self.held_out = list(Subset(self.source.examples, np.flatnonzero(is_held_out)))
        if config.eval_data:
            self.held_out = list(sources[1].examples)
            self.counts["eval_data"] = sources[1].counts

        self.steps_per_epoch = math.ceil(len(self.train) / config.batch_size)
        steps = round(config.epochs * self.steps_per_epoch, 6)  # in floats, 1.1 * 100 > 110
        self.steps: int = config.max_steps or max(1, math.ceil(steps))
        self.epoch_order = lru_cache(maxsize=1)(self.shuffle)
        ranks.say(
            f"{self.steps:,} steps of {config.batch_size} over {len(self.train):,} examples"
            + (f"; {len(self.held_out):,} more for validation" if self.held_out else "")
        )
        ranks.wait()  # however long the slowest rank took to get here

    def split(self, fraction: float) -> np.ndarray:
        """Hold out whole groups, in a seeded order, until they make up the fraction."""
        groups = self.source.groups
        if not fraction:
            return np.zeros(len(groups), bool)
        sizes = np.bincount(groups)
        order = np.random.default_rng(self.config.seed).permutation(len(sizes))
        last = np.searchsorted(sizes[order].cumsum(), max(1, round(fraction * len(groups))))
        is_held_out = np.isin(groups, order[: last + 1])
        if is_held_out.all():
            raise UserError("--eval-fraction leaves nothing to train on; lower it or add data")
        return is_held_out

    def shuffle(self, epoch: int) -> Subset:
        indices = self.train.indices
        runs = indices if self.source.runs is None else self.source.runs[indices]
        places = np.random.default_rng([self.config.seed, epoch + 1]).permutation(runs.max() + 1)
        return Subset(self.source.examples, indices[np.argsort(places[runs], kind="stable")])

    def batch(self, step: int) -> list[Example]:
        """A function of the seed and the step alone: the same on every rank, and on resuming."""
        epoch, index = divmod(step, self.steps_per_epoch)
        start = index * self.config.batch_size
        return self.epoch_order(epoch)[start : start + self.config.batch_size]

    def preview(self) -> None:
        """For --dry-run: show what would be trained."""
        for n, example in enumerate(self.train[:3], 1):
            ranks.say(f"\n--- example {n}: ⟦these tokens⟧ are scored ---")
            texts = [marked(sequence, self.tokenizer) for sequence in example.sequences[:3]]
            ranks.say("\n--- and ---\n".join(texts))
            if isinstance(example.extra, ChosenTokens):
                chosen = [self.tokenizer.decode([token]) for token in example.extra.ids]
                ranks.say(f"--- rejected for {chosen} ---")

        steps = min(self.steps_per_epoch, 200)
        lengths, computed, scored = [], 0, 0
        for step in range(steps):
            sequences = [s for example in self.batch(step) for s in example.sequences]
            lengths += [len(s) for s in sequences]
            computed += prefix_tree.count_tokens([s.ids for s in sequences])
            scored += sum(s.count for s in sequences)
        ranks.say(f"\nlengths of the sequences in the first {steps} steps:")
        counts, edges = np.histogram(lengths, bins=min(10, len(set(lengths))))
        for count, low, high in zip(counts, edges, edges[1:], strict=False):
            bar = "#" * math.ceil(40 * count / counts.max())
            ranks.say(f"{low:7.0f} to {high:<7.0f}{count:7,} {bar}")
        ranks.say(
            f"{sum(lengths):,} tokens, of which {scored:,} are scored; sharing prefixes saves "
            f"up to {sum(lengths) - computed:,} ({1 - computed / sum(lengths):.0%})"
        )
