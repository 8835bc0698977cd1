"""From a hit in a sampled reply to an FTPO row: which token to reject, and which to choose."""

import hashlib
from bisect import bisect_right
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Example, continued
from .hits import Ban, Hit, folded

TOP, MIN_P = 20, 0.01  # an alternative is among the likeliest 20, and a hundredth of the best


def up_to(hit: Hit, prompt: np.ndarray, reply: np.ndarray, tokenizer: Any) -> Example:
    """The context, and then the token that covers the hit's first character."""

    def length(last: int) -> int:
        return len(tokenizer.decode(reply[: last + 1].tolist(), skip_special_tokens=True))

    at = bisect_right(range(len(reply)), hit.at, key=length)
    labels = {"prompt_id": hashlib.sha256(prompt.tobytes()).hexdigest()[:12], "hit": hit.text}
    return Example([continued(np.r_[prompt, reply[:at]], reply[at : at + 1])], labels)


def likeliest(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V) -> (n, TOP, 2): id, p
    top = logits.float().softmax(-1).topk(TOP)
    return torch.stack([top.indices, top.values], -1)


def to_row(mistake: Example, top: Tensor, tokenizer: Any, ban: Ban | None) -> dict[str, Any]:
    *context, rejected = mistake.sequences[0].ids.tolist()
    word, usable = tokenizer.decode([rejected]), {}
    for token, p in top[0].tolist():
        text = tokenizer.decode([int(token)], skip_special_tokens=True)
        is_new = folded(text) != folded(word) and not (ban and ban.begins(text))
        if is_new and any(map(str.isalnum, text)):
            usable[int(token)] = p
    chosen = [token for token, p in usable.items() if p >= MIN_P * max(usable.values())]
    return mistake.row | {
        "rejected_decoded": word,
        "multi_chosen_decoded": [tokenizer.decode([token]) for token in chosen],
        "context_with_chat_template": tokenizer.decode(context),
        "rejected_token_id": rejected,
        "chosen_ids": chosen,
        "prompt_ids": context,
    }
