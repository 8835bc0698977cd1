"""Find what FTPO should unlearn in a model's text: banned phrases, and loops."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data import open_text
from ..errors import UserError

COPIES, CHARACTERS = 4, 60  # the least that counts as a loop


class Hit(NamedTuple):
    at: int  # the character whose token is rejected
    text: str


def folded(text: str) -> str:
    return " ".join(text.lower().replace("’", "'").split())


class Ban:
    """Words and phrases, one a line, matched whole and in any case."""

    def __init__(self, path: Path) -> None:
        with open_text(path) as file:
            phrases = sorted({folded(line) for line in file} - {""}, key=lambda p: (-len(p), p))
        if not phrases:
            raise UserError(f"{path} is empty; give one word or phrase a line")
        either = "|".join(map(re.escape, phrases)).replace(r"\ ", r"\s+").replace("'", "['’]")
        self.pattern = re.compile(rf"(?<![^\W_])(?:{either})(?![^\W_])", re.IGNORECASE)
        self.beginnings = {phrase[:n] for phrase in phrases for n in range(1, len(phrase) + 1)}

    def hits(self, text: str) -> list[Hit]:
        return [Hit(found.start(), folded(found[0])) for found in self.pattern.finditer(text)]

    def begins(self, token: str) -> bool:
        return folded(token) in self.beginnings


def repeats(text: str) -> Iterator[tuple[int, int, int]]:
    """(start, period, end) of each stretch that repeats itself often enough to be a loop."""
    letters = np.array([ord(letter) for letter in text])
    for period in range(1, len(text) // COPIES + 1):
        same = np.r_[False, letters[period:] == letters[:-period], False]
        starts, stops = np.flatnonzero(np.diff(same)).reshape(-1, 2).T
        long = stops + period - starts >= max(COPIES * period, CHARACTERS)
        for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True):
            yield start, period, stop + period


def loops(text: str) -> list[Hit]:
    """Each loop, at the first word of its second copy. A ruled line has no word, and is none."""
    hits, done = [], 0
    for start, period, end in sorted(repeats(text)):
        second = start + period, start + 2 * period
        word = re.compile(r"\b[^\W_]").search(text, *second) or re.compile(r"[^\W_]").search(
            text, *second
        )
        if word and start >= done:
            hits.append(Hit(word.start(), folded(text[word.start() :][:period])))
            done = end
    return hits
