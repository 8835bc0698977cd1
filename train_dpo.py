"""Direct preference optimisation (arXiv 2305.18290): prefer the chosen reply to the rejected.

With logp the log-probability of a whole reply, and ref the same under a reference model:

    margin = (logp_chosen - ref_chosen) - (logp_rejected - ref_rejected)
    loss   = -log sigmoid(beta * margin)

    torchrun train_dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/dpo.jsonl
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lib import agc, losses, ranks, schedules
from lib.batching import Batch, micro_batches
from lib.config import Amount, Fraction, Positive, TeacherConfig, flag
from lib.data import Example, read_pairs
from lib.errors import UserError
from lib.model import DDP_OPTIONS, Model, Policy, parameter_groups
from lib.run import Metrics, Run, TrainConfig, build_model, check_finite, launch, parse, plan_memory
from lib.teacher import Teacher


@dataclass(frozen=True)
class Config(TeacherConfig, TrainConfig):
    """DPO"""

    loss: Literal["sigmoid", "hinge", "ipo", "simpo"] = flag("sigmoid", "the loss on a pair")
    beta: Positive = flag(None, "higher stays nearer the reference (default: 0.1; simpo: 2)")
    gamma: Amount = flag(0.5, "simpo: the gap to aim for")
    label_smoothing: Fraction = flag(0.0, "sigmoid: the chance that a pair is mislabelled")
    sft_weight: Amount = flag(0.0, "also train on the chosen replies, with this weight")

    def __post_init__(self) -> None:
        self.check_reference(needed=self.loss != "simpo")
        if self.label_smoothing and self.loss != "sigmoid":
            raise UserError("--label-smoothing needs --loss sigmoid")


def dpo_loss(
    config: Config,
    policy: Policy,
    teacher: Teacher | None,
    batch: Batch,
    pairs: list[Example],
    metrics: Metrics,
) -> Tensor:
    """The micro-batch's summed loss, divided by the size of `pairs`, the whole global batch."""
    lengths = batch.lengths.view(-1, 2)  # (B, 2): chosen, rejected
    ref_logp = teacher.sequence_logp(batch).view(-1, 2) if teacher else torch.zeros_like(lengths)
    logp = batch.sum_per_sequence(policy.logp(batch)).view(-1, 2)

    if config.loss == "sigmoid":
        pair_losses = losses.dpo(logp, ref_logp, config.beta, config.label_smoothing)
    elif config.loss == "hinge":
        pair_losses = losses.hinge(logp, ref_logp, config.beta)
    elif config.loss == "ipo":
        pair_losses = losses.ipo(logp, ref_logp, lengths, config.beta)
    else:
        pair_losses = losses.simpo(logp, lengths, config.beta, config.gamma)
    chosen_tokens = sum(pair.sequences[0].count for pair in pairs)
    sft_loss = -logp[:, 0].sum() / chosen_tokens

    # DPO's implicit rewards, for the log only.
    rewards = (logp - ref_logp) if teacher else (logp / lengths)
    chosen, rejected = config.beta * rewards[:, 0], config.beta * rewards[:, 1]
    metrics.mean(reward_chosen=chosen, reward_rejected=rejected)
    metrics.mean(reward_margin=chosen - rejected, reward_accuracy=chosen > rejected)
    metrics.mean(logp_chosen=logp[:, 0], logp_rejected=logp[:, 1])
    return pair_losses.sum() / len(pairs) + config.sft_weight * sft_loss


@torch.no_grad()
def validate(
    config: Config, model: Model, teacher: Teacher | None, pairs: list[Example]
) -> dict[str, float]:
    metrics = Metrics()
    for batch in micro_batches(pairs, model.layout):
        metrics.sum(loss=dpo_loss(config, Policy(model), teacher, batch, pairs, metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    config = replace(config, beta=config.beta or (2.0 if config.loss == "simpo" else 0.1))
    data = read_pairs(config)
    if config.dry_run:
        return data.preview()
    config = config.with_default_lr(schedules.preference_lr(config.width, data.steps, config.lora))
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a cosine

    needs_teacher = config.loss != "simpo"
    plan = plan_memory(config, data, teacher=config.teacher if needs_teacher else None)
    model = build_model(config, plan, data.stops)
    teacher = Teacher(model, config) if needs_teacher else None  # the reference model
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
            pairs, metrics = data.batch(step), Metrics()  # the same batch on every rank
            for batch in micro_batches(pairs, model.layout):  # this rank's part
                # Gradient accumulation: DDP all-reduces only in the step's last backward().
                with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                    loss = dpo_loss(config, policy, teacher, batch, pairs, metrics)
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
            if teacher:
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
