"""From FTPO's rows to examples: a context, one rejected token, and the chosen ones."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..config import BatchConfig
from ..errors import UserError
from ..prefix_tree import sort_key
from .dataset import Data, Source, numbered
from .fields import Dropped, Fields, decode, is_empty
from .tokens import ChosenTokens, Encoder, Example, continued, load_tokenizer

IDS = ("prompt_ids", "rejected_token_id", "chosen_ids")
STRINGS = ("context_with_chat_template", "rejected_decoded")
CHOSEN = ("multi_chosen_decoded", "chosen_decoded")
FEWEST = 5  # --balance-chosen leaves a row at least this many of its chosen tokens
ENOUGH_STEPS, MOST_EPOCHS = 100, 5
RUN = 4  # nested contexts that stay together in a shuffle, for the prefix tree to share


def take_list(row: Fields, name: str, kind: type) -> list[Any]:
    value = row.take(name)
    if kind is int or (name == CHOSEN[0] and str(value).startswith(("['", '["', "[]"))):
        value = decode(value, name)  # a CSV file holds its lists as text
    values = [] if is_empty(value) else value if isinstance(value, list) else [value]
    if not set(map(type, values)) <= {kind}:
        raise UserError(f"{name} must hold {'token ids' if kind is int else 'strings'}")
    return values


def take_ids(row: Fields, encoder: Encoder) -> tuple[list[int], list[int], list[list[int]]]:
    """The ids of the context, of the rejected string, and of each chosen string."""
    if all(row.values.get(name) not in (None, "") for name in IDS):
        row.used.update([*STRINGS, *CHOSEN, "hit"])  # mine_ftpo.py adds these for people to read
        context, rejected, chosen = (take_list(row, name, int) for name in IDS)
        every = context + rejected + chosen
        if every and not 0 <= min(every) <= max(every) < encoder.core.get_vocab_size():
            raise UserError("a token id is outside the vocabulary; mine with this model")
        return context, rejected, [[token] for token in chosen]
    name = row.first(*CHOSEN)
    if name is None or not row.values.keys() >= set(STRINGS):
        raise row.unknown_format(
            f"{' + '.join(IDS)}; {' + '.join(STRINGS)} + {' or '.join(CHOSEN)}"
        )
    text, word = ("".join(take_list(row, key, str)) for key in STRINGS)
    choices = [encoder.fragment(choice) for choice in take_list(row, name, str)]
    return encoder.ids(text), encoder.fragment(word), choices


def parse(row: Fields, encoder: Encoder) -> Example:
    context, rejected, candidates = take_ids(row, encoder)
    if not context:
        raise Dropped("the context is empty")
    if len(rejected) != 1:
        raise Dropped("the rejected string is not one token")
    chosen: list[int] = []
    for ids in candidates:
        if len(ids) != 1:
            row.notes.append("chosen strings removed: not one token")
        elif ids == rejected:
            row.notes.append("chosen strings removed: same as the rejected")
        elif ids[0] in chosen:
            row.notes.append("chosen strings removed: repeated")
        else:
            chosen += ids
    if not chosen:
        raise Dropped("no chosen token is left")
    row.used.update(["prompt_id", "prompt_raw"])  # they decide the validation split
    return Example([continued(context, rejected)], row.record, ChosenTokens(chosen))


def balanced(examples: list[Example], strength: float, seed: int) -> list[Example]:
    """A token rejected c times keeps the share min(1, (median / c) ** strength) of its rows."""
    rejected = [int(example.sequences[0].ids[-1]) for example in examples]
    counts = Counter(rejected)
    median = np.median(list(counts.values()))
    quota = {t: max(1, round(c * min(1, median / c) ** strength)) for t, c in counts.items()}
    kept = []
    for i in np.random.default_rng(seed).permutation(len(examples)):
        if quota[rejected[i]] > 0:
            quota[rejected[i]] -= 1
            kept.append(i)
    return [examples[i] for i in sorted(kept)]


def balance_chosen_(examples: list[Example], strength: float, seed: int) -> int:
    """A token chosen c times stays in about min(1, (median / c) ** strength) of its rows.

    Or the commonest alternative would become the next overused word. Returns how many went.
    """
    counts = Counter(token for example in examples for token in example.extra.ids)
    median, random = np.median(list(counts.values())), np.random.default_rng(seed)
    for example in examples:
        ids = example.extra.ids
        shares = np.array([min(1, median / counts[token]) ** strength for token in ids])
        order = np.argsort(random.random(len(ids)) / shares)  # a shuffle that favours rare tokens
        example.extra.ids = [ids[i] for i in sorted(order[: max(FEWEST, round(shares.sum()))])]
    return counts.total() - sum(len(example.extra.ids) for example in examples)


def read(
    source: Source, config: BatchConfig, encoder: Encoder, balance: float, balance_chosen: float
) -> None:
    examples = [example for _, example in source.parse(partial(parse, encoder=encoder))]
    if balance and examples:
        kept = balanced(examples, balance, config.seed)
        source.dropped += Counter({"over its --balance quota": len(examples) - len(kept)})
        examples = kept
    if balance_chosen and examples:
        removed = balance_chosen_(examples, balance_chosen, config.seed)
        source.changed += Counter({"chosen tokens removed by --balance-chosen": removed})

    # Sorted, the contexts from one generation follow the shortest, which they all extend.
    examples.sort(key=lambda example: sort_key(example.sequences[0].ids[:-1]))
    groups, runs, root, depth = [], [], b"", 0
    for example in examples:
        (sequence,) = example.sequences
        key = sort_key(sequence.ids[:-1])
        if root and key.startswith(root):
            depth += 1
        else:
            root, depth = key, 0
        prompt = Fields(example.row).take("prompt_id", "prompt_raw")
        groups.append(root if prompt is None else str(prompt))
        runs.append((root, depth // RUN))
        if (excess := len(sequence) - 1 - config.max_length) > 0:
            bos = int(sequence.ids[0] in encoder.start_tokens and config.max_length > 1)
            kept_places = np.delete(np.arange(len(sequence)), range(bos, bos + excess))
            example.sequences = [sequence[kept_places]]
            source.changed["cut to their last --max-length tokens"] += 1
    source.keep(examples, numbered(groups))
    source.runs = numbered(runs)


def read_ftpo_rows(config: BatchConfig, balance: float = 0.0, balance_chosen: float = 0.0) -> Data:
    tokenizer = load_tokenizer(config)
    encoder, sources = Encoder(tokenizer), Source.all(config)
    for source in sources:
        strengths = (balance, balance_chosen) if source is sources[0] else (0.0, 0.0)
        read(source, config, encoder, *strengths)
    if config.epochs is None:  # new rows teach more than repeated ones, but a few must be repeated
        epochs = ENOUGH_STEPS * config.batch_size / max(1, len(sources[0].examples))
        config = replace(config, epochs=min(max(1, epochs), MOST_EPOCHS))
    return Data(config, tokenizer, [], sources)
