"""Count the sums that a model gets right when it decodes greedily.

python -m examples.accuracy --model runs/sums --data examples/sums_unseen.jsonl
"""

from dataclasses import dataclass

from examples.reward import arithmetic
from lib import ranks
from lib.config import Amount, DataConfig, Plan, SamplingConfig, flag
from lib.data import load_prompts
from lib.run import build_frozen, launch, parse
from lib.sampling import Sampler


@dataclass(frozen=True)
class Config(SamplingConfig, DataConfig):
    """accuracy"""

    temperature: Amount = flag(0.0, "0 is greedy")


def main() -> None:
    config = parse(Config, __doc__)
    prompts, tokenizer, stops = load_prompts(config, config.max_new_tokens)
    sampler = Sampler(build_frozen(config.model, config, Plan()), config, stops)
    replies = sampler([prompt.sequences[0].ids for prompt in prompts])
    correct = 0.0
    for prompt, reply in zip(prompts, replies, strict=True):
        row = prompt.row | {"truncated": reply.truncated}
        correct += arithmetic(prompt.extra.text, reply.text(tokenizer), row)["correct"]
    ranks.say(f"{prompts[0].extra.text} {replies[0].text(tokenizer)}")
    ranks.say(f"{correct:.0f} of {len(prompts)} are right")


if __name__ == "__main__":
    launch(main)
