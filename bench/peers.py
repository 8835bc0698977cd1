"""The other side of the benchmark: TRL, Unsloth, and for FTPO a plain padded loop.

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

import torch

GPU = torch.cuda.is_available()
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(args: Args) -> tuple[Any, Any]:
    lora: dict[str, Any] = dict(r=16, lora_alpha=32, target_modules=PROJECTIONS)
    if args.peer == "unsloth":
        from unsloth import FastLanguageModel  # it patches the libraries, so it comes first

        model, tokenizer = FastLanguageModel.from_pretrained(
            args.model, args.max_length, load_in_4bit=False, full_finetuning=not args.lora
        )
        if args.lora:
            model = FastLanguageModel.get_peft_model(
                model, use_gradient_checkpointing=False, **lora
            )
        return model, tokenizer

    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tuned = args.peer != "trl"
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype if tuned else "float32"
    )
    if tuned and GPU and not uses_liger(args):
        for layer in model.model.layers:
            layer.compile()
    if args.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    return model, AutoTokenizer.from_pretrained(args.model)


def uses_liger(args: Args) -> bool:
    return (
        GPU
        and args.peer.startswith("trl-")
        and args.objective != "dpo"
        and bool(find_spec("liger_kernel"))
    )


def train_trl(args: Args, rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    model, tokenizer = load(args)
    import datasets
    import trl

    micro, batch = args.micro_batch, args.batch_size
    tuning: dict[str, Any] = {}
    if args.peer != "trl":
        tuning = dict(gradient_checkpointing=False, use_liger_kernel=uses_liger(args))
    if args.peer == "trl-packed":
        tuning |= dict(packing=True, packing_strategy="bfd_split")
        if args.objective == "sft":  # as many packs to a step as hold a batch of rows
            sizes = [len(tokenizer.encode(row["prompt"] + row["completion"])) for row in rows]
            args.max_length = args.max_length if GPU else max(512, *sizes)  # a CPU's mask is dense
            batch = math.ceil(sum(sizes) / len(rows) * batch / args.max_length)
        micro = math.gcd(micro, batch) if GPU else 1
    elif args.peer != "trl":
        tuning["train_sampling_strategy"] = "group_by_length"
        if args.objective == "dpo":  # the sampler needs a column of lengths, kept until then
            sides = [[row["prompt"] + row[side] for side in ("chosen", "rejected")] for row in rows]
            lengths = [max(map(len, tokenizer(pair)["input_ids"])) for pair in sides]
            rows = [row | {"length": n} for row, n in zip(rows, lengths, strict=True)]
            tuning["remove_unused_columns"] = False
    if args.in_order:
        tuning |= dict(train_sampling_strategy="sequential")

    micro = math.gcd(micro, batch)
    config = (trl.DPOConfig if args.objective == "dpo" else trl.SFTConfig)(
        output_dir=str(args.output_dir),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=batch // micro,
        num_train_epochs=args.epochs,
        max_length=args.max_length,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        bf16=args.dtype == "bfloat16",
        use_cpu=not GPU,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **tuning,
    )
    options = dict(
        args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    if args.objective == "dpo":
        trainer = trl.DPOTrainer(model, None if args.lora else copy.deepcopy(model), **options)
    else:
        trainer = trl.SFTTrainer(model, **options)
    trainer.train()
    trainer.save_model()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return [{"loss": log["loss"], "logp_chosen": log.get("logps/chosen")} for log in logs]


def train_padded(args: Args, rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    """FTPO on rows sorted by length and left-padded to the longest, with the last logits only."""
    from lib.losses import ftpo

    model, tokenizer = load(args)
    device = "cuda" if GPU else "cpu"
    reference = copy.deepcopy(model.to(device)).requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [w for w in model.parameters() if w.requires_grad], args.lr, fused=True
    )
    logs = []
    for _ in range(args.epochs):
        for indices in torch.randperm(len(rows)).split(args.batch_size):
            batch = sorted((rows[i] for i in indices), key=lambda row: len(row["prompt_ids"]))
            totals, total = (len(batch), sum(len(row["chosen_ids"]) for row in batch)), 0.0
            for start in range(0, len(batch), args.micro_batch):
                part = batch[start : start + args.micro_batch]
                ids = {"input_ids": [row["prompt_ids"] for row in part]}
                inputs = dict(
                    tokenizer.pad(ids, padding_side="left", return_tensors="pt").to(device)
                )
                inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
                with torch.autocast(device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                    y, y_ref = (
                        m(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]
                        for m in (model, reference)
                    )
                chosen = [(token, i) for i, row in enumerate(part) for token in row["chosen_ids"]]
                rejected = torch.tensor([row["rejected_token_id"] for row in part], device=device)
                loss, _ = ftpo(
                    y, y_ref, rejected, *torch.tensor(chosen, device=device).T, totals=totals
                )
                loss.backward()
                total += loss.item()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            logs.append({"loss": total})
    model.save_pretrained(args.output_dir)
    return logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["trl", "trl-grouped", "trl-packed", "unsloth", "padded"])
    parser.add_argument("objective", choices=["seq", "sft", "dpo", "ftpo"])
    for flag, kind in {
        "--model": str, "--data": Path, "--output-dir": Path, "--dtype": str, "--lr": float,
        "--epochs": int, "--batch-size": int, "--micro-batch": int, "--max-length": int,
    }.items():  # fmt: skip
        parser.add_argument(flag, type=kind, required=True)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--in-order", action="store_true", help="do not shuffle the rows")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    logs = (train_padded if args.peer == "padded" else train_trl)(args, rows)
    (args.output_dir / "metrics.jsonl").write_text("".join(json.dumps(log) + "\n" for log in logs))


if __name__ == "__main__":
    main()
