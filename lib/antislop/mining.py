"""Backtracking: at a hit, rewind to its first token, note a row, and go on with another token."""

import hashlib
from bisect import bisect_right
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from ..sampling import Reply
from .bans import Ban, Hit, fold

# An alternative is among the likeliest 100, with a thousandth of the best one's probability. FTPO
# pushes a token only until its alternatives lead, so unlikely ones are what make it rare.
TOP, MIN_P = 100, 0.001
CHECK_EVERY = 4  # tokens between searches for a hit


class Backtracker:
    """An editor for the Sampler. No context in `rows` holds a hit."""

    def __init__(self, ban: Ban, tokenizer: Any, temperature: float) -> None:
        self.ban, self.tokenizer, self.temperature = ban, tokenizer, temperature
        self.barred = ban.first_tokens(tokenizer)
        self.drawn: Counter[int] = Counter()  # tokens so far, by the reply's number
        self.pending: dict[int, tuple[Hit, int]] = {}  # of a rewound reply: its hit and token
        # The rows at each place, which is a reply's number and its tokens up to there.
        self.rows: dict[tuple[int, ...], list[dict[str, Any]]] = defaultdict(list)

    def __call__(self, reply: Reply, logits: Tensor) -> None:
        self.drawn[reply.number] += 1
        if reply.number in self.pending:
            self.replace(reply, logits, *self.pending.pop(reply.number))
        if reply.is_running and len(reply.ids) % CHECK_EVERY:
            return
        text = self.decode(reply.ids).rstrip("\ufffd")  # less any half of a character
        # A word at the very end may yet grow into another.
        hits = [hit for hit in self.ban(text) if hit.end < len(text) or not reply.is_running]
        if hits:
            hit, lengths = min(hits), range(1, len(reply.ids) + 1)
            # Find the token that holds the hit's first character.
            at = bisect_right(lengths, hit.start, key=lambda n: len(self.decode(reply.ids[:n])))
            self.pending[reply.number] = hit, reply.ids[at]
            reply.rewind(at)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def replace(self, reply: Reply, logits: Tensor, hit: Hit, rejected: int) -> None:
        """The reply is back at a hit's first token, and these are the logits there.

        The sampler has just drawn a token from them, which this overwrites.
        """
        rows = self.rows[reply.number, *reply.ids[:-1]]
        context = [*reply.prompt.tolist(), *reply.ids[:-1]]
        tried = [rejected, *(row["rejected_token_id"] for row in rows)]
        choices = self.alternatives(logits, tried)
        rows.append(
            {
                "prompt_id": hashlib.sha256(reply.prompt.tobytes()).hexdigest()[:12],
                "hit": hit.text,
                "rejected_decoded": self.tokenizer.decode([rejected]),
                "context_with_chat_template": self.tokenizer.decode(context),
                "rejected_token_id": rejected,
                "prompt_ids": context,
            }
        )
        for row in rows:  # an earlier row must not choose what has now been rejected
            row["multi_chosen_decoded"] = [self.tokenizer.decode([token]) for token in choices]
            row["chosen_ids"] = list(choices)

        max_new_tokens = len(reply.uniform)
        if not choices or self.drawn[reply.number] > 2 * max_new_tokens:
            reply.ids[-1] = reply.stops[0]  # it is stuck, or has used twice its share of tokens
        else:  # the Gumbel-max trick samples from softmax(logits / temperature)
            seed = int(reply.uniform[len(reply.ids) - 1] * 2**24)  # the reply's own random bits
            random = np.random.default_rng(seed)
            noisy = {t: logit + self.temperature * random.gumbel() for t, logit in choices.items()}
            reply.ids[-1] = max(noisy, key=lambda token: noisy[token])

    def alternatives(self, logits: Tensor, tried: list[int]) -> dict[int, float]:
        """The likely tokens that do not lead straight back to a hit, with their logits."""
        words, usable = [fold(self.decode([token])) for token in tried], {}
        top = logits.topk(min(TOP, len(logits)))
        for token, logit in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            text = fold(self.decode([token]))
            fits = any(map(str.isalnum, text)) or not words[0].isalnum()  # a word, for a word
            if text and fits and not (text in words or token in self.barred or self.ban(text)):
                usable[token] = logit
        least = max(usable.values(), default=0) + np.log(MIN_P)
        return {token: logit for token, logit in usable.items() if logit >= least}

    def take_rows(self) -> list[dict[str, Any]]:
        """Those since the last call, reply by reply."""
        return [row for place in sorted(self.rows) for row in self.rows.pop(place)]
