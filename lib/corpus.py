"""A tokenised corpus as windows, each read from the disk when a step asks for it."""

import json
from argparse import Namespace as Args
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import load, token_cache
from .data import Counts, Data, Source
from .tokens import Example, Tokens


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


def read(args: Args, paths: list[str], tokenizer: Any) -> Source:
    folder = token_cache.cached(args, paths, tokenizer)
    saved = json.loads((folder / "counts.json").read_text())
    counts = Counts(saved["kept"], Counter(saved["dropped"])).report(paths)
    windows = Windows(folder, args.max_length)
    counts["tokens"] = len(windows.tokens)
    return Source(windows, counts, saved["digest"], groups=np.arange(len(windows)))


def build(args: Args) -> Data:
    tokenizer = load.tokenizer(args)
    sources = [read(args, paths, tokenizer) for paths in (args.data, args.eval_data) if paths]
    return Data(args, tokenizer, {tokenizer.eos_token}, sources)
