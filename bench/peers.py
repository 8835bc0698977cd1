"""The other side of the benchmark: TRL, and a plain loop.

Each trains on a file that workloads.py wrote, and leaves a metrics.jsonl as plaintune does.
"""

import argparse
import copy
import json
import math
from argparse import Namespace as Args
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from bench.workloads import SAMPLED, reward
from lib.run.launch import keep_freed_memory

GPU = torch.cuda.is_available()
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(args: Args) -> tuple[Any, Any]:
    options = {"dtype": "float32"}
    if args.peer != "trl":
        options = {"dtype": args.dtype, "attn_implementation": args.attention}
    if args.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=args.dtype,
        )
    device = "cuda" if GPU else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map=device, **options)
    if args.lora:
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS)
        model = peft.get_peft_model(model, lora)
    return model, AutoTokenizer.from_pretrained(args.model)


def tuning(args: Args, rows: list[dict[str, Any]], tokenizer: Any) -> dict[str, Any]:
    """TRL's fastest settings. For DPO, the rows gain the lengths that grouping needs."""
    use_liger = GPU and args.peer.startswith("trl-") and not args.compile
    use_liger &= args.objective in ("sft", "seq") and bool(find_spec("liger_kernel"))
    options: dict[str, Any] = dict(gradient_checkpointing=False, use_liger_kernel=use_liger)
    if args.peer == "trl-packed":
        if args.objective == "sft":  # as many packs to a step as hold a batch of rows
            sizes = [len(tokenizer.encode(row["prompt"] + row["completion"])) for row in rows]
            args.max_length = args.max_length if GPU else max(512, *sizes)  # a CPU's mask is dense
            args.batch_size = math.ceil(sum(sizes) / len(rows) * args.batch_size / args.max_length)
        return options | dict(packing=True, packing_strategy="bfd_split")
    if args.objective == "dpo":
        for row in rows:
            sides = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
            row["length"] = max(map(len, tokenizer(sides)["input_ids"]))
        options["remove_unused_columns"] = False
    if args.objective not in SAMPLED:
        options["train_sampling_strategy"] = "group_by_length"
    return options


def train_trl(args: Args, rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    model, tokenizer = load(args)
    import datasets
    import trl

    options = {} if args.peer == "trl" else tuning(args, rows, tokenizer)
    if args.in_order:
        options["train_sampling_strategy"] = "sequential"
    batch, more = args.batch_size, dict[str, Any]()
    if args.objective == "ppo":
        batch *= 8
        options |= dict(num_generations=8, num_iterations=args.passes, beta=args.kl_weight)
        options["max_completion_length"] = args.max_new_tokens
        more["reward_funcs"] = lambda completions, **unused: [reward("", c) for c in completions]
    elif args.objective == "distill":  # a beta of 0 is the forward KL
        options |= dict(max_completion_length=args.max_new_tokens, beta=0.0)
        more["teacher_model"] = copy.deepcopy(model)
    else:
        options["max_length"] = args.max_length
    if args.objective == "dpo" and not args.lora:
        more["ref_model"] = copy.deepcopy(model)
    for net in filter(None, (model, more.get("ref_model")) if args.compile else ()):
        for layer in net.get_decoder().layers:
            layer.compile(dynamic=True)

    micro = max(n for n in range(1, args.micro_batch + 1) if batch % n == 0)
    name = {"dpo": "DPO", "ppo": "GRPO", "distill": "Distillation"}.get(args.objective, "SFT")
    config = getattr(trl, f"{name}Config")(
        output_dir=str(args.output_dir),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=batch // micro,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        bf16=args.dtype == "bfloat16",
        use_cpu=not GPU,
        seed=args.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=dataset, processing_class=tokenizer, **more
    )
    trainer.train()
    trainer.save_model()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    names = {"loss": "loss", "logps/chosen": "logp_chosen", "reward": "reward"}
    return [{names[name]: log[name] for name in names if name in log} for log in logs]


def parse_args(argv: list[str] | None = None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["trl", "trl-grouped", "trl-packed", "plain"])
    parser.add_argument("objective", choices=["seq", "sft", "dpo", "ftpo", "ppo", "distill"])
    defaults = {
        "model": "", "data": Path(), "output-dir": Path(), "dtype": "float32", "lr": 1e-6,
        "epochs": 1, "batch-size": 32, "micro-batch": 8, "max-length": 2048, "attention": "sdpa",
        "max-new-tokens": 256, "passes": 1, "kl-weight": 0.0, "seed": 0,
    }  # fmt: skip
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in ("lora", "load-in-4bit", "compile", "in-order"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args(argv)


def main() -> None:
    args = parse_args()
    if args.peer != "trl":  # it helps the tuned peers too
        keep_freed_memory()
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    if args.peer == "plain":
        from bench import plain_loop

        logs = plain_loop.train(args, *load(args), rows)
    else:
        logs = train_trl(args, rows)
    (args.output_dir / "metrics.jsonl").write_text("".join(json.dumps(log) + "\n" for log in logs))


if __name__ == "__main__":
    main()
