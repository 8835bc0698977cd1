"""Pretraining, continued or from scratch: predict the next token of plain text.

Over every token of every document, none of which sees another:

    loss = mean of -log p(token | all that comes before it)

    torchrun train_seq.py --model HuggingFaceTB/SmolLM2-135M --data examples/seq.txt
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lib import agc, head, ranks
from lib.batching import Batch, micro_batches, separate
from lib.config import flag
from lib.data import Example, count_scored, read_corpus
from lib.errors import UserError
from lib.model import DDP_OPTIONS, Model, Policy, parameter_groups
from lib.run import Metrics, Run, TrainConfig, build_model, check_finite, launch, parse, plan_memory


@dataclass(frozen=True)
class Config(TrainConfig):
    """pretraining (a row is a window of --max-length tokens)"""

    from_scratch: bool = flag(
        False, "new weights for the model's config, at 8 times the usual --lr"
    )

    def __post_init__(self) -> None:
        if self.from_scratch and self.lora:
            raise UserError("--from-scratch trains every weight, so it takes no --lora")


def seq_loss(policy: Policy, batch: Batch, tokens: int, metrics: Metrics) -> Tensor:
    """The micro-batch's summed loss, divided by the global batch's count of scored tokens."""
    output = policy(batch, head.token_logp, keep_logits=True)
    logp = output.scores  # (N,)
    metrics.exp_mean(perplexity=-logp)
    return (output.router_loss - logp).sum() / tokens


@torch.no_grad()
def validate(model: Model, windows: list[Example]) -> dict[str, float]:
    metrics, tokens = Metrics(), count_scored(windows)
    for batch in micro_batches(separate(windows), model.layout):
        metrics.sum(loss=seq_loss(Policy(model), batch, tokens, metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    data = read_corpus(config)
    if config.dry_run:
        return data.preview()
    full_lr = (0.4 if config.from_scratch else 0.05) / config.width
    config = config.with_default_lr(2e-4 if config.lora else full_lr)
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
            windows, metrics = data.batch(step), Metrics()  # the same batch on every rank
            tokens = count_scored(windows)
            for batch in micro_batches(separate(windows), model.layout):  # this rank's part
                # Gradient accumulation: DDP all-reduces only in the step's last backward().
                with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                    loss = seq_loss(policy, batch, tokens, metrics)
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
