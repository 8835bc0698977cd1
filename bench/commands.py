"""Time what surrounds training: starting, checkpoints, export, resuming, chat and mining.

python -m bench.commands HuggingFaceTB/SmolLM2-135M-Instruct

In place of a model, name a shape from workloads.py, such as 0.6b, and then a tokenizer.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bench import workloads
from bench.process import ROOT, watched
from lib.run.flags import native_dtype

# What a user would write in place of chat.py.
STOCK_CHAT = """
import sys, transformers
chat = transformers.pipeline("text-generation", sys.argv[1], dtype=sys.argv[3])
chat([{"role": "user", "content": input()}], max_new_tokens=int(sys.argv[2]), do_sample=False)
"""


def measure(label: str, script: Any, *flags: Any) -> None:
    """The whole process and, if it trains, the time before, between and after its updates."""
    result = watched(ROOT / script, *flags, stdin="Write a long story about a ferry.")
    seconds, updates = [result["seconds"]], result["times"]
    if updates:
        seconds += [updates[0], np.median(np.diff(updates)), result["seconds"] - updates[-1]]
    print(f"| {label} |", " | ".join(f"{s:.1f}" for s in seconds), "|", flush=True)


def main() -> None:
    model, *tokenizer = sys.argv[1:]
    dtype = native_dtype()
    print("| Command | Process, s | To the first update | A step | After the last |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if model in workloads.SHAPES:
            workloads.build_model(model, tokenizer[0], [], scratch / "model")
            model = str(scratch / "model")

        rows = scratch / "rows.jsonl"  # so short that a step is little more than the optimiser's
        rows.write_text('{"prompt": "Two and two?", "completion": " Four."}\n' * 3)
        flags = ["--model", model, "--data", rows, "--batch-size", 1, "--dtype", dtype]
        ours, out = ("train_sft.py", *flags), ["--output-dir", scratch / "out"]
        measure("SFT", *ours, "--output-dir", scratch / "full")
        theirs = ("bench/peers.py", "trl-grouped", "sft", *flags)
        measure("SFT in TRL", *theirs, "--output-dir", scratch / "trl")
        merged = ["--lora", "--merge", "--output-dir", scratch / "merged"]
        measure("SFT with LoRA, merged", *ours, *merged)
        measure("SFT with a checkpoint at each step", *ours, *out, "--save-every", 1)
        measure("The same, resumed", "train_sft.py", *out, "--resume", "--max-steps", 5)

        (scratch / "stock_chat.py").write_text(STOCK_CHAT)
        for tokens in (1, 200):
            label, limit = f"reply of {tokens} tokens", ["--max-new-tokens", tokens]
            measure(f"chat.py, {label}", "chat.py", "--model", model, *limit)
            measure(f"pipeline(), {label}", scratch / "stock_chat.py", model, tokens, dtype)

        miner: list[Any] = [
            "mine_ftpo.py",
            "--model",
            model,
            "--data",
            ROOT / "examples/stories.jsonl",
        ]
        miner += ["--ban", ROOT / "examples/ban.txt", "--samples", "1", "--max-new-tokens", "128"]
        measure("Counting hits in 64 replies", *miner, "--report", scratch / "counted")
        measure("Mining them", *miner, "--output", scratch / "mined.jsonl")


if __name__ == "__main__":
    main()
