"""FTPO's rows to examples: a context, one rejected token, and the chosen ones.

An example's one sequence is the context and then the rejected token, so that the context's last
position is the only one scored.
"""

from collections import Counter
from itertools import chain
from typing import Any

import numpy as np

from ..config import BatchConfig, DataConfig
from ..errors import UserError, error_context
from ..prefix_tree import sort_key
from . import formats
from .dataset import Counts, Data, Source, digest, numbered
from .files import Dropped, Record, records, source_digest
from .tokens import ChosenTokens, Encoder, Example, Text, continued, load_tokenizer

FORMS = (
    "prompt_ids + chosen_ids + rejected_token_id; "
    "context_with_chat_template + rejected_decoded + multi_chosen_decoded or chosen_decoded"
)
RUN = 4  # nested contexts that stay together in a shuffle, for the prefix tree to share


def listed(value: Any, kind: type, name: str) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    if not set(map(type, values)) <= {kind}:
        raise UserError(f"{name} must hold {'token ids' if kind is int else 'strings'}")
    return values


def parse(row: Record, encoder: Encoder) -> tuple[list[int], list[int], list[list[int]]]:
    """The ids of the context, of the rejected string, and of each chosen string."""
    if all(row.get(name) is not None for name in ("prompt_ids", "rejected_token_id", "chosen_ids")):
        context, rejected, chosen = (
            listed(row[name], int, name)
            for name in ("prompt_ids", "rejected_token_id", "chosen_ids")
        )
        every = context + rejected + chosen
        if every and not 0 <= min(every) <= max(every) < encoder.core.get_vocab_size():
            raise UserError("a token id is outside the vocabulary; mine with this model")
        return context, rejected, [[token] for token in chosen]
    several = "multi_chosen_decoded" if row.get("multi_chosen_decoded") else "chosen_decoded"
    names = ("context_with_chat_template", "rejected_decoded", several)
    if not all(name in row for name in names[:2]) or not {several, f"multi_{several}"} & set(row):
        raise formats.unknown(row, FORMS)
    contexts, rejects, choices = (listed(row.get(name) or [], str, name) for name in names)
    return (
        encoder.ids(Text("".join(contexts)).text),
        encoder.fragment(Text("".join(rejects)).text),
        [encoder.fragment(Text(choice).text) for choice in choices],
    )


def example(row: Record, encoder: Encoder, counts: Counts) -> Example:
    context, rejected, candidates = parse(row, encoder)
    if not context:
        raise Dropped("the context is empty")
    if len(rejected) != 1:
        raise Dropped("the rejected string is not one token")
    chosen: list[int] = []
    for ids in candidates:
        if len(ids) != 1:
            counts.changed["chosen strings removed: not one token"] += 1
        elif ids == rejected:
            counts.changed["chosen strings removed: same as the rejected"] += 1
        elif ids[0] in chosen:
            counts.changed["chosen strings removed: repeated"] += 1
        else:
            chosen += ids
    if not chosen:
        raise Dropped("no chosen token is left")
    return Example([continued(context, rejected)], row, ChosenTokens(chosen))


def balanced(rejected: np.ndarray, strength: float, seed: int) -> np.ndarray:
    """A token rejected c times keeps the share min(1, (median / c) ** strength) of its rows."""
    counts = Counter(rejected.tolist())
    median = np.median(list(counts.values()))
    quota = {t: max(1, round(c * min(1, median / c) ** strength)) for t, c in counts.items()}
    keep = np.zeros(len(rejected), bool)
    for i in np.random.default_rng(seed).permutation(len(rejected)):
        keep[i] = quota[rejected[i]] > 0
        quota[rejected[i]] -= 1
    return keep


def read(config: DataConfig, paths: list[str], encoder: Encoder, balance: float) -> Source:
    counts, rows = Counts(), []
    for where, row in chain.from_iterable(records(path, config.columns) for path in paths):
        try:
            with error_context(where, UnicodeError):
                prompt = row.get(formats.first(row, "prompt_id", "prompt_raw"))
                rows.append((example(row, encoder, counts), prompt))
        except Dropped as reason:
            counts.dropped[str(reason)] += 1
    if balance and rows:
        keep = balanced(np.array([e.sequences[0].ids[-1] for e, _ in rows]), balance, config.seed)
        counts.dropped += Counter({"over its --balance quota": int((~keep).sum())})
        rows = [row for row, kept in zip(rows, keep, strict=True) if kept]

    # Sorted, the contexts from one generation follow the shortest, which they all extend.
    rows.sort(key=lambda row: sort_key(row[0].sequences[0].ids[:-1]))
    groups, runs, root, nested = [], [], b"", 0
    for kept, prompt in rows:
        sequence = kept.sequences[0]
        key = sort_key(sequence.ids[:-1])
        root, nested = (root, nested + 1) if root and key.startswith(root) else (key, 0)
        groups.append(root if prompt is None else str(prompt))
        runs.append((root, nested // RUN))
        if len(sequence) > config.max_length + 1:
            kept.sequences = [sequence[-config.max_length - 1 :]]
            counts.changed["cut to their last --max-length tokens"] += 1
    examples = [kept for kept, _ in rows]
    counts.kept = len(examples)
    return Source(
        examples,
        counts.report(paths),
        digest(examples),
        source_digest(paths, config.columns),
        max(len(e.sequences[0]) for e in examples),
        numbered(groups),
        numbered(runs),
    )


def read_ftpo_rows(config: BatchConfig, balance: float = 0.0) -> Data:
    tokenizer = load_tokenizer(config)
    encoder = Encoder(tokenizer)
    sources = [read(config, config.data, encoder, balance)]
    if config.eval_data:
        sources.append(read(config, config.eval_data, encoder, balance=0))
    return Data(config, tokenizer, [], sources)
