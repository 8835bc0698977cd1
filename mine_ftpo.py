"""Mine rows for train_ftpo.py: sample from a model, and note where it went wrong.

Where a banned phrase or a loop begins, that token is rejected, and the model's own plausible
alternatives there are chosen. Without --output, it only measures the model.

    python mine_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/stories.jsonl --ban examples/ban.txt --output runs/rows.jsonl
"""

import hashlib
import json
import os
from argparse import Namespace as Args
from bisect import bisect_right
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lib import examples, hits, load, options, ranks, sample
from lib.errors import UserError
from lib.options import count, fraction, natural
from lib.policy import Policy
from lib.tokens import Example, continued

TOP, MIN_P = 20, 0.01  # the alternatives: among the likeliest 20, and a hundredth of the best


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("mining")
    add("--ban", Path, None, "a file of words and phrases, one a line")
    add("--loops", bool, False, "find spans repeated 4 times or more, over 60 characters or more")
    add("--output", Path, None, "a new JSON Lines file for the rows")
    add = options.sampling_flags(parser)
    add("--samples", count, 1, "replies to each prompt")
    add("--top-k", natural, 0, "keep this many tokens; 0 is off")
    add("--top-p", fraction, 1.0, "keep the likeliest tokens that add up to this")
    add("--min-p", fraction, 0.0, "keep tokens with this share of the best one's probability")
    options.input_flags(parser)
    args = options.parse(parser)
    if not (args.ban or args.loops):
        parser.error("say what to look for, with --ban FILE or --loops")
    if args.output and args.output.exists():
        raise UserError(f"{args.output} exists already; pass another --output")
    return args


def token_at(tokenizer: Any, reply: np.ndarray, character: int) -> int:
    """Which token of the reply covers this character of its text."""

    def length(last: int) -> int:
        return len(tokenizer.decode(reply[: last + 1].tolist(), skip_special_tokens=True))

    return bisect_right(range(len(reply)), character, key=length)


def likeliest(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V) -> (n, TOP, 2): id, p
    top = logits.float().softmax(-1).topk(TOP)
    return torch.stack([top.indices, top.values], -1)


def to_row(hit: Example, top: Tensor, tokenizer: Any, ban: hits.Ban | None) -> dict[str, Any]:
    *context, rejected = hit.sequences[0].ids.tolist()
    word, usable = tokenizer.decode([rejected]), {}
    for token, p in top.tolist():
        text = tokenizer.decode([int(token)], skip_special_tokens=True)
        is_new = hits.folded(text) != hits.folded(word) and not (ban and ban.begins(text))
        if is_new and any(map(str.isalnum, text)):
            usable[int(token)] = p
    chosen = [token for token, p in usable.items() if p >= MIN_P * max(usable.values())]
    return hit.extra | {
        "rejected_decoded": word,
        "multi_chosen_decoded": [tokenizer.decode([token]) for token in chosen],
        "context_with_chat_template": tokenizer.decode(context),
        "rejected_token_id": rejected,
        "chosen_ids": chosen,
        "prompt_ids": context,
    }


def main() -> None:
    args = parse_args()
    ban = hits.Ban(args.ban) if args.ban else None
    template, render, fit = examples.prompt_reader(args)
    prompts = examples.read(args, args.data, template, render, fit).examples
    prompts = [prompt for prompt in prompts for _ in range(args.samples)]
    tokenizer = template.tokenizer
    stops = tokenizer.convert_tokens_to_ids(sorted(template.stops))
    policy = Policy(load.frozen(args.model, args), args)

    found: Counter[str] = Counter()
    bigrams: set[tuple[int, int]] = set()
    tokens = written = 0
    writes, size = args.output and ranks.rank() == 0, args.sample_batch * ranks.size()
    if writes:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    with open(args.output if writes else os.devnull, "w", encoding="utf-8") as file:
        for first in tqdm(range(0, len(prompts), size), disable=ranks.rank() > 0 or None):
            some, wrong = prompts[first : first + size], []
            ids = [prompt.sequences[0].ids for prompt in some]
            for prompt, reply in zip(
                some, sample.replies(policy, ids, stops, args, first=first), strict=True
            ):
                text = tokenizer.decode(reply.tolist(), skip_special_tokens=True)
                tokens += len(reply)
                bigrams.update(zip(reply.tolist(), reply[1:].tolist(), strict=False))
                for hit in (ban.hits(text) if ban else []) + (
                    hits.loops(text) if args.loops else []
                ):
                    found[hit.text] += 1
                    at, asked = token_at(tokenizer, reply, hit.at), prompt.sequences[0].ids
                    sequence = continued(np.r_[asked, reply[:at]], reply[at : at + 1])
                    name = hashlib.sha256(asked.tobytes()).hexdigest()[:12]
                    wrong.append(Example([sequence], {"prompt_id": name, "hit": hit.text}))

            if args.output and wrong:
                tops = policy.collect(wrong, lambda batch: policy(batch, likeliest).scores)
                rows = [
                    to_row(e, top[0], tokenizer, ban) for e, top in zip(wrong, tops, strict=True)
                ]
                lines = [
                    json.dumps(row, ensure_ascii=False) + "\n" for row in rows if row["chosen_ids"]
                ]
                file.writelines(lines)
                file.flush()
                written += len(lines)

    ranks.say(
        f"{found.total():,} hits in {tokens:,} tokens: {1000 * found.total() / tokens:.2f} per "
        f"1,000. Distinct bigrams: {len(bigrams) / max(1, tokens - len(prompts)):.1%}"
    )
    for text, times in found.most_common(10):
        ranks.say(f"{times:7,}  {text[:80]}")
    if args.output:
        ranks.say(
            f"{written:,} rows in {args.output}; {found.total() - written:,} hits had no alternative"
        )


if __name__ == "__main__":
    ranks.launch(main)
