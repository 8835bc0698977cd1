"""Final token preference optimisation (arXiv 2510.15061): unlearn one token in one context.

A row is a context, a rejected next token r, and some chosen ones c. With y the logits there:

    delta = y[c] - y[r]
    loss  = clamp(1 - delta / m, 0, 1) * softplus(m - delta)      until c is m ahead of r
          + lambda_mse        * (y - y_ref)^2                     on all other tokens
          + lambda_mse_target * max(|y - y_ref| - tau, 0)^2       on c and r

    torchrun train_ftpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/ftpo.jsonl
"""

import math
from argparse import Namespace as Args

import torch
from torch.nn.utils import clip_grad_norm_

from lib import agc, ftpo_rows, load, losses, options, ranks
from lib.batches import join
from lib.options import amount, positive
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.teacher import Teacher
from lib.tokens import Example


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("FTPO (with --lora, the head is adapted too)")
    add("--clip-epsilon-logits", positive, 2.0, "m: the lead at which a chosen token is let go")
    add("--lambda-mse", amount, 0.4, "the tether on all other tokens' logits")
    add("--lambda-mse-target", amount, 0.05, "the tether on the chosen and rejected logits")
    add("--tau-mse-target", amount, 1.0, "tau: how far those move before it pulls")
    add("--balance", amount, 0.0, "thin out common rejected tokens; 1 cuts them to the median")
    options.teacher_flags(parser)
    options.training_flags(
        parser, lr="with --lora 0.01 / steps, at most 0.0001; else 100 / width of it"
    )
    args = options.parse(parser)
    if not (args.lambda_mse or args.lambda_mse_target) and args.teacher != "fixed":
        parser.error("with both tethers at 0 there is no reference, so there is no --teacher")
    return args


def main() -> None:
    args = parse_args()
    data = ftpo_rows.build(args)
    if args.dry_run:
        return preview(data)
    if args.lr is None:  # a short run needs a high rate to do anything; it would wreck a long one
        args.lr = min(1e-4, 0.01 / data.steps) * (1 if args.lora else min(1, 100 / args.width))
    policy = Policy(load.model(args, adapt_head=True), args, data)
    teacher = Teacher(policy, args) if args.lambda_mse or args.lambda_mse_target else None

    def objective(rows: list[Example]) -> Shares:
        """Each micro-batch's share of the mean loss over `rows`, which all ranks divide up."""
        totals = len(rows), sum(len(row.extra) for row in rows)
        for batch in policy.micro_batches(rows):
            chosen = [row.extra for row in batch.examples]  # a list of token ids for each row
            with torch.no_grad():
                ref_logits = teacher.model.logits(batch) if teacher else None
            logits = policy.logits(batch)  # (B, V), at the end of each context only
            yield losses.ftpo(
                logits,
                logits.detach() if ref_logits is None else ref_logits,
                rejected=batch.targets,
                chosen=join(chosen),
                row=join([[i] * len(ids) for i, ids in enumerate(chosen)]),
                m=args.clip_epsilon_logits,
                lambda_mse=args.lambda_mse,
                lambda_mse_target=args.lambda_mse_target,
                tau=args.tau_mse_target,
                totals=totals,
            )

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
