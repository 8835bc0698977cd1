"""KTO (arXiv 2402.01306): learn from single replies, each labelled good or bad.

A fork of train_dpo.py. With r = logp - ref_logp, and the paper's baseline fixed at 0:

    loss = weight * (1 - sigmoid(beta * r))     for a good reply
    loss = weight * (1 - sigmoid(-beta * r))    for a bad one

    torchrun examples/train_kto.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/kto.jsonl
"""

import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

sys.path.insert(0, str(Path(__file__).parent.parent))  # a copy beside lib/ needs no such line

from lib import agc, ranks, schedules
from lib.batching import Batch, concat, micro_batches
from lib.config import Positive, TeacherConfig, flag
from lib.data import Example, is_true, read_chats
from lib.model import DDP_OPTIONS, Model, Policy, parameter_groups
from lib.run import Metrics, Run, TrainConfig, build_model, check_finite, launch, parse, plan_memory
from lib.teacher import Teacher


@dataclass(frozen=True)
class Config(TeacherConfig, TrainConfig):
    """KTO"""

    beta: Positive = flag(0.1, "higher stays nearer the reference")
    bad_weight: Positive = flag(1.0, "the weight of a bad reply, where a good one has 1")

    def __post_init__(self) -> None:
        self.check_reference(needed=True)


def kto_loss(
    config: Config, policy: Policy, teacher: Teacher, batch: Batch, rows: int, metrics: Metrics
) -> Tensor:
    """The micro-batch's summed loss, divided by the global batch's count of rows."""
    is_good = concat([[is_true(example.row["label"]) for example in batch.examples]], bool)  # (B,)
    ref_logp = teacher.sequence_logp(batch)
    reward = config.beta * (batch.sum_per_sequence(policy.logp(batch)) - ref_logp)
    metrics.mean(reward_good=reward[is_good], reward_bad=reward[~is_good])
    row_losses = torch.where(is_good, 1 - reward.sigmoid(), config.bad_weight * reward.sigmoid())
    return row_losses.sum() / rows


@torch.no_grad()
def validate(
    config: Config, model: Model, teacher: Teacher, rows: list[Example]
) -> dict[str, float]:
    metrics = Metrics()
    for batch in micro_batches(rows, model.layout):
        metrics.sum(loss=kto_loss(config, Policy(model), teacher, batch, len(rows), metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    data = read_chats(config, train_on="last", own_fields=("label",))
    if config.dry_run:
        return data.preview()
    config = config.with_default_lr(schedules.preference_lr(config.width, data.steps, config.lora))
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a cosine

    model = build_model(config, plan_memory(config, data, teacher=config.teacher), data.stops)
    teacher = Teacher(model, config)
    # DDP keeps the ranks' copies equal. With --shard, FSDP does, and reduces in every backward().
    ddp = DDP(model, **DDP_OPTIONS) if ranks.size() > 1 and not config.shard else None
    policy = Policy(ddp or model)
    optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)
    scheduler = LambdaLR(optimizer, schedule)

    # A checkpoint holds the step, the trainable weights, and the state of what is passed here.
    with Run(config, data, model, teacher, optimizer=optimizer, scheduler=scheduler) as run:
        start = run.resume()
        if run.validation_due():
            run.add_validation(validate(config, model, teacher, data.held_out))

        for step in range(start, data.steps):
            rows, metrics = data.batch(step), Metrics()  # the same batch on every rank
            for batch in micro_batches(rows, model.layout):  # this rank's part
                # Gradient accumulation: DDP all-reduces only in the step's last backward().
                with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                    loss = kto_loss(config, policy, teacher, batch, len(rows), metrics)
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
            teacher.update(step)

            run.count_step(results)
            if run.validation_due():
                run.add_validation(validate(config, model, teacher, data.held_out))
            run.log_and_checkpoint()
            if run.should_stop:
                break
        run.save_model()


if __name__ == "__main__":
    launch(main)
