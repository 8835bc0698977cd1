"""Proximal policy optimisation (arXiv 1707.06347): make the better-rewarded samples likelier.

Each step samples replies, works out each token's advantage A, and makes several updates:

    ratio = exp(logp - logp when sampled)
    loss  = -min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)
          + value_weight * (value - return)^2 - entropy_weight * entropy

    torchrun train_ppo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/questions.jsonl --reward examples/reward.py:personal
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lib import agc, head, losses, ranks, schedules
from lib.batching import Batch, concat, gather_per_token, micro_batches
from lib.config import Amount, Count, Fraction, SamplingConfig, TeacherConfig, flag, flags
from lib.data import Example, continued, count_scored, read_prompts
from lib.errors import UserError
from lib.model import DDP_OPTIONS, Policy, parameter_groups
from lib.run import (
    Metrics,
    Reward,
    Run,
    TrainConfig,
    build_model,
    check_finite,
    launch,
    parse,
    plan_memory,
)
from lib.sampling import Reply, Sampler
from lib.teacher import Teacher

Parts = dict[str, float]  # a reply's reward, and any named parts of it


@dataclass(frozen=True)
class Config(SamplingConfig, TeacherConfig, TrainConfig):
    """PPO (a row is a prompt)"""

    reward: list[str] = flags("f(prompt, completion, row), to be raised", metavar="FILE.py:f")
    advantage: Literal["group", "gae"] = flag("group", "within a prompt (GRPO), or by a value head")
    batch_size: Count = flag(8, "prompts in a step, over all ranks")
    group_size: Count = flag(8, "samples of each prompt")
    passes: Count = flag(2, "updates on each step's samples")
    clip: Amount = flag(0.2, "how far a token's probability may move in them")
    kl_weight: Amount = flag(0.02, "each token's penalty for leaving the teacher; 0 needs none")
    entropy_weight: Amount = flag(0.0, "a bonus for staying varied")
    value_weight: Amount = flag(0.1, "gae: the weight of the value head's loss")
    gae_lambda: Fraction = flag(0.95, "gae: 1 trusts the reward, 0 the value head")

    def __post_init__(self) -> None:
        self.check_reference(needed=self.kl_weight > 0)
        if len(self.reward) != 1:
            raise UserError("give one --reward; to combine several, return a dict of named parts")
        if not self.temperature or (self.advantage == "group" and self.group_size < 2):
            raise UserError("to compare samples, PPO needs --temperature > 0 and --group-size > 1")


@dataclass
class Rollout:
    """An example's extra. Each field has a value for each token of the reply."""

    old_logp: Tensor
    advantages: Tensor
    returns: Tensor


def score(temperature: float, with_entropy: bool, logits: Tensor, targets: Tensor) -> Tensor:
    """(n, 2): each token's log-probability and entropy, in the distribution that was sampled."""
    logits = logits if temperature == 1 else logits.float() / temperature
    logp = head.token_logp(logits, targets)
    return torch.stack([logp, losses.entropy(logits) if with_entropy else logp * 0], -1)


def kl_estimates(config: Config, teacher: Teacher, examples: list[Example], logp: Tensor) -> Tensor:
    def teacher_logp(batch: Batch) -> Tensor:
        return teacher.model(batch, partial(score, config.temperature, False)).scores[:, 0]

    with torch.no_grad():
        return logp - gather_per_token(examples, teacher.layout, teacher_logp)


def rollouts(
    config: Config,
    teacher: Teacher | None,
    replies: list[Reply],
    rewards: list[Parts],
    metrics: Metrics,
) -> list[Example]:
    """The replies as examples, each with its tokens' advantages."""
    examples = [Example([continued(reply.prompt, reply.ids)]) for reply in replies]
    lengths = [len(reply.ids) for reply in replies]
    logp, entropy, values = torch.tensor([row for reply in replies for row in reply.stats]).T
    kl = kl_estimates(config, teacher, examples, logp) if teacher else torch.zeros_like(logp)

    # Groups are standardised before the KL penalty, which a group of equal rewards would blow up.
    groups = torch.tensor([parts["reward"] for parts in rewards]).view(-1, config.group_size)
    final = losses.standardise(groups) if config.advantage == "group" else groups
    token_rewards = -config.kl_weight * kl
    token_rewards[torch.tensor(lengths).cumsum(0) - 1] += final.flatten()  # on each last token

    episodes = list(zip(token_rewards.split(lengths), values.split(lengths), strict=True))
    if config.advantage == "group":  # with values of 0, this is just the reward still to come
        advantages, returns = torch.cat([losses.gae(r, v, lam=1) for r, v in episodes]), values
    else:
        advantages = torch.cat([losses.gae(r, v, lam=config.gae_lambda) for r, v in episodes])
        advantages, returns = losses.standardise(advantages), advantages + values
    columns = [column.split(lengths) for column in (logp, advantages, returns)]
    for example, *fields in zip(examples, *columns, strict=True):
        example.extra = Rollout(*fields)

    for parts in rewards:
        metrics.mean(**parts)
    compared = groups if config.group_size > 1 else groups.T
    metrics.mean(kl=kl, entropy=entropy, tied_fraction=compared.amax(-1) == compared.amin(-1))
    metrics.mean(length=lengths, truncated_fraction=[reply.truncated for reply in replies])
    return examples


