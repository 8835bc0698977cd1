"""The hardest peer on a CPU: a careful plain loop over the stock model.

Rows are sorted by length and padded to a multiple of 32, and only scored tokens get logits.
"""

import copy
from argparse import Namespace as Args
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lib import losses

Row = dict[str, Any]


def tokenised(row: Row, tokenizer: Any) -> Row:
    """Adds the row's sequences, and the position of the first token that is scored."""
    if "prompt_ids" in row:
        sequences, start = [[*row["prompt_ids"], row["rejected_token_id"]]], len(row["prompt_ids"])
    elif "text" in row:
        sequences, start = [[*tokenizer.encode(row["text"]), tokenizer.eos_token_id]], 1
    else:
        replies = [row[name] for name in ("completion", "chosen", "rejected") if name in row]
        sequences = [tokenizer.encode(row["prompt"] + reply) for reply in replies]
        start = len(tokenizer.encode(row["prompt"]))
    return row | {"sequences": [(ids, start) for ids in sequences]}


def scored_logits(model: Any, sequences: list[Any]) -> tuple[Tensor, Tensor]:
    width = (max(len(ids) for ids, _ in sequences) + 30) // 32 * 32
    inputs = torch.tensor([ids[:-1] + [0] * (width + 1 - len(ids)) for ids, _ in sequences])
    hidden = model.get_decoder()(inputs.to(model.device), use_cache=False).last_hidden_state
    parts = [hidden[i, start - 1 : len(ids) - 1] for i, (ids, start) in enumerate(sequences)]
    targets = torch.tensor([token for ids, start in sequences for token in ids[start:]])
    return model.get_output_embeddings()(torch.cat(parts)), targets.to(model.device)


def reply_logps(model: Any, sequences: list[Any], at_once: int) -> Tensor:
    sums = []
    for i in range(0, len(sequences), at_once):
        some = sequences[i : i + at_once]
        logits, targets = scored_logits(model, some)
        logp = -F.cross_entropy(logits.float(), targets, reduction="none")
        sums += [part.sum() for part in logp.split([len(ids) - start for ids, start in some])]
    return torch.stack(sums)


def loss_of(args: Args, model: Any, reference: Any, part: list[Row], batch: list[Row]) -> Tensor:
    sequences = [sequence for row in part for sequence in row["sequences"]]
    if args.objective in ("seq", "sft"):
        tokens = sum(len(ids) - start for row in batch for ids, start in row["sequences"])
        return -reply_logps(model, sequences, args.micro_batch).sum() / tokens
    with torch.no_grad(), model.disable_adapter() if args.lora else nullcontext():
        if args.objective == "dpo":
            theirs = reply_logps(reference, sequences, args.micro_batch)
        else:
            theirs, rejected = scored_logits(reference, sequences)
    if args.objective == "dpo":
        ours = reply_logps(model, sequences, args.micro_batch)
        return losses.dpo(ours.view(-1, 2), theirs.view(-1, 2)).sum() / len(batch)
    chosen = [(token, i) for i, row in enumerate(part) for token in row["chosen_ids"]]
    ids, rows = torch.tensor(chosen, device=model.device).T
    totals = len(batch), sum(len(row["chosen_ids"]) for row in batch)
    ours = scored_logits(model, sequences)[0]
    return losses.ftpo(ours, theirs, rejected, ids, rows, totals=totals)[0]


def train(args: Args, model: Any, tokenizer: Any, rows: list[Row]) -> list[dict[str, float]]:
    rows = [tokenised(row, tokenizer) for row in rows]
    needs_copy = args.objective in ("dpo", "ftpo") and not args.lora
    reference = copy.deepcopy(model).requires_grad_(False) if needs_copy else model
    if args.compile:
        for layer in {*model.get_decoder().layers, *reference.get_decoder().layers}:
            layer.compile(dynamic=True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, logs = torch.optim.AdamW(weights, args.lr, weight_decay=0, fused=True), []
    per_pass = max(1, args.micro_batch // len(rows[0]["sequences"]))
    for _ in range(args.epochs):
        for indices in torch.randperm(len(rows)).split(args.batch_size):
            batch, total = [rows[i] for i in indices], torch.zeros((), device=model.device)
            batch.sort(key=lambda row: max(len(ids) for ids, _ in row["sequences"]))
            for i in range(0, len(batch), per_pass):
                with torch.autocast(model.device.type, torch.bfloat16, args.dtype == "bfloat16"):
                    loss = loss_of(args, model, reference, batch[i : i + per_pass], batch)
                loss.backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            logs.append({"loss": total.item()})
    model.save_pretrained(args.output_dir)
    return logs
