"""Find loops: text that repeats itself."""

import re
from collections.abc import Iterator

import numpy as np

COPIES, CHARACTERS = 4, 60  # the least that counts as a loop
OVERLAP = CHARACTERS - CHARACTERS // COPIES  # so at least this much of a loop recurs a period later
WORD_START, LETTER = re.compile(r"\b[^\W_]"), re.compile(r"[^\W_]")


def repeats(text: str) -> Iterator[tuple[int, int, int]]:
    """(start, period, end) of each stretch that repeats itself often enough to be a loop."""
    periods, last_seen = set(), dict[str, int]()
    for i in range(len(text) - OVERLAP + 1):
        periods.add(i - last_seen.get(text[i : i + OVERLAP], i))
        last_seen[text[i : i + OVERLAP]] = i
    letters = np.array([ord(letter) for letter in text])
    for period in periods - {0}:
        same = np.r_[False, letters[period:] == letters[:-period], False]
        for start, stop in np.flatnonzero(np.diff(same)).reshape(-1, 2).tolist():
            if stop + period - start >= max(COPIES * period, CHARACTERS):
                yield start, period, stop + period


def find_loops(text: str) -> list[tuple[int, int]]:
    """The span of each loop's second copy, from its first word. A ruled line has none."""
    spans, done = [], 0
    for start, period, end in sorted(repeats(text)):
        second = start + period, start + 2 * period
        letter = WORD_START.search(text, *second) or LETTER.search(text, *second)
        if letter and start >= done:
            spans.append((letter.start(), letter.start() + period))
            done = end
    return spans
