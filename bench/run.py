"""Time plaintune's scripts beside their peers, on the same model, rows and global batch.

python -m bench.run --model 0.6b dpo=pairs.jsonl sft=chats.jsonl ftpo=rows.jsonl seq=text.jsonl
"""

import argparse
import json
import math
import shlex
import shutil
import sys
import tempfile
from argparse import Namespace as Args
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from bench import peers, workloads
from bench.process import ROOT, cache_in, watched
from lib.run.flags import native_dtype

PEERS = {
    "dpo": ["plain", "trl-grouped"],
    "sft": ["plain", "trl-grouped", "trl-packed"],
    "ftpo": ["plain"],
    "seq": ["plain", "trl-packed"],
    "ppo": ["trl-grouped"],
    "distill": ["trl-grouped"],
}
EXAMPLES = ["dpo=examples/dpo.jsonl", "sft=examples/sft.jsonl", "seq=examples/seq.txt"]
COLUMNS = (
    "Objective", "Trainer", "Rows/s (lowest to highest)", "plaintune's lead", "Process, s",
    "Peak, GiB", "Tokens", "TFLOP", "Operator calls", "First loss",
)  # fmt: skip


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
    add("--repeats", type=int, default=3, help="timed runs of each trainer, taken in turn")
    add("--dtype", default=native_dtype())
    add("--peers", nargs="*", help="only these; `trl` is TRL as it comes")
    add("--micro-batch", nargs="+", default=["1", "4"], help="each peer gets the best of these")
    add("--attention", nargs="+", default=["eager", "sdpa"], help="and of these")
    add("--no-check", action="store_true", help="skip the float32 run that compares the work")
    add("--flags", default="", help="more for plaintune, as in --flags='--compile on'")
    add("--peer-flags", default="", help="more for the peers, as in --peer-flags=--compile")
    add("--all-flags", default="", help="more for all, as in --all-flags=--load-in-4bit")
    args = parser.parse_args()
    if args.epochs < 2:
        parser.error("--epochs must be 2 or more")
    return args


