"""A tokenised corpus as windows, each read from the disk when a step asks for it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config import BatchConfig, DataConfig
from . import token_cache
from .dataset import Counts, Data, Source
from .files import source_digest
from .tokens import Example, Tokens, load_tokenizer


class Windows(Sequence[Example]):
    """Documents are cut, from their own start, into pieces of at most `length` targets.

    A window holds the pieces that begin within its `length` targets of the corpus. So a short
    document is never cut, and windows hold `length` targets on average.
    """

    def __init__(self, folder: Path, length: int) -> None:
        self.tokens = np.memmap(folder / "tokens.bin", np.int32, "r")
        self.ends = np.memmap(folder / "ends.bin", np.int64, "r")
        self.length = length

    def start(self, document: int) -> int:
        return int(self.ends[document - 1]) if document else 0

    def __len__(self) -> int:
        start = self.start(len(self.ends) - 1)
        return start // self.length + (int(self.ends[-1]) - start - 1) // self.length + 1

    def __getitem__(self, window: Any) -> Any:
        if window >= len(self):
            raise IndexError(window)
        low, high, pieces = window * self.length, (window + 1) * self.length, []
        first, last = np.searchsorted(self.ends, [low, high - 1], side="right")
        for document in range(first, min(last + 1, len(self.ends))):
            start, end = self.start(document), int(self.ends[document])
            start = start if start >= low else low + (start - low) % self.length
            if start < end:
                # Each document holds one token more than it has targets, and so does each piece.
                stop = min(start + self.length, end)
                ids = np.array(self.tokens[start + document : stop + document + 1])
                pieces.append(Tokens(ids, np.arange(len(ids)) > 0))
        return Example(pieces)


def read(config: DataConfig, paths: list[str], tokenizer: Any) -> Source:
    files = source_digest(paths, config.columns)
    folder = token_cache.cached(paths, config.columns, files, tokenizer)
    saved = json.loads((folder / "counts.json").read_text())
    counts = Counts(saved["kept"], Counter(saved["dropped"])).report(paths)
    windows = Windows(folder, config.max_length)
    counts["tokens"] = len(windows.tokens)
    longest = min(saved["longest"], config.max_length) + 1
    return Source(windows, counts, saved["digest"], files, longest, groups=np.arange(len(windows)))


def read_corpus(config: BatchConfig) -> Data:
    tokenizer = load_tokenizer(config)
    sources = [read(config, paths, tokenizer) for paths in (config.data, config.eval_data) if paths]
    return Data(config, tokenizer, [tokenizer.eos_token_id], sources)
