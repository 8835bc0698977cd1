"""Mine rows for train_ftpo.py: sample from a model, and note where it went wrong.

Where an overused phrase or a loop begins, that token is rejected, the model's own plausible
alternatives there are chosen, and the reply goes on with one of them. Without --output, it only
measures the model; with --base, it measures a trained model beside the one that it came from.

    python mine_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/stories.jsonl --ban examples/ban.txt --output runs/rows.jsonl
"""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from tqdm import tqdm

from lib import ranks
from lib.antislop import Backtracker, Ban, Sample, measure, read_ban_list
from lib.batching import gather_per_token
from lib.config import Count, DataConfig, FilterConfig, Growth, Plan, flag, flags
from lib.data import Example, Prompts, documents, load_prompts
from lib.errors import UserError
from lib.model import Model, Policy
from lib.run import as_second_model, build_frozen, dated_folder, launch, parse
from lib.sampling import Editor, Sampler, filters

as_json = partial(json.dumps, ensure_ascii=False)
# Unless --samples says otherwise, rounds of 256 replies go on until there are enough rows,
# and few of the model's hits would be of a phrase that has none.
ROUND, MOST_ROUNDS, ENOUGH_ROWS, MOST_UNSEEN = 256, 4, 700, 0.04


@dataclass(frozen=True)
class Config(FilterConfig, DataConfig):
    """mining"""

    human: list[str] = flags("text by people: ban what the model uses far more often")
    min_ratio: Growth = flag(20.0, "--human: how many times more often")
    top: Count = flag(100, "--human: the most words and phrases to ban")
    ban: list[Path] = flags("lists of words, phrases and regular expressions: lines or JSON")
    loops: bool = flag(False, "find spans repeated 4 times or more, over 60 characters or more")
    samples: Count | None = flag(None, "replies to each prompt (default: 256 to 1,024 in all)")
    output: Path | None = flag(None, "a new JSON Lines file for the rows")
    min_chosen: Count = flag(3, "the fewest alternatives that make a row")
    base: str | None = flag(None, "compare --model with this one; --human then gives only a loss")
    report: Path | None = flag(None, "a new folder for samples and lists (default: by --output)")

    def __post_init__(self) -> None:
        if self.base and (self.output or not (self.ban or self.loops)):
            raise UserError("--base measures; give it the --ban or --loops mined, and no --output")
        if not (self.human or self.ban or self.loops):
            raise UserError("say what to look for, with --human FILE, --ban FILE or --loops")
        if self.output and self.output.exists():
            raise UserError(f"{self.output} exists already; pass another --output")


def append(path: Path, lines: Iterable[str]) -> None:
    if ranks.rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(line + "\n" for line in lines)


def sample(
    config: Config,
    model: Model,
    prompts: Prompts,
    path: Path,
    editor: Editor | None = None,
    rounds_done: int = 0,
) -> Iterator[list[Sample]]:
    """A round of replies to every prompt, a batch at a time. They are saved as they come."""
    sampler = Sampler(model, config, prompts.stops, filters(config), editor)
    enough = math.ceil(ROUND / len(prompts.examples)) if config.temperature else 1
    examples = [example for example in prompts.examples for _ in range(config.samples or enough)]
    size = (config.sample_batch or ROUND) * ranks.size()
    is_quiet = ranks.rank() > 0 or not sys.stderr.isatty()
    for start in tqdm(range(0, len(examples), size), path.stem, disable=is_quiet):
        batch, first = examples[start : start + size], rounds_done * len(examples) + start
        replies = sampler([example.sequences[0].ids for example in batch], first=first)
        samples = [
            Sample(example.extra.text, reply.text(prompts.tokenizer), reply.ids)
            for example, reply in zip(batch, replies, strict=True)
        ]
        append(path, (as_json({"prompt": s.prompt, "completion": s.reply}) for s in samples))
        yield samples


def mine(config: Config, model: Model, prompts: Prompts, ban: Ban, folder: Path) -> None:
    assert config.output
    backtracker = Backtracker(ban, prompts.tokenizer, config.temperature)
    hits, tokens, written, path = [], 0, 0, folder / "backtracked.jsonl"
    for rounds_done in range(MOST_ROUNDS):
        for samples in sample(config, model, prompts, path, backtracker, rounds_done):
            rows = list(chain(*ranks.gather(backtracker.take_rows())))
            usable = [row for row in rows if len(row["chosen_ids"]) >= config.min_chosen]
            append(config.output, map(as_json, usable))
            hits += [row["hit"] for row in rows]
            tokens += sum(len(s.ids) for s in samples)
            written += len(usable)
        if not written or config.samples or not config.temperature:
            break
        if written >= ENOUGH_ROWS and measure.unseen_share(hits) <= MOST_UNSEEN:
            break
    ranks.say(measure.summary(hits, tokens))
    ranks.say(
        f"{written:,} rows in {config.output}; {len(hits) - written:,} hits had too few choices"
    )


def human_loss(model: Model, windows: list[Example]) -> float:
    return -gather_per_token(windows, model.layout, Policy(model).logp).mean().item()


def report_folder(config: Config) -> Path:
    """A new one. It lies beside --output, unless an earlier try has taken that name."""
    if config.report and any(ranks.gather(config.report.exists())):
        raise UserError(f"{config.report} exists already; pass another --report")
    folder = config.report or (config.output and config.output.with_suffix(".report"))
    if not folder or folder.exists():
        folder = dated_folder("mined", config.started)
    return ranks.gather(folder)[0]


@torch.no_grad()
def main() -> None:
    config = parse(Config, __doc__)
    entries = [entry for path in config.ban for entry in read_ban_list(path)]
    human = list(documents(config.human)) if config.human else []
    if config.human and len("".join(human).strip()) < 1000:
        raise UserError("--human needs 1,000 characters or more; a book's worth is best")
    prompts, folder = load_prompts(config, config.max_new_tokens), report_folder(config)
    if config.base:
        name = as_second_model(config.base, "--base", prompts.tokenizer, config.trust_remote_code)
        config = replace(config, base=name)
    model = build_frozen(config.model, config, Plan())

    samples = []
    if human or not config.output:
        samples = list(chain(*sample(config, model, prompts, folder / "samples.jsonl")))
    if human and not config.base:
        habits = measure.overused(samples, human, config.min_ratio)[: config.top]
        if not habits:
            raise UserError("nothing is overused; add prompts or --samples, or lower --min-ratio")
        append(folder / "ban.txt", (f"{h.phrase}\t{h.ratio:.1f}\t{h.times}" for h in habits))
        ranks.say(f"{len(habits)} overused words and phrases are in {folder / 'ban.txt'}")
        entries += [habit.phrase for habit in habits]
    ban = Ban(entries, config.loops)
    ranks.say(f"looking for {ban}")

    if config.output:
        mine(config, model, prompts, ban, folder)
    elif config.base:
        base = build_frozen(config.base, config, Plan())
        before = list(chain(*sample(config, base, prompts, folder / "base.jsonl")))
        windows = measure.text_windows(human, prompts.tokenizer, min(256, config.max_length))
        losses = [human_loss(m, windows) for m in (base, model) if windows]
        report = measure.comparison(before, samples, ban, losses)
        append(folder / "report.txt", [report])
        ranks.say(report)
    else:
        ranks.say(measure.summary(*measure.count_hits(samples, ban)))
        ranks.say(f"distinct bigrams: {measure.distinct_bigrams(samples):.1%}")
    ranks.say(f"the samples are in {folder}")


if __name__ == "__main__":
    launch(main)
