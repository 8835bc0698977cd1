"""Time the sampler beside transformers' generate(), on the same prompts.

python -m bench.sampling --model HuggingFaceTB/SmolLM2-135M-Instruct --data questions.jsonl
"""

import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch

from lib import load, ranks
from lib.config import Count, DataConfig, Natural, Plan, SamplingConfig, flag, flags
from lib.data import load_prompts
from lib.run import build_frozen, launch, parse
from lib.sampling import Sampler


@dataclass(frozen=True)
class Config(SamplingConfig, DataConfig):
    """benchmark"""

    prompts: Count = flag(8, "how many to take")
    skip: Natural = flag(0, "after this many")
    samples: Count = flag(8, "replies to each")
    repeats: Count = flag(3, "runs of each sampler, taken in turn")
    stock_attention: list[str] = flags("for generate() (default: sdpa and eager)")


def generate(model: Any, prompts: list[np.ndarray], stops: list[int], config: Config) -> int:
    """The tokens written, up to each reply's stop token."""
    width = max(map(len, prompts))
    padded = [np.pad(ids, (width - len(ids), 0), constant_values=-1) for ids in prompts]
    ids = torch.tensor(np.stack(padded), device=model.device).long()
    output = model.generate(
        input_ids=ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        do_sample=True,
        temperature=config.temperature,
        top_k=0,
        max_new_tokens=config.max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    running = (~np.isin(output[:, width:].cpu().numpy(), stops)).sum(1)
    return int(np.minimum(running + 1, config.max_new_tokens).sum())


def main() -> None:
    config = parse(Config, __doc__)
    examples, _, stops = load_prompts(config, config.max_new_tokens)
    chosen = examples[config.skip :][: config.prompts]
    prompts = [example.sequences[0].ids for example in chosen for _ in range(config.samples)]
    sampler = Sampler(build_frozen(config.model, config, Plan()), config, stops)
    stock = load.frozen(config.model, dtype=getattr(torch, config.dtype)).to(ranks.device())

    names = [f"generate, {kind}" for kind in config.stock_attention or ("sdpa", "eager")]
    rates: dict[str, list[float]] = {name: [] for name in ["plaintune", *names]}
    for repeat in range(config.repeats):
        for name, found in rates.items():
            began = time.perf_counter()
            if name == "plaintune":
                tokens = sum(len(reply.ids) for reply in sampler(prompts, step=repeat))
            else:
                stock.set_attn_implementation(name.split()[1])
                tokens = generate(stock, prompts, sampler.stops, config)
            found.append(tokens / (time.perf_counter() - began))
    print("| Sampler | Tokens/s (lowest to highest) | plaintune's lead |\n|---|---|---|")
    for name, found in rates.items():
        spread = f"{median(found):.0f} ({min(found):.0f} to {max(found):.0f})"
        print(f"| {name} | {spread} | {median(rates['plaintune']) / median(found):.2f}x |")


if __name__ == "__main__":
    launch(main)
