"""Supervised fine-tuning: imitate the assistant's turns.

Over every token that the model would have to write, the end-of-turn token included:

    loss = mean of -log p(token | all that comes before it)

    torchrun train_sft.py --model HuggingFaceTB/SmolLM2-135M --data examples/sft.jsonl
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lib import agc, head, ranks
from lib.batching import Batch, micro_batches, separate
from lib.config import flag
from lib.data import Example, count_scored, read_chats
from lib.model import DDP_OPTIONS, Model, Policy, parameter_groups
from lib.run import Metrics, Run, TrainConfig, build_model, check_finite, launch, parse, plan_memory


@dataclass(frozen=True)
class Config(TrainConfig):
    """SFT"""

    train_on: Literal["assistant", "last", "all"] = flag(
        "assistant", "every reply, the last, or all text"
    )


def score(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V), (n,) -> (n, 2)
    is_correct = logits.gather(1, targets[:, None])[:, 0] == logits.amax(-1)  # faster than argmax
    return torch.stack([head.token_logp(logits, targets), is_correct], -1)


def sft_loss(policy: Policy, batch: Batch, tokens: int, metrics: Metrics) -> Tensor:
    """The micro-batch's summed loss, divided by the global batch's count of scored tokens."""
    output = policy(batch, score, keep_logits=True)
    logp, is_correct = output.scores.unbind(-1)  # (N,), (N,)
    metrics.mean(token_accuracy=is_correct)
    return (output.router_loss - logp).sum() / tokens


@torch.no_grad()
def validate(model: Model, chats: list[Example]) -> dict[str, float]:
    metrics, tokens = Metrics(), count_scored(chats)
    for batch in micro_batches(separate(chats), model.layout):
        metrics.sum(loss=sft_loss(Policy(model), batch, tokens, metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    data = read_chats(config, config.train_on)
    if config.dry_run:
        return data.preview()
    config = config.with_default_lr(2e-4 if config.lora else 0.05 / config.width)
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a cosine

    model = build_model(config, plan_memory(config, data), data.stops)
    # DDP keeps the ranks' copies equal. With --shard, FSDP does, and reduces in every backward().
    ddp = DDP(model, **DDP_OPTIONS) if ranks.size() > 1 and not config.shard else None
    policy = Policy(ddp or model, balance_experts=True)
    optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)
    scheduler = LambdaLR(optimizer, schedule)

    # A checkpoint holds the step, the trainable weights, and the state of what is passed here.
    with Run(config, data, model, optimizer=optimizer, scheduler=scheduler) as run:
        start = run.resume()
        if run.validation_due():
            run.add_validation(validate(model, data.held_out))

        for step in range(start, data.steps):
            chats, metrics = data.batch(step), Metrics()  # the same batch on every rank
            tokens = count_scored(chats)
            for batch in micro_batches(separate(chats), model.layout):  # this rank's part
                # Gradient accumulation: DDP all-reduces only in the step's last backward().
                with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                    loss = sft_loss(policy, batch, tokens, metrics)
                    (loss * ranks.size()).backward()  # DDP averages the ranks; we want their sum
                metrics.sum(loss=loss, tokens=batch.tokens)

            grad_norm = clip_grad_norm_(model.parameters(), config.max_grad_norm or math.inf)
            if config.agc:  # adaptive gradient clipping, of each tensor
                agc.clip_(model.parameters(), config.agc)
            metrics.set(grad_norm=grad_norm, lr=scheduler.get_last_lr()[0])
            results = metrics.reduce()
            check_finite(results)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            scheduler.step()  # sets the next step's learning rate

            run.count_step(results)
            if run.validation_due():
                run.add_validation(validate(model, data.held_out))
            run.log_and_checkpoint()
            if run.should_stop:
                break
        run.save_model()


if __name__ == "__main__":
    launch(main)
