"""Compare a model's samples with people's text, or with another model's samples."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..data import Example, continued
from .bans import STOP_WORDS, UNSPACED, Ban, split_words

MIN_PROMPTS = 5  # a word in the replies to fewer prompts than this is a topic, and not a habit
STEM = 5  # words that share this many first letters are taken as forms of one word


class Sample(NamedTuple):
    prompt: str
    reply: str
    ids: list[int]


class Habit(NamedTuple):
    phrase: str
    ratio: float  # its rate in the samples, over its rate in the reference text
    times: int


def phrases(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Each run of one to three words with no punctuation, and no stop word at either end."""
    is_content = [word.isalpha() and not STOP_WORDS.fullmatch(word) for word in words]
    for first in range(len(words)):
        for last in range(first, min(first + 3, len(words))):
            if not is_content[first] or not words[last].isalpha():
                break
            if is_content[last]:
                yield words[first : last + 1]


def overused(samples: list[Sample], reference: list[str], min_ratio: float) -> list[Habit]:
    """What the samples use, unasked, `min_ratio` times as often as the reference. Worst first."""
    counts, prompts, size = Counter[tuple[str, ...]](), defaultdict(set), 0
    for sample in samples:
        asked = {word[:STEM] for word, *_ in phrases(split_words(sample.prompt))}
        words = split_words(sample.reply)
        size += len(words)
        for phrase in phrases(words):
            if not any({w[:STEM], w.removesuffix("s"), w + "s"} & asked for w in phrase):
                counts[phrase] += 1
                prompts[phrase].add(sample.prompt)
    usual, usual_size = Counter[tuple[str, ...]](), 1
    for words in map(split_words, reference):
        usual.update(phrase for phrase in phrases(words) if phrase in counts)
        usual_size += len(words)

    habits = []
    for phrase, times in counts.items():
        ratio = (times / size) / ((usual[phrase] + 1) / usual_size)  # add-one smoothing
        if ratio >= min_ratio and len(prompts[phrase]) >= MIN_PROMPTS:
            habits.append(Habit(re.sub(f" (?=[{UNSPACED}])", "", " ".join(phrase)), ratio, times))
    ban = Ban([habit.phrase for habit in habits if " " not in habit.phrase])
    habits = [h for h in habits if " " not in h.phrase or not ban(h.phrase)]  # a word covers it
    return sorted(habits, key=lambda habit: -habit.times * math.log(habit.ratio))


def distinct_bigrams(samples: list[Sample], most: int | None = None) -> float:
    """The share of token pairs that differ. It falls with their number, so compare equal ones."""
    bigrams = [pair for sample in samples for pair in pairwise(sample.ids)][:most]
    return len(set(bigrams)) / max(1, len(bigrams))


def text_windows(texts: list[str], tokenizer: Any, length: int, count: int = 32) -> list[Example]:
    """Up to `count` stretches of `length` tokens, spread evenly over the texts."""
    step = 6 * length  # characters: enough for that many tokens
    pieces = [text[i : i + step] for text in texts for i in range(0, len(text), step)]
    places = np.unique(np.linspace(0, len(pieces) - 1, min(count, len(pieces)), dtype=int))
    windows = [tokenizer.encode(pieces[i])[:length] for i in places]
    return [Example([continued(ids[:1], ids[1:])]) for ids in windows if len(ids) > 1]


def count_hits(samples: list[Sample], ban: Ban) -> tuple[list[str], int]:
    """The hits, and the number of tokens."""
    return [hit.text for s in samples for hit in ban(s.reply)], sum(len(s.ids) for s in samples)


def unseen_share(hits: list[str]) -> float:
    """The Good-Turing estimate of the share of further hits whose phrase is not among these."""
    return list(Counter(hits).values()).count(1) / len(hits)


def summary(hits: list[str], tokens: int) -> str:
    lines = [f"{len(hits):,} hits in {tokens:,} tokens: {1000 * len(hits) / tokens:.2f} per 1,000"]
    lines += [f"{times:7,}  {text[:80]}" for text, times in Counter(hits).most_common(10)]
    return "\n".join(lines)


def comparison(before: list[Sample], after: list[Sample], ban: Ban, losses: list[float]) -> str:
    """A base model beside a trained one: their samples, and any losses on people's text."""
    counts = [count_hits(samples, ban) for samples in (before, after)]
    most = min(sum(len(s.ids) - 1 for s in samples) for samples in (before, after))
    figures = {
        "hits per 1,000 tokens": [1000 * len(hits) / tokens for hits, tokens in counts],
        "distinct bigrams": [distinct_bigrams(samples, most) for samples in (before, after)],
    }
    if losses:
        figures["loss on human text"] = losses
    worst = max(range(len(before)), key=lambda i: len(ban(before[i].reply)))
    lines = [f"prompt: {before[worst].prompt}"]
    lines.append(f"\nbefore: {before[worst].reply}\n\n{summary(*counts[0])}")
    lines.append(f"\nafter: {after[worst].reply}\n\n{summary(*counts[1])}\n")
    for name, (old, new) in figures.items():
        change = f"{new / old - 1:+.1%}" if old else ""
        lines.append(f"{name:22}{old:8.3f} ->{new:8.3f}  {change}")
    habits = overused(after, [s.reply for s in before], min_ratio=4)[:10]
    named = ", ".join(f"{h.phrase} ({h.times} times, {h.ratio:.0f}x)" for h in habits)
    return "\n".join([*lines, f"newly overused: {named or 'nothing'}"])
