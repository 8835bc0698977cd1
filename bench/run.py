"""Time plaintune's scripts beside their peers, on the same model, rows and global batch.

python -m bench.run --model 0.6b dpo=pairs.jsonl sft=chats.jsonl ftpo=rows.jsonl seq=text.jsonl
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace as Args
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants

from bench import peers, workloads
from lib.options import native_dtype

ROOT = Path(__file__).parent.parent
PEERS = {
    "dpo": ["trl", "trl-grouped", "unsloth"],
    "sft": ["trl", "trl-grouped", "trl-packed", "unsloth"],
    "ftpo": ["padded"],
    "seq": ["trl-packed"],
}
EXAMPLES = [f"{name}={next(ROOT.glob(f'examples/{name}.*'))}" for name in PEERS]


def parse_args() -> Args:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", nargs="*", default=EXAMPLES, help="OBJECTIVE=FILE (default: the example files)")
    add("--model", default="135m", help=f"a real model, or one of {', '.join(workloads.SHAPES)}")
    add("--tokenizer", help="for a built model (default: one learnt from the data)")
    add("--lora", action="store_true", help="rank 16 on the seven projections")
    add("--rows", type=int, default=256, help="take the first that fit")
    add("--batch-size", type=int, default=32)
    add("--max-length", type=int, default=2048)
    add("--epochs", type=int, default=2, help="the first is not counted in rows/s")
    add("--dtype", default=native_dtype())
    add("--micro-batch", type=int, default=4, help="the tuned peers' rows in a forward pass")
    add("--peers", nargs="*", help="only these")
    add("--flags", default="", help="more for plaintune, as in --flags='--compile on'")
    args = parser.parse_args()
    if args.epochs < 2:
        parser.error("--epochs must be 2 or more")
    return args


def measure(
    args: Args, who: str, objective: str, rows: list[Any], epochs: int, scratch: Path
) -> dict[str, Any]:
    data, out, report = scratch / "rows.jsonl", scratch / "out", scratch / "report.json"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.rmtree(out, ignore_errors=True)
    command = ["--model", args.model, "--data", data, "--output-dir", out, "--lr", 1e-6]
    command += ["--dtype", args.dtype, "--epochs", epochs, "--batch-size", args.batch_size]
    command += ["--max-length", args.max_length, *["--lora"] * args.lora]
    if who == "plaintune":
        lora = ["--lora-r", 16, "--lora-alpha", 32, "--lora-targets", "all-linear"] * args.lora
        command = [ROOT / f"train_{objective}.py", *command, *lora, *shlex.split(args.flags)]
    else:
        micro_batch = 8 if who == "trl" else args.micro_batch  # 8 is TRL's own default
        command = [peers.__file__, who, objective, *command, "--micro-batch", micro_batch]
    environment = dict(os.environ)
    environment["THP_MEM_ALLOC_ENABLE"] = str(int(who != "trl"))  # it helps the tuned peers too
    if objective == "seq":  # so that the corpus is tokenised anew, but no model downloaded
        environment |= {"XDG_CACHE_HOME": str(scratch), "HF_HOME": constants.HF_HOME}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, ROOT / "bench/watch.py", report, *map(str, command)],
        capture_output=True,
        text=True,
        env=environment,
    )
    if done.returncode:
        raise RuntimeError((done.stderr.strip() or "killed").splitlines()[-1])
    with open(out / "metrics.jsonl") as file:
        first = json.loads(file.readline())
    return json.loads(report.read_text()) | first | {"seconds": time.perf_counter() - began}


def compare(args: Args, objective: str, path: str, scratch: Path) -> bool:
    """Prints a row for each contender. True if all ran, and began with plaintune's loss."""
    found = list(islice(workloads.rows(objective, path, args.model, args.max_length), args.rows))
    rows, sequences = [row for row, _ in found], [s for _, some in found for s in some]
    least = workloads.least_seconds(objective, sequences, args.model, args.lora, args.dtype)
    others = [p for p in PEERS[objective] if args.peers is None or p in args.peers]
    others = [p for p in others if p == "padded" or find_spec(p.partition("-")[0])]
    ours: dict[str, Any] = {}
    sound = True
    for who in ["plaintune", *others]:
        try:
            # One step on a few rows, which is the same batch however each side shuffles.
            # It is in float32, since bfloat16 alone moves so small a batch's loss by 5%.
            exact = Args(**vars(args) | {"dtype": "float32"})
            check = measure(exact, who, objective, rows[: min(4, args.batch_size)], 1, scratch)
            timed = measure(args, who, objective, rows, args.epochs, scratch)
        except RuntimeError as error:
            print(f"| {objective} | {who} | failed: {error} |", flush=True)
            sound = False
            continue
        times = timed["times"]
        epoch = (times[-1] - times[len(times) // args.epochs - 1]) / (args.epochs - 1)
        ours = ours or check | {"epoch": epoch}
        # DPO begins at ln 2 on any tokens, so its log-probabilities must agree as well.
        names = ["loss", *["logp_chosen"] * (objective == "dpo")]
        same = all(math.isclose(check[name], ours[name], rel_tol=0.01) for name in names)
        sound &= same
        print(
            f"| {objective} | {who} | {len(rows) / epoch:.2f} | {epoch / ours['epoch']:.2f}x "
            f"| {timed['seconds']:.0f} | {timed['peak'] / 2**30:.1f} | {least / epoch:.0%} "
            f"| {check['loss']:.4f}{'' if same else ' DIFFERS'} |",
            flush=True,
        )
    return sound


def main() -> None:
    args = parse_args()
    transformers.logging.disable_progress_bar()
    work = [item.split("=", 1) for item in args.work]
    device = torch.cuda.get_device_name() if peers.GPU else f"{torch.get_num_threads()} CPU threads"
    libraries = [
        name for name in ("torch", "transformers", "peft", "trl", "unsloth") if find_spec(name)
    ]
    print(f"{args.model}, {args.dtype}, {device};", *(f"{n} {version(n)}" for n in libraries))
    print(
        "| Objective | Trainer | Rows/s | plaintune's lead "
        "| Process, s | Peak, GiB | Of ceiling | First loss |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.model in workloads.SHAPES:
            workloads.build_model(
                args.model, args.tokenizer, [p for _, p in work], scratch / "model"
            )
            args.model = str(scratch / "model")
            torch.cuda.empty_cache()
        sys.exit(not all([compare(args, objective, path, scratch) for objective, path in work]))


if __name__ == "__main__":
    main()