def ppo_loss(config: Config, policy: Policy, batch: Batch, tokens: int, metrics: Metrics) -> Tensor:
    """The micro-batch's summed loss, divided by the global batch's count of reply tokens."""
    old_logp = concat([example.extra.old_logp for example in batch.examples], np.float32)
    advantages = concat([example.extra.advantages for example in batch.examples], np.float32)
    returns = concat([example.extra.returns for example in batch.examples], np.float32)
    measure = partial(score, config.temperature, config.entropy_weight > 0)
    is_lean = config.temperature == 1 and not config.entropy_weight  # it keeps only the logits
    output = policy(batch, measure, keep_logits=is_lean)
    logp, entropy = output.scores.unbind(-1)  # (N,), (N,)

    value_loss = losses.value_error(output.values, returns)
    loss = losses.ppo(logp, old_logp, advantages, config.clip)
    loss = loss + config.value_weight * value_loss - config.entropy_weight * entropy
    is_clipped = ((logp - old_logp).exp() - 1).abs() > config.clip
    metrics.mean(value_loss=value_loss, clip_fraction=is_clipped)
    return loss.sum() / tokens


@torch.no_grad()
def validate(
    config: Config,
    sampler: Sampler,
    reward: Reward,
    teacher: Teacher | None,
    prompts: list[Example],
) -> dict[str, float]:
    metrics, model = Metrics(), sampler.model
    prompts = [prompt for prompt in prompts for _ in range(config.group_size)]
    replies = sampler([prompt.sequences[0].ids for prompt in prompts])
    examples = rollouts(config, teacher, replies, reward(prompts, replies), metrics)
    tokens = count_scored(examples)
    for batch in micro_batches(examples, model.layout):
        metrics.sum(loss=ppo_loss(config, Policy(model), batch, tokens, metrics))
    return metrics.reduce()


def main() -> None:
    config = parse(Config, __doc__)
    data = read_prompts(config, config.max_new_tokens)
    reward = Reward(config.reward[0], data.tokenizer)
    if config.dry_run:
        data.preview()
        ids = data.tokenizer.encode("42", add_special_tokens=False)
        reply = Reply(0, np.array([]), [-1], np.array([]), ids=[*ids, -1])
        return ranks.say(f"the reply '42' to example 1 earns {reward(data.train[:1], [reply])[0]}")
    config = config.with_default_lr(schedules.preference_lr(config.width, data.steps, config.lora))
    schedule = config.lr_schedule(data.steps)  # by default, a warm-up and then a cosine

    plan = plan_memory(config, data, teacher=config.teacher if config.kl_weight else None)
    model = build_model(config, plan, data.stops, value_head=config.advantage == "gae")
    teacher = Teacher(model, config) if config.kl_weight else None
    sampler = Sampler(model, config, data.stops)
    # DDP keeps the ranks' copies equal. With --shard, FSDP does, and reduces in every backward().
    ddp = DDP(model, **DDP_OPTIONS) if ranks.size() > 1 and not config.shard else None
    policy = Policy(ddp or model)
    optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)
    scheduler = LambdaLR(optimizer, schedule)

    # A checkpoint holds the step, the trainable weights, and the state of what is passed here.
    with Run(config, data, model, teacher, optimizer=optimizer, scheduler=scheduler) as run:
        start, tied = run.resume(), []
        if run.validation_due():
            run.add_validation(validate(config, sampler, reward, teacher, data.held_out))

        for step in range(start, data.steps):
            prompts = [prompt for prompt in data.batch(step) for _ in range(config.group_size)]
            replies = sampler([prompt.sequences[0].ids for prompt in prompts], step)
            rewards = reward(prompts, replies)
            run.log_samples(prompts, replies, rewards)
            metrics, passes = Metrics(), []
            examples = rollouts(config, teacher, replies, rewards, metrics)
            tokens = count_scored(examples)
            if config.advantage == "group" and not config.entropy_weight:  # skip zero gradients
                examples = [example for example in examples if example.extra.advantages.any()]

            for _ in range(config.passes):
                for batch in micro_batches(examples, model.layout):  # this rank's part
                    # Gradient accumulation: DDP all-reduces only in the pass's last backward().
                    with ddp.no_sync() if ddp and not batch.is_last else nullcontext():
                        loss = ppo_loss(config, policy, batch, tokens, metrics)
                        (loss * ranks.size()).backward()  # DDP averages; we want the sum
                    metrics.sum(loss=loss, tokens=batch.tokens * config.passes)

                grad_norm = clip_grad_norm_(model.parameters(), config.max_grad_norm or math.inf)
                if config.agc:  # adaptive gradient clipping, of each tensor
                    agc.clip_(model.parameters(), config.agc)
                metrics.set(grad_norm=grad_norm, lr=scheduler.get_last_lr()[0])
                passes.append(metrics.reduce())
                check_finite(passes[-1])
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                metrics = Metrics()
            scheduler.step()  # sets the next step's learning rate
            if teacher:
                teacher.update(step)

            # The first pass is logged, but only in a later one is anything clipped.
            run.count_step(passes[0] | {"clip_fraction": passes[-1].get("clip_fraction", 0.0)})
            tied.append(passes[0]["tied_fraction"])
            if run.validation_due():
                run.add_validation(validate(config, sampler, reward, teacher, data.held_out))
            run.log_and_checkpoint()
            if run.should_stop:
                break
        if tied and min(tied) == 1:
            ranks.say("every group's rewards were equal, so there was no signal: see samples.jsonl")
        run.save_model()


if __name__ == "__main__":
    launch(main)