@dataclass
class Workload:
    args: Args
    objective: str
    rows: list[dict[str, Any]]
    scratch: Path

    def measure(self, trainer: str, rows: int, flags: str = "", count: bool = False) -> Any:
        """One whole process. `trainer` is a name, with any flags of its own."""
        args, (who, *own) = self.args, trainer.split()
        data, out, cache = (self.scratch / name for name in ("rows.jsonl", "out", "cache"))
        data.write_text("".join(json.dumps(row) + "\n" for row in self.rows[:rows]))
        for folder in (out, cache):
            shutil.rmtree(folder, ignore_errors=True)
        command: list[Any] = [peers.__file__, who, self.objective, *shlex.split(args.peer_flags)]
        if who == "plaintune":
            command = [ROOT / f"train_{self.objective}.py"]
            if args.lora:
                command += ["--lora-r", 16, "--lora-alpha", 32, "--lora-targets", "all-linear"]
            if self.objective == "dpo":  # as fixed, but it scores each epoch as if it were new rows
                command += ["--teacher", "snapshot", "--snapshot-every", 10**9]
            if self.objective == "ftpo":  # every step, on the rows as they are
                command += ["--stop-at", "", "--balance-chosen", 0]
            if self.objective == "ppo":
                command += ["--reward", f"{workloads.__file__}:reward"]
            if self.objective == "distill":  # any teacher of this size costs the same
                command += ["--teacher-model", args.model]
            command += shlex.split(args.flags)
        command += ["--model", args.model, "--data", data, "--output-dir", out, "--lr", 1e-6]
        command += ["--dtype", args.dtype, "--epochs", args.epochs, "--batch-size", args.batch_size]
        command += ["--max-length", args.max_length, *(["--lora"] if args.lora else [])]
        command += own + shlex.split(f"{args.all_flags} {flags}")
        environment = cache_in(cache) if self.objective == "seq" else {}
        environment["THP_MEM_ALLOC_ENABLE"] = str(int(who != "trl"))  # it helps the tuned peers too

        result = watched(*command, COUNT="1" if count else "", **environment)
        times = result["times"]
        later_epochs = times[-1] - times[len(times) // args.epochs - 1]
        result["rate"] = min(rows, len(self.rows)) * (args.epochs - 1) / later_epochs
        with open(out / "metrics.jsonl") as file:
            return result | json.loads(file.readline())

    def at_its_best(self, peer: str) -> str:
        """The peer with its fastest attention and micro-batch, on a few rows."""
        options = product(self.args.attention, self.args.micro_batch)
        trainers = [f"{peer} --attention {kind} --micro-batch {size}" for kind, size in options]
        if peer == "trl":
            return peer
        if len(trainers) == 1:
            return trainers[0]
        rows = min(self.args.batch_size, 2 * max(map(int, self.args.micro_batch)))
        return max(trainers, key=lambda trainer: self.measure(trainer, rows)["rate"])

    def compare(self) -> bool:
        """Prints a line for each trainer. True if all began with plaintune's loss."""
        args, size = self.args, len(self.rows)
        names = PEERS[self.objective] if args.peers is None else args.peers
        names = [name for name in names if name == "plain" or find_spec(name.partition("-")[0])]
        runs: dict[str, list[Any]] = {t: [] for t in ["plaintune", *map(self.at_its_best, names)]}
        for _, trainer in product(range(args.repeats), runs):
            runs[trainer].append(self.measure(trainer, size))

        all_agree, first = True, None
        for trainer, results in runs.items():
            rates = sorted(result["rate"] for result in results)
            lead = median(result["rate"] for result in runs["plaintune"]) / median(rates)
            cells = [
                self.objective,
                trainer,
                f"{median(rates):.3g} ({rates[0]:.3g} to {rates[-1]:.3g})",
            ]
            cells += [f"{lead:.2f}x", f"{median(result['seconds'] for result in results):.0f}"]
            cells.append(f"{results[0]['peak'] / 2**30:.1f}")
            if not args.no_check and self.objective not in workloads.SAMPLED:
                # One batch, which is the same however each side shuffles. It is in float32,
                # since bfloat16 alone moves a small batch's loss by 5%.
                check = self.measure(trainer, min(8, args.batch_size), "--dtype float32", True)
                first, work = first or check, check["work"]
                # DPO begins at ln 2 on any tokens, so its log-probabilities must agree as well.
                shared = {"loss", "logp_chosen"} & check.keys()
                agrees = all(math.isclose(check[k], first[k], rel_tol=0.01) for k in shared)
                all_agree &= agrees
                cells += [
                    f"{work['tokens']:,}",
                    f"{work['flops'] / 1e12:.3g}",
                    f"{work['calls']:,}",
                ]
                cells.append(f"{check['loss']:.4f}{'' if agrees else ' DIFFERS'}")
            print("|", " | ".join(cells), "|", flush=True)
        return all_agree


def main() -> None:
    args = parse_args()
    transformers.logging.disable_progress_bar()
    work = [item.split("=", 1) for item in args.work]
    device = torch.cuda.get_device_name() if peers.GPU else f"{torch.get_num_threads()} CPU threads"
    libraries = filter(find_spec, ("torch", "transformers", "peft", "trl"))
    print(f"{args.model}, {args.dtype}, {device};", *(f"{n} {version(n)}" for n in libraries))
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as name:
        scratch, results = Path(name), []
        if args.model in workloads.SHAPES:
            workloads.build_model(
                args.model, args.tokenizer, [p for _, p in work], scratch / "model"
            )
            args.model = str(scratch / "model")
            torch.cuda.empty_cache()
        for objective, path in work:
            rows = islice(workloads.rows(objective, path, args.model, args.max_length), args.rows)
            results.append(Workload(args, objective, list(rows), scratch).compare())
        sys.exit(not all(results))


if __name__ == "__main__":
    main()
