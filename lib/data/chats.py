"""From rows to examples: chats for SFT, pairs for DPO, and prompts for the scripts that sample."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..config import BatchConfig, DataConfig
from .dataset import Data, Source, numbered
from .fields import Dropped, Fields, as_text
from .loss_mask import ChatFormat, note_omissions
from .messages import Chat
from .tokens import Example, Prompt, Text, Tokens

Rendered = tuple[list[Text], Prompt | None]  # a row's texts, and its example's extra
Render = Callable[[ChatFormat, Fields], Rendered]
Fit = Callable[[list[Tokens], int], list[Tokens]]  # cuts a row's sequences to --max-length


def read(source: Source, chat_format: ChatFormat, render: Render, fit: Fit) -> Source:
    examples, limit = [], chat_format.max_length
    rows = source.parse(partial(render, chat_format))
    while batch := list(islice(rows, 64)):  # the tokenizer works on a list in parallel
        encoded = iter(chat_format.encoder([text for _, (texts, _) in batch for text in texts]))
        for row, (texts, extra) in batch:
            sequences = list(islice(encoded, len(texts)))
            try:
                examples.append(Example(fit(sequences, limit), row.record, extra))
                if max(map(len, sequences)) > limit:
                    source.changed["cut to --max-length"] += 1
            except Dropped as reason:
                source.dropped[str(reason)] += 1
    source.keep(examples, groups=numbered(prompt_key(e.sequences[0]) for e in examples))
    return source


def prompt_key(sequence: Tokens) -> bytes:
    """Rows with the same prompt stay on one side of a validation split."""
    start = int(sequence.trained.argmax())
    return (sequence.ids[:start] if start > 1 else sequence.ids).tobytes()


def read_data(config: BatchConfig, render: Render, fit: Fit, own_fields: Sequence[str]) -> Data:
    chat_format = ChatFormat(config)
    sources = [read(source, chat_format, render, fit) for source in Source.all(config, own_fields)]
    return Data(config, chat_format.tokenizer, chat_format.stops, sources)


def render_chat(chat_format: ChatFormat, row: Fields, train_on: str) -> Rendered:
    texts = chat_format.texts(chat_format.parser.conversation(row), row.notes, train_on)
    if not texts:
        raise Dropped("no reply to a user's turn")
    return texts, None


def fit_chat(sequences: list[Tokens], limit: int) -> list[Tokens]:
    """Keep the start. A reply that is cut gets no terminator."""
    kept = [cut for sequence in sequences if len(cut := sequence.cut(limit))]
    if not kept:
        raise Dropped("no reply within --max-length")
    return kept


def read_chats(
    config: BatchConfig, train_on: str = "assistant", own_fields: Sequence[str] = ()
) -> Data:
    """`own_fields` are left for the calling script, and every row must have them."""
    return read_data(config, partial(render_chat, train_on=train_on), fit_chat, own_fields)


def render_pair(chat_format: ChatFormat, row: Fields) -> Rendered:
    chosen, rejected = (chat_format.texts(side, row.notes) for side in chat_format.parser.pair(row))
    if chosen == rejected:
        raise Dropped("chosen equals rejected")
    if not (chosen and rejected):
        raise Dropped("a side has no reply")
    if len(chosen) > 1 or len(rejected) > 1:
        raise Dropped("a side has several turns, which the template rewrites")
    row.notes = sorted(set(row.notes))  # count the row once, not once a side
    return chosen + rejected, None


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


def read_pairs(config: BatchConfig, own_fields: Sequence[str] = ()) -> Data:
    data = read_data(config, render_pair, fit_pair, own_fields)
    data.longest *= 2  # both sides go through one forward pass
    return data


def render_prompt(chat_format: ChatFormat, row: Fields, hints: bool = False) -> Rendered:
    question = chat_format.parser.question(row)
    words = question.last_user_turn()["content"] if isinstance(question, Chat) else question.prompt
    if not words.strip():
        raise Dropped("the prompt is empty")
    texts = [chat_format.prompt(question)]
    if isinstance(question, Chat):
        note_omissions(question.messages, texts, row.notes)
    if hints and (hint := as_text(row.take("hint"), "hint")):
        texts.append(chat_format.prompt(chat_format.with_hint(question, hint)))
    row.fate = "not in the prompt"  # but a reward function gets the whole row
    return texts, Prompt(words, row.where)


def fit_prompt(sequences: list[Tokens], limit: int, max_new_tokens: int) -> list[Tokens]:
    if max(map(len, sequences)) + max_new_tokens > limit:
        raise Dropped("the prompt and --max-new-tokens exceed --max-length")
    return sequences


def read_prompts(config: BatchConfig, max_new_tokens: int, hints: bool = False) -> Data:
    fit = partial(fit_prompt, max_new_tokens=max_new_tokens)
    data = read_data(config, partial(render_prompt, hints=hints), fit, own_fields=())
    data.longest += max_new_tokens
    return data


class Prompts(NamedTuple):
    examples: Sequence[Example]
    tokenizer: Any
    stops: list[int]


def load_prompts(config: DataConfig, max_new_tokens: int) -> Prompts:
    """Every prompt in --data, for a script that takes no steps."""
    chat_format, fit = ChatFormat(config), partial(fit_prompt, max_new_tokens=max_new_tokens)
    source = read(Source(config.data, config.columns), chat_format, render_prompt, fit)
    return Prompts(source.examples, chat_format.tokenizer, chat_format.stops)
