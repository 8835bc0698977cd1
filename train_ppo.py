"""Proximal policy optimisation (arXiv 1707.06347): make the better-rewarded samples likelier.

Each step samples replies, works out each token's advantage A, and makes several updates:

    ratio = exp(logp - logp when sampled)
    loss  = -min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)
          + value_weight * (value - return)^2 - entropy_weight * entropy

    torchrun train_ppo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/questions.jsonl --reward examples/reward.py:personal
"""

import math
from argparse import Namespace as Args

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from lib import agc, examples, load, losses, options, ranks, reward, sample
from lib.batches import Batch, join
from lib.options import amount, count, fraction
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.teacher import Teacher
from lib.tokens import Example, continued, count_scored


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("PPO (a row is a prompt)")
    add("--reward", str, None, "f(prompt, completion, row)", required=True, metavar="FILE.py:f")
    add("--advantage", ("group", "gae"), "group", "within a prompt (GRPO), or from a value head")
    add("--group-size", count, 8, "samples of each prompt")
    add("--passes", count, 2, "updates on each step's samples")
    add("--clip", amount, 0.2, "how far a token's probability may move in them")
    add("--kl-weight", amount, 0.02, "each token's penalty for leaving the teacher")
    add("--entropy-weight", amount, 0.0, "a bonus for staying varied")
    add("--value-weight", amount, 0.1, "gae: the weight of the value head's loss")
    add("--gae-lambda", fraction, 0.95, "gae: 1 trusts the reward, 0 the value head")
    options.teacher_flags(parser)
    options.sampling_flags(parser)
    options.training_flags(parser, lr=(0.01, 5e-5), batch_size=8)
    args = options.parse(parser)
    if not args.temperature or (args.advantage == "group" and args.group_size < 2):
        parser.error("PPO compares samples: it needs --temperature above 0, --group-size above 1")
    return args


def with_advantages(args: Args, old: list[Tensor], earned: list[float]) -> tuple[Tensor, ...]:
    """Each sample's (tokens, 3) table of logp, KL and value -> logp, KL, advantage and return."""
    logp, kl, values = torch.cat(old).unbind(-1)  # (all tokens,) each
    lengths, final = [len(table) for table in old], torch.tensor(earned)
    by_group = args.advantage == "group"
    if by_group:  # before the KL penalty, which a group of equal rewards would blow up
        final = losses.standardise(final.view(-1, args.group_size)).flatten()
    rewards = -args.kl_weight * kl
    rewards[torch.tensor(lengths).cumsum(0) - 1] += final  # on each reply's last token

    # By group, the values are 0 and lambda is 1, so this is just the reward still to come.
    episodes = zip(rewards.split(lengths), values.split(lengths), strict=True)
    raw = torch.cat([losses.gae(r, v, lam=1 if by_group else args.gae_lambda) for r, v in episodes])
    advantages, returns = (raw, values) if by_group else (losses.standardise(raw), raw + values)
    return torch.stack([logp, kl, advantages, returns], -1).split(lengths)


def main() -> None:
    args = parse_args()
    function = reward.load(args.reward)
    data = examples.prompts(args)
    if args.dry_run:
        return preview(data)
    policy = Policy(load.model(args), args, data, value_head=args.advantage == "gae")
    teacher = Teacher(policy, args)

    def score(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V), (n,) -> (n, 2)
        logits = logits.float() / args.temperature
        entropy = losses.entropy(logits if args.entropy_weight else logits.detach())
        return torch.stack([losses.token_logp(logits, targets), entropy], -1)

    def as_sampled(batch: Batch) -> Tensor:  # (N, 3): logp, the estimate of the KL, value
        ours, theirs = policy(batch, score), teacher.model(batch, score)
        logp = ours.scores[:, 0]
        return torch.stack([logp, logp - theirs.scores[:, 0], ours.values], -1)

    def rollouts(prompts: list[Example], step: int = -1) -> list[Example]:
        """Samples, on every rank. Each one's extra is its reward and a (tokens, 4) table."""
        prompts = [prompt for prompt in prompts for _ in range(args.group_size)]
        asked = [prompt.sequences[0].ids for prompt in prompts]
        replies = sample.replies(policy, asked, data.stops, args, step)
        texts = [data.tokenizer.decode(r.tolist(), skip_special_tokens=True) for r in replies]
        earned = reward.score(function, [(p.extra, t) for p, t in zip(prompts, texts, strict=True)])

        samples = [Example([continued(*both)]) for both in zip(asked, replies, strict=True)]
        tables = with_advantages(args, policy.collect(samples, as_sampled), earned)
        for example, final, table in zip(samples, earned, tables, strict=True):
            example.extra = final, table
        return samples

    def objective(samples: list[Example]) -> Shares:
        """Each micro-batch's share of the mean loss over `samples`, which all ranks divide up."""
        tokens = count_scored(samples)
        for batch in policy.micro_batches(samples):
            table = join([e.extra[1].flatten() for e in batch.examples], float).view(-1, 4)
            old_logp, kl, advantages, returns = table.unbind(-1)  # (N,) each
            output = policy(batch, score)
            logp, entropy = output.scores.unbind(-1)
            value_loss = losses.value_error(output.values, returns)
            loss = losses.ppo(logp, old_logp, advantages, args.clip)
            loss = loss + args.value_weight * value_loss - args.entropy_weight * entropy
            yield loss.sum() / tokens, {
                "reward": join([[e.extra[0] for e in batch.examples]], float),
                "kl": kl,
                "entropy": entropy,
                "clip_fraction": ((logp - old_logp).exp() - 1).abs() > args.clip,
                "value_loss": value_loss,
                "length": batch.lengths,
            }  # fmt: skip

    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    run = Run(args, data, policy, optimizer, lambda prompts: objective(rollouts(prompts)), teacher)

    for step in run.steps():
        samples, passes = rollouts(data.batch(step), step), []
        for _ in range(args.passes):
            tally = Tally()
            for loss, metrics in objective(samples):
                (loss * ranks.size()).backward()  # ranks average gradients; shares must add up
                tally.add(loss, metrics)
            grad_norm = clip_grad_norm_(weights, args.max_grad_norm or math.inf)
            if args.agc:
                agc.clip_(weights, args.agc)
            passes.append(tally.checked(step, grad_norm))  # ends the run on a NaN
            optimizer.step()
            optimizer.zero_grad()
        teacher.update(step)
        run.end_step(passes[0] | {"clip_fraction": passes[-1]["clip_fraction"]})  # 0 in the first
    run.finish()


if __name__ == "__main__":
    ranks.launch(main)
