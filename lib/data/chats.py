"""Rows to examples: chats for SFT, pairs for DPO, and prompts for the scripts that sample."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from ..config import BatchConfig, DataConfig
from ..errors import UserError, error_context
from . import formats
from .dataset import Counts, Data, Source, digest, numbered
from .files import Dropped, Record, records, source_digest
from .loss_mask import ChatFormat
from .messages import text
from .tokens import Example, Prompt, Text, Tokens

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


class Reader(NamedTuple):
    """What differs between chats, pairs and prompts."""

    render: Render
    fit: Fit
    size: Callable[[int], int]  # from the longest sequence to the tokens in a forward pass
    own_fields: Sequence[str] = ()  # the calling script reads these itself


def read(config: DataConfig, paths: list[str], template: ChatFormat, reader: Reader) -> Source:
    counts, examples = Counts(), []

    def rendered() -> Iterator[tuple[list[Text], Record, Any]]:
        for where, row in chain.from_iterable(records(path, config.columns) for path in paths):
            ours = {key: value for key, value in row.items() if key not in reader.own_fields}
            try:
                with error_context(where, UnicodeError):
                    for name in reader.own_fields:
                        if row.get(name) in (None, ""):
                            raise UserError(f"this script needs the field {name} in every row")
                    texts, extra = reader.render(ours, where)
                fate = "left to the script" if extra else "unused"
                counts.changed.update(f"with the field {key} {fate}" for key in unused(ours, texts))
                yield texts, row, extra
            except Dropped as reason:
                counts.dropped[str(reason)] += 1

    rows = rendered()
    while some := list(islice(rows, 64)):  # the tokenizer works on a list in parallel
        encoded = iter(template.encoder([text for texts, _, _ in some for text in texts]))
        for texts, row, extra in some:
            sequences = list(islice(encoded, len(texts)))
            try:
                examples.append(Example(reader.fit(sequences, config.max_length), row, extra))
            except Dropped as reason:
                counts.dropped[str(reason)] += 1
                continue
            if max(map(len, sequences)) > config.max_length:
                counts.changed["cut to --max-length"] += 1
    counts.kept = len(examples)
    return Source(
        examples,
        counts.report(paths),
        digest(examples),
        source_digest(paths, config.columns),
        longest=reader.size(max(len(s) for example in examples for s in example.sequences)),
        groups=numbered(opening(example.sequences[0]) for example in examples),
    )


def opening(sequence: Tokens) -> bytes:
    """Rows with the same prompt stay on one side of a validation split."""
    start = int(sequence.trained.argmax())
    return sequence.ids[: start if start > 1 else None].tobytes()


def build(config: BatchConfig, template: ChatFormat, reader: Reader) -> Data:
    lists = filter(None, (config.data, config.eval_data))
    sources = [read(config, paths, template, reader) for paths in lists]
    return Data(config, template.tokenizer, template.stops, sources)


def read_chats(
    config: BatchConfig, train_on: str = "assistant", own_fields: Sequence[str] = ()
) -> Data:
    template = ChatFormat(config)

    def render(row: Record, where: str) -> tuple[list[Text], None]:
        chat = formats.conversation(row, template.strings)
        if not (texts := template.texts(chat, train_on)):
            raise Dropped("no reply to a user's turn")
        return texts, None

    return build(config, template, Reader(render, fit_chat, lambda n: n, own_fields))


def fit_chat(sequences: list[Tokens], limit: int) -> list[Tokens]:
    """Keep the start. A reply that is cut gets no terminator."""
    kept = [cut for sequence in sequences if len(cut := sequence.cut(limit))]
    if not kept:
        raise Dropped("no reply within --max-length")
    return kept


def read_pairs(config: BatchConfig, own_fields: Sequence[str] = ()) -> Data:
    template = ChatFormat(config)

    def render(row: Record, where: str) -> tuple[list[Text], None]:
        sides = [template.texts(side) for side in formats.pair(row, template.strings)]
        if sides[0] == sides[1]:
            raise Dropped("chosen equals rejected")
        if not all(sides):
            raise Dropped("a side has no reply")
        if max(map(len, sides)) > 1:
            raise Dropped("a side has several turns, which the template rewrites")
        return sides[0] + sides[1], None

    return build(config, template, Reader(render, fit_pair, lambda n: 2 * n, own_fields))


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


def prompt_reader(template: ChatFormat, max_new_tokens: int, hints: bool) -> Reader:
    def render(row: Record, where: str) -> tuple[list[Text], Prompt]:
        question = formats.question(row, template.strings)
        if isinstance(question, formats.Plain):
            words = question.prompt
        else:
            words = question.messages[question.last_asked()]["content"]
        if not words.strip():
            raise Dropped("the prompt is empty")
        texts = [template.prompt(question)]
        if hints and (hint := text(row.get("hint"), "hint")):
            texts.append(template.prompt(template.hinted(question, hint)))
        return texts, Prompt(words, where)

    def fit(sequences: list[Tokens], limit: int) -> list[Tokens]:
        if max(map(len, sequences)) + max_new_tokens > limit:
            raise Dropped("the prompt and --max-new-tokens exceed --max-length")
        return sequences

    return Reader(render, fit, lambda n: n + max_new_tokens)


def read_prompts(config: BatchConfig, max_new_tokens: int, hints: bool = False) -> Data:
    template = ChatFormat(config)
    return build(config, template, prompt_reader(template, max_new_tokens, hints))


class Prompts(NamedTuple):
    examples: Sequence[Example]
    tokenizer: Any
    stops: list[int]


def load_prompts(config: DataConfig, max_new_tokens: int) -> Prompts:
    """Every prompt in --data, for a script that takes no steps."""
    template = ChatFormat(config)
    source = read(config, config.data, template, prompt_reader(template, max_new_tokens, False))
    return Prompts(source.examples, template.tokenizer, template.stops)
