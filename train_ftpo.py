"""Final token preference optimisation (arXiv 2510.15061): unlearn one token in one context.

A row is a context, a rejected next token r, and some chosen ones c. With y the logits there:

    delta = y[c] - y[r]
    loss  = clamp(1 - delta / m, 0, 1) * softplus(m - delta)      until c is m ahead of r
          + lambda_mse        * (y - y_ref)^2                     on all other tokens
          + lambda_mse_target * max(|y - y_ref| - tau, 0)^2       on c and r

    torchrun train_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/ftpo.jsonl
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

from lib import agc, losses, ranks
from lib.antislop import train_banned_rows_, with_usual_adapter
from lib.batching import Batch, concat, micro_batches
from lib.config import Amount, Count, Positive, TeacherConfig, flag
from lib.data import Example, read_ftpo_rows
from lib.model import DDP_OPTIONS, Model, Policy, parameter_groups
from lib.run import Metrics, Run, TrainConfig, build_model, check_finite, launch, parse, plan_memory
from lib.teacher import Teacher


@dataclass(frozen=True)
class Config(TeacherConfig, TrainConfig):
    """FTPO (by default, --lora adapts the last third of the blocks, and an untied head)"""

    clip_epsilon_logits: Positive = flag(2.0, "m: the lead at which a chosen token is let go")
    lambda_mse: Amount = flag(0.4, "the tether on all other tokens' logits")
    lambda_mse_target: Amount = flag(0.05, "the tether on the chosen and rejected logits")
    tau_mse_target: Amount = flag(1.0, "tau: how far those move before it pulls")
    balance: Amount = flag(0.0, "thin out common rejected tokens; 1 cuts them to the median")
    balance_chosen: Amount = flag(1.0, "thin out common chosen tokens in the same way")
    head_lr_scale: Amount = flag(25.0, "times --lr, for banned tokens in the LM head; 0 is off")

    # No one rate or length suits every list, so the run goes on until the job is done.
    stop_at: str | None = flag("rejected_ratio<=0.004", "'' never stops early", metavar="RULE")
    stop_window: Count = flag(5, "steps over which a training metric is averaged first")
    epochs: Positive = flag(None, "the most passes (default: 1, or up to 5 to reach 100 steps)")
    schedule: Literal["cosine", "sgdr", "linear", "constant"] = flag("constant", "after warm-up")

    def __post_init__(self) -> None:
        self.check_reference(needed=bool(self.lambda_mse or self.lambda_mse_target))


def ftpo_loss(
    config: Config,
    policy: Policy,
    teacher: Teacher | None,
    batch: Batch,
    rows: list[Example],
    metrics: Metrics,
) -> Tensor:
    """The micro-batch's summed loss, divided by counts from `rows`, the whole global batch."""
    chosen = [row.extra.ids for row in batch.examples]
    with torch.no_grad():
        ref_logits = teacher.model.logits(batch) if teacher else None
    logits = policy.logits(batch)  # (B, V), at the end of each context only
    if ref_logits is None:
        ref_logits = logits.detach()
    loss, terms = losses.ftpo(
        logits,
        ref_logits,
        rejected=batch.targets,
        chosen=concat(chosen),
        row=concat([[i] * len(ids) for i, ids in enumerate(chosen)]),
        m=config.clip_epsilon_logits,
        lambda_mse=config.lambda_mse,
        lambda_mse_target=config.lambda_mse_target,
        tau=config.tau_mse_target,
        totals=(len(rows), sum(len(row.extra.ids) for row in rows)),
    )
    metrics.sum(**{name: terms[name] for name in ("pref_loss", "mse_elem", "mse_tgt_tokenwise")})
    metrics.mean(chosen_win=terms["chosen_win"], margin_win=terms["margin_win"])
    metrics.mean(mean_delta=terms["mean_delta"], active_weight=terms["active_weight"])
    # The rejected tokens were sampled from the first model. So with that as the reference, and on
    # rows not yet trained, the mean of p / p_ref estimates the share of the hits that is left.
    logp, ref_logp = (losses.token_logp(y.detach(), batch.targets) for y in (logits, ref_logits))
    metrics.mean(rejected_ratio=(logp - ref_logp).exp())
    metrics.median(median_delta=terms["median_delta"])
    return loss


@torch.no_grad()
def validate(
    config: Config, model: Model, teacher: Teacher | None, rows: list[Example]
) -> dict[str, float]:
    metrics = Metrics()
    for batch in micro_batches(rows, model.layout):
        metrics.sum(loss=ftpo_loss(config, Policy(model), teacher, batch, rows, metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    data = read_ftpo_rows(config, config.balance, config.balance_chosen)
    if config.dry_run:
        return data.preview()
    config = with_usual_adapter(config)
    lr = min(1e-4, 0.01 / data.steps)  # a short run needs a high rate, which would wreck a long one
    config = config.with_default_lr(lr if config.lora else lr * min(1, 100 / config.width))
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a constant rate

    mode = config.teacher if config.lambda_mse or config.lambda_mse_target else None
    model = build_model(config, plan_memory(config, data, teacher=mode, logits="whole"))
    teacher = Teacher(model, config) if mode else None
    # DDP keeps the ranks' copies equal. With --shard, FSDP does, and reduces in every backward().
    ddp = DDP(model, **DDP_OPTIONS) if ranks.size() > 1 and not config.shard else None
    policy = Policy(ddp or model)
    optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)
    train_banned_rows_(optimizer, model, data.train, config.lr * config.head_lr_scale)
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
                    loss = ftpo_loss(config, policy, teacher, batch, rows, metrics)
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
