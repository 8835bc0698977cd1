"""Direct preference optimisation (arXiv 2305.18290): prefer the chosen reply to the rejected.

With logp the log-probability of a whole reply, and ref the same under a reference model:

    margin = (logp_chosen - ref_chosen) - (logp_rejected - ref_rejected)
    loss   = -log sigmoid(beta * margin)

    torchrun train_dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/dpo.jsonl
"""

import math
from argparse import Namespace as Args

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from lib import agc, examples, load, losses, options, ranks
from lib.options import amount, fraction, positive
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.teacher import Teacher
from lib.tokens import Example


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("DPO")
    add("--loss", ("sigmoid", "hinge", "ipo", "simpo"), "sigmoid", "the loss on a pair")
    add("--beta", positive, None, "higher stays nearer the reference (default: 0.1; simpo: 2)")
    add("--gamma", amount, 0.5, "simpo: the gap to aim for")
    add("--label-smoothing", fraction, 0.0, "sigmoid: the chance that a pair is mislabelled")
    add("--sft-weight", amount, 0.0, "also train on the chosen replies, with this weight")
    options.teacher_flags(parser)
    options.training_flags(parser, lr=(0.01, 5e-5))
    args = options.parse(parser)
    args.beta = args.beta or (2.0 if args.loss == "simpo" else 0.1)
    if args.label_smoothing and args.loss != "sigmoid":
        parser.error("--label-smoothing needs --loss sigmoid")
    if args.loss == "simpo" and args.teacher != "fixed":
        parser.error("--loss simpo has no reference, so it takes no --teacher")
    return args


def pair_loss(args: Args, logp: Tensor, ref_logp: Tensor, lengths: Tensor) -> Tensor:  # (B,)
    if args.loss == "hinge":
        return losses.hinge(logp, ref_logp, args.beta)
    if args.loss == "ipo":
        return losses.ipo(logp, ref_logp, lengths, args.beta)
    if args.loss == "simpo":
        return losses.simpo(logp, lengths, args.beta, args.gamma)
    return losses.dpo(logp, ref_logp, args.beta, args.label_smoothing)


def main() -> None:
    args = parse_args()
    data = examples.pairs(args)
    if args.dry_run:
        return preview(data)
    policy = Policy(load.model(args), args, data)
    teacher = Teacher(policy, args) if args.loss != "simpo" else None

    def objective(pairs: list[Example]) -> Shares:
        """Each micro-batch's share of the mean loss over `pairs`, which all ranks divide up."""
        chosen_tokens = sum(pair.sequences[0].count for pair in pairs)
        for batch in policy.micro_batches(pairs):
            lengths = batch.lengths.view(-1, 2)  # (B, 2): chosen, rejected
            ref_logp = torch.zeros_like(lengths)
            if teacher:
                with torch.no_grad():
                    ref_logp = batch.sum_per_sequence(teacher.model.logp(batch)).view(-1, 2)
            logp = batch.sum_per_sequence(policy.logp(batch)).view(-1, 2)

            loss = pair_loss(args, logp, ref_logp, lengths).sum() / len(pairs)
            loss = loss - args.sft_weight * logp[:, 0].sum() / chosen_tokens

            rewards = args.beta * (logp - ref_logp if teacher else logp / lengths)
            yield loss, {
                "reward_chosen": rewards[:, 0],
                "reward_rejected": rewards[:, 1],
                "reward_margin": rewards[:, 0] - rewards[:, 1],
                "reward_accuracy": rewards[:, 0] > rewards[:, 1],
                "logp_chosen": logp[:, 0],
                "logp_rejected": logp[:, 1],
            }  # fmt: skip

    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    run = Run(args, data, policy, optimizer, objective, teacher)

    for step in run.steps():
        tally = Tally()
        for loss, metrics in objective(data.batch(step)):
            (loss * ranks.size()).backward()  # ranks average their gradients; shares must add up
            tally.add(loss, metrics)
        grad_norm = clip_grad_norm_(weights, args.max_grad_norm or math.inf)
        if args.agc:
            agc.clip_(weights, args.agc)
        measured = tally.checked(step, grad_norm)  # ends the run on a NaN, before it does harm
        optimizer.step()
        optimizer.zero_grad()
        if teacher:
            teacher.update(step)
        run.end_step(measured)  # validate, log, checkpoint, maybe stop
    run.finish()


if __name__ == "__main__":
    ranks.launch(main)
