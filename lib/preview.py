"""--dry-run: show what would be trained."""

from itertools import groupby

import numpy as np

from . import ranks, tree
from .data import Data
from .tokens import Tokens


def marked(data: Data, sequence: Tokens) -> str:
    text = ""
    for trained, run in groupby(zip(sequence.ids, sequence.trained, strict=True), lambda t: t[1]):
        words = data.tokenizer.decode([int(token) for token, _ in run])
        words = words if len(words) < 700 else f"{words[:300]} [...] {words[-300:]}"
        text += f"⟦{words}⟧" if trained else words
    return text


def preview(data: Data) -> None:
    for n, i in enumerate(data.train[:3], 1):
        example = data.source.examples[i]
        ranks.say(f"\n--- example {n}: ⟦these tokens⟧ are scored ---")
        ranks.say("\n--- and ---\n".join(marked(data, s) for s in example.sequences[:3]))
        if isinstance(example.extra, list):  # FTPO
            ranks.say(f"--- rejected for {[data.tokenizer.decode([t]) for t in example.extra]} ---")

    steps = min(data.steps_per_epoch, 200)
    lengths, computed, scored = [], 0, 0
    for step in range(steps):
        sequences = [s for example in data.batch(step) for s in example.sequences]
        lengths += [len(s) for s in sequences]
        computed += tree.size([s.ids for s in sequences])
        scored += sum(s.count for s in sequences)
    ranks.say(f"\nlengths of the sequences in the first {steps} steps:")
    counts, edges = np.histogram(lengths, bins=min(10, len(set(lengths))))
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        bar = "#" * int(np.ceil(40 * count / counts.max()))
        ranks.say(f"{low:7.0f} to {high:<7.0f}{count:7,} {bar}")
    ranks.say(
        f"{sum(lengths):,} tokens, of which {scored:,} are scored; sharing prefixes saves up to "
        f"{sum(lengths) - computed:,} ({1 - computed / sum(lengths):.0%})"
    )
