"""Rows to examples: chats for SFT, pairs for DPO, and prompts for the scripts that sample."""

import re
from argparse import Namespace as Args
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from . import forms, load
from .data import Counts, Data, Source, digest, numbered
from .errors import Dropped, blame
from .files import Record, records
from .messages import text
from .template import Template
from .tokens import Example, Text, Tokens

SPEAKERS = ("Human", "Assistant")  # which a transcript loses
Render = Callable[[Record, str], tuple[list[Text], Any]]  # a row and its place -> texts, extra
Fit = Callable[[list[Tokens], int], list[Tokens]]  # to --max-length


def unused(row: Record, texts: list[Text]) -> Iterator[str]:
    """The text fields that were not rendered. One may be a part of the prompt, misnamed."""
    whole = "".join(text.text for text in texts)
    for key, value in row.items():
        if isinstance(value, str) and key not in ("id", "tools"):
            words = re.findall(r"\w+", value[-200:])
            if sum(word not in whole for word in words if word not in SPEAKERS) > len(words) / 2:
                yield key


def read(args: Args, paths: list[str], template: Template, render: Render, fit: Fit) -> Source:
    counts, examples = Counts(), []

    def rendered() -> Iterator[tuple[list[Text], Any]]:
        for where, row in chain.from_iterable(records(path, args.columns) for path in paths):
            try:
                with blame(where, UnicodeError):
                    texts, extra = render(row, where)
                counts.changed.update(f"with the field {key} unused" for key in unused(row, texts))
                yield texts, extra
            except Dropped as reason:
                counts.dropped[str(reason)] += 1

    rows = rendered()
    while some := list(islice(rows, 64)):  # the tokenizer works on a list in parallel
        encoded = iter(template.encoder([text for texts, _ in some for text in texts]))
        for texts, extra in some:
            sequences = list(islice(encoded, len(texts)))
            try:
                examples.append(Example(fit(sequences, args.max_length), extra))
            except Dropped as reason:
                counts.dropped[str(reason)] += 1
                continue
            if max(map(len, sequences)) > args.max_length:
                counts.changed["cut to --max-length"] += 1
    counts.kept = len(examples)
    groups = numbered(opening(example.sequences[0]) for example in examples)
    return Source(examples, counts.report(paths), digest(examples), groups)


def opening(sequence: Tokens) -> bytes:
    """Rows with the same prompt stay on one side of a validation split."""
    start = int(sequence.trained.argmax())
    return sequence.ids[: start if start > 1 else None].tobytes()


def build(args: Args, template: Template, render: Render, fit: Fit) -> Data:
    lists = filter(None, (args.data, args.eval_data))
    sources = [read(args, paths, template, render, fit) for paths in lists]
    return Data(args, template.tokenizer, template.stops, sources)


def chats(args: Args) -> Data:
    template = Template(load.tokenizer(args), args)

    def render(row: Record, where: str) -> tuple[list[Text], None]:
        chat = forms.conversation(row, template.strings)
        if not (texts := template.texts(chat, args.train_on)):
            raise Dropped("no reply to a user's turn")
        return texts, None

    return build(args, template, render, fit_chat)


def fit_chat(sequences: list[Tokens], limit: int) -> list[Tokens]:
    """Keep the start. A reply that is cut gets no terminator."""
    kept = [cut for sequence in sequences if len(cut := sequence.cut(limit))]
    if not kept:
        raise Dropped("no reply within --max-length")
    return kept


def pairs(args: Args) -> Data:
    template = Template(load.tokenizer(args), args)

    def render(row: Record, where: str) -> tuple[list[Text], None]:
        sides = [template.texts(side) for side in forms.pair(row, template.strings)]
        if sides[0] == sides[1]:
            raise Dropped("chosen equals rejected")
        if not all(sides):
            raise Dropped("a side has no reply")
        if max(map(len, sides)) > 1:
            raise Dropped("a side has several turns, which the template rewrites")
        return sides[0] + sides[1], None

    return build(args, template, render, fit_pair)


def fit_pair(sides: list[Tokens], limit: int) -> list[Tokens]:
    """Cut both sides alike: the replies lose their ends, and a long prompt loses its start."""
    prompt = max(int(side.trained.argmax()) for side in sides)
    room = min(max(map(len, sides)) - prompt, limit // 2)  # what the replies are sure to get
    excess = max(0, prompt + room - limit)
    # The first token stays, since many models need their BOS.
    chosen, rejected = (side[np.r_[0, 1 + excess : len(side)]].cut(limit) for side in sides)
    if not (len(chosen) and len(rejected)) or np.array_equal(chosen.ids, rejected.ids):
        raise Dropped("chosen equals rejected within --max-length")
    return [chosen, rejected]


@dataclass
class Prompt:
    """An example's extra. Its sequences are the prompt, then the prompt with its hint if any."""

    text: str  # the last user turn
    row: Record
    where: str = field(repr=False)  # a file may move between a run and its resumption


def prompt_reader(args: Args, hints: bool = False) -> tuple[Template, Render, Fit]:
    template = Template(load.tokenizer(args), args)

    def render(row: Record, where: str) -> tuple[list[Text], Prompt]:
        question = forms.question(row, template.strings)
        if isinstance(question, forms.Plain):
            words = question.prompt
        else:
            words = question.messages[question.last_asked()]["content"]
        if not words.strip():
            raise Dropped("the prompt is empty")
        texts = [template.prompt(question)]
        if hints and (hint := text(row.get("hint"), "hint")):
            texts.append(template.prompt(template.hinted(question, hint)))
        return texts, Prompt(words, row, where)

    def fit(sequences: list[Tokens], limit: int) -> list[Tokens]:
        if max(map(len, sequences)) + args.max_new_tokens > limit:
            raise Dropped("the prompt and --max-new-tokens exceed --max-length")
        return sequences

    return template, render, fit


def prompts(args: Args, hints: bool = False) -> Data:
    return build(args, *prompt_reader(args, hints))
