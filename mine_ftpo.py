"""Mine rows for train_ftpo.py: sample from a model, and note where it went wrong.

Where a banned phrase or a loop begins, that token is rejected, and the model's own plausible
alternatives there are chosen. Without --output, it only measures the model.

    python mine_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/stories.jsonl --ban examples/ban.txt --output runs/rows.jsonl
"""

import json
import os
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from lib import ranks
from lib.antislop import hits, mining
from lib.batching import gather_per_token
from lib.config import Count, DataConfig, FilterConfig, Plan, flag
from lib.data import load_prompts
from lib.errors import UserError
from lib.model import Policy
from lib.run import build_frozen, launch, parse
from lib.sampling import Sampler, filters


@dataclass(frozen=True)
class Config(FilterConfig, DataConfig):
    """mining"""

    ban: Path | None = flag(None, "a file of words and phrases, one a line")
    loops: bool = flag(False, "find spans repeated 4 times or more, over 60 characters or more")
    output: Path | None = flag(None, "a new JSON Lines file for the rows")
    samples: Count = flag(1, "replies to each prompt")

    def __post_init__(self) -> None:
        if not (self.ban or self.loops):
            raise UserError("say what to look for, with --ban FILE or --loops")
        if self.output and self.output.exists():
            raise UserError(f"{self.output} exists already; pass another --output")


@torch.no_grad()
def main() -> None:
    args = parse(Config, __doc__)
    ban = hits.Ban(args.ban) if args.ban else None
    finders = ([ban.hits] if ban else []) + ([hits.loops] if args.loops else [])
    examples, tokenizer, stops = load_prompts(args, args.max_new_tokens)
    prompts = [e.sequences[0].ids for e in examples for _ in range(args.samples)]
    model = build_frozen(args.model, args, Plan())
    policy, sampler = Policy(model), Sampler(model, args, stops, filters(args))

    found: Counter[str] = Counter()
    bigrams: Counter[tuple[int, int]] = Counter()
    tokens, written, size = 0, 0, (args.sample_batch or 128) * ranks.size()
    output = args.output if args.output and ranks.rank() == 0 else Path(os.devnull)
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output, "w", encoding="utf-8", buffering=1) as file:
        for first in tqdm(range(0, len(prompts), size), disable=ranks.rank() > 0 or None):
            some, mistakes = prompts[first : first + size], []
            replies = [np.array(reply.ids) for reply in sampler(some, first=first)]
            for prompt, reply in zip(some, replies, strict=True):
                text = tokenizer.decode(reply.tolist(), skip_special_tokens=True)
                for hit in (hit for find in finders for hit in find(text)):
                    found[hit.text] += 1
                    mistakes.append(mining.up_to(hit, prompt, reply, tokenizer))
                tokens += len(reply)
                bigrams.update(pairwise(reply.tolist()))

            if args.output and mistakes:
                tops = gather_per_token(
                    mistakes, model.layout, lambda b: policy(b, mining.likeliest).scores
                )[:, None]
                for mistake, top in zip(mistakes, tops, strict=True):
                    if (row := mining.to_row(mistake, top, tokenizer, ban))["chosen_ids"]:
                        file.write(json.dumps(row, ensure_ascii=False) + "\n")
                        written += 1

    total = found.total()
    ranks.say(f"{total:,} hits in {tokens:,} tokens: {1000 * total / tokens:.2f} per 1,000")
    for text, times in found.most_common(10):
        ranks.say(f"{times:7,}  {text[:80]}")
    ranks.say(f"distinct bigrams: {len(bigrams) / max(1, bigrams.total()):.1%}")
    if args.output:
        ranks.say(f"{written:,} rows in {args.output}; {total - written:,} hits had no alternative")


if __name__ == "__main__":
    launch(main)
