"""Mine rows for train_ftpo.py: sample from a model, and note where it went wrong.

Where a banned phrase or a loop begins, that token is rejected, and the model's own plausible
alternatives there are chosen. Without --output, it only measures the model.

    python mine_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/stories.jsonl --ban examples/ban.txt --output runs/rows.jsonl
"""

import json
import os
from argparse import Namespace as Args
from collections import Counter
from itertools import pairwise
from pathlib import Path

from tqdm import tqdm

from lib import examples, hits, load, mining, options, ranks, sample
from lib.errors import UserError
from lib.options import count, fraction, natural
from lib.policy import Policy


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


def main() -> None:
    args = parse_args()
    ban = hits.Ban(args.ban) if args.ban else None
    finders = ([ban.hits] if ban else []) + ([hits.loops] if args.loops else [])
    template, render, fit = examples.prompt_reader(args)
    source = examples.read(args, args.data, template, render, fit)
    prompts = [e.sequences[0].ids for e in source.examples for _ in range(args.samples)]
    tokenizer = template.tokenizer
    stops = tokenizer.convert_tokens_to_ids(sorted(template.stops))
    policy = Policy(load.frozen(args.model, args), args)

    found: Counter[str] = Counter()
    bigrams: Counter[tuple[int, int]] = Counter()
    tokens, written, size = 0, 0, args.sample_batch * ranks.size()
    output = args.output if args.output and ranks.rank() == 0 else Path(os.devnull)
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output, "w", encoding="utf-8", buffering=1) as file:
        for first in tqdm(range(0, len(prompts), size), disable=ranks.rank() > 0 or None):
            some, mistakes = prompts[first : first + size], []
            replies = sample.replies(policy, some, stops, args, first=first)
            for prompt, reply in zip(some, replies, strict=True):
                text = tokenizer.decode(reply.tolist(), skip_special_tokens=True)
                for hit in (hit for find in finders for hit in find(text)):
                    found[hit.text] += 1
                    mistakes.append(mining.up_to(hit, prompt, reply, tokenizer))
                tokens += len(reply)
                bigrams.update(pairwise(reply.tolist()))

            if args.output and mistakes:
                tops = policy.collect(mistakes, lambda b: policy(b, mining.likeliest).scores)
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
    ranks.launch(main)
