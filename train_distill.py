"""On-policy distillation: the student writes, and a teacher corrects every token.

The teacher is another model, or the student itself with the row's `hint` added to its prompt.

    reply ~ student(. | prompt)
    loss  = mean over its tokens of divergence(student(. | prompt), teacher(. | prompt, hint))

    torchrun train_distill.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/distill.jsonl
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lib import agc, losses, ranks
from lib.batching import Batch, micro_batches
from lib.config import SamplingConfig, TeacherConfig, flag
from lib.data import Data, Example, continued, count_scored, read_prompts
from lib.errors import UserError
from lib.model import DDP_OPTIONS, Policy, parameter_groups
from lib.run import (
    Metrics,
    Run,
    TrainConfig,
    as_second_model,
    build_frozen,
    build_model,
    check_finite,
    launch,
    parse,
    plan_memory,
)
from lib.sampling import Reply, Sampler
from lib.teacher import Teacher

DIVERGENCES = {
    "forward": losses.forward_kl,
    "reverse": losses.reverse_kl,
    "js": losses.jensen_shannon,
}


@dataclass(frozen=True)
class Config(SamplingConfig, TeacherConfig, TrainConfig):
    """distillation"""

    divergence: Literal["forward", "reverse", "js"] = flag(
        "forward", "KL either way, or Jensen-Shannon"
    )
    teacher_model: str | None = flag(None, "another model with the same vocabulary")

    def __post_init__(self) -> None:
        if self.teacher_model and self.teacher != "fixed":
            raise UserError(f"--teacher-model is fixed; it cannot also be --teacher {self.teacher}")


@dataclass
class Sample:
    """An example's extra."""

    reply: Reply
    for_teacher: Example  # the same reply, after the prompt with its hint


def sample(sampler: Sampler, prompts: list[Example], step: int = -1) -> list[Example]:
    samples = []
    replies = sampler([prompt.sequences[0].ids for prompt in prompts], step)
    for prompt, reply in zip(prompts, replies, strict=True):
        for_teacher = Example([continued(prompt.sequences[-1].ids, reply.ids)])
        sequence = continued(reply.prompt, reply.ids)
        samples.append(Example([sequence], prompt.row, Sample(reply, for_teacher)))
    return samples


def divergence(kind: str, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:
    size = min(logits.shape[1], teacher_logits.shape[1])  # heads are padded differently
    return DIVERGENCES[kind](logits[:, :size], teacher_logits[:, :size])


def distill_loss(
    config: Config, policy: Policy, teacher: Teacher, batch: Batch, tokens: int, metrics: Metrics
) -> Tensor:
    """The micro-batch's summed loss, divided by the global batch's count of reply tokens."""
    samples = [example.extra for example in batch.examples]
    with torch.no_grad():
        hinted = Batch([sample.for_teacher for sample in samples], teacher.layout)
        teacher_logits = teacher.model.logits(hinted)  # (N, V)
    output = policy(batch, partial(divergence, config.divergence), teacher_logits)
    metrics.mean(length=batch.lengths, truncated_fraction=[s.reply.truncated for s in samples])
    return output.scores.sum() / tokens


@torch.no_grad()
def validate(
    config: Config, sampler: Sampler, teacher: Teacher, prompts: list[Example]
) -> dict[str, float]:
    metrics, model, samples = Metrics(), sampler.model, sample(sampler, prompts)
    tokens = count_scored(samples)
    for batch in micro_batches(samples, model.layout):
        metrics.sum(loss=distill_loss(config, Policy(model), teacher, batch, tokens, metrics))
    return metrics.reduce()


def teacher_folder(config: Config, data: Data) -> str | None:
    """Check that the teacher has something to teach, in the student's vocabulary."""
    if not config.teacher_model:
        if all(len(prompt.sequences) == 1 for prompt in data.train):
            raise UserError("the teacher knows nothing new: give rows a hint, or a --teacher-model")
        return None
    trust = config.trust_remote_code
    return as_second_model(config.teacher_model, "--teacher-model", data.tokenizer, trust)


def main() -> None:
    config = parse(Config, __doc__)
    data = read_prompts(config, config.max_new_tokens, hints=True)
    other = teacher_folder(config, data)
    if config.dry_run:
        return data.preview()
    config = config.with_default_lr(2e-4 if config.lora else 0.05 / config.width)
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a cosine

    plan = plan_memory(config, data, teacher=config.teacher, teacher_model=other, logits="teacher")
    model = build_model(config, plan, data.stops)
    teacher = Teacher(model, config, build_frozen(other, config, plan) if other else None)
    sampler = Sampler(model, config, data.stops)
    # DDP keeps the ranks' copies equal. With --shard, FSDP does, and reduces in every backward().
    ddp = DDP(model, **DDP_OPTIONS) if ranks.size() > 1 and not config.shard else None
    policy = Policy(ddp or model)
    optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)
    scheduler = LambdaLR(optimizer, schedule)

    # A checkpoint holds the step, the trainable weights, and the state of what is passed here.
    with Run(config, data, model, teacher, optimizer=optimizer, scheduler=scheduler) as run:
        start = run.resume()
        if run.validation_due():
            run.add_validation(validate(config, sampler, teacher, data.held_out))

        for step in range(start, data.steps):
            prompts, metrics = data.batch(step), Metrics()
            samples = sample(sampler, prompts, step)  # the same batch on every rank
            tokens = count_scored(samples)
            run.log_samples(prompts, [example.extra.reply for example in samples])
            for batch in micro_batches(samples, model.layout):  # this rank's part
                # Gradient accumulation: DDP all-reduces only in the step's last backward().
                with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                    loss = distill_loss(config, policy, teacher, batch, tokens, metrics)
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
                run.add_validation(validate(config, sampler, teacher, data.held_out))
            run.log_and_checkpoint()
            if run.should_stop:
                break
        run.save_model()


if __name__ == "__main__":
    launch(main)
