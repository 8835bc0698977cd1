"""Pretraining, continued or from scratch: predict the next token of plain text.

Over every token of every document, none of which sees another:

    loss = mean of -log p(token | all that comes before it)

    torchrun train_seq.py --model HuggingFaceTB/SmolLM2-135M --data examples/seq.txt
"""

import math
from argparse import Namespace as Args

import torch
from torch.nn.utils import clip_grad_norm_

from lib import agc, corpus, load, losses, options, ranks
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.tokens import Example, count_scored


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("pretraining (a row is a window of --max-length tokens)")
    add(
        "--from-scratch",
        bool,
        False,
        "new weights for the model's config, at 8 times the usual --lr",
    )
    options.training_flags(parser, lr=(0.05, 2e-4))
    args = options.parse(parser)
    if args.from_scratch and args.lora:
        parser.error("--from-scratch trains every weight, so it takes no --lora")
    return args


def main() -> None:
    args = parse_args()
    data = corpus.build(args)
    if args.dry_run:
        return preview(data)
    policy = Policy(load.model(args), args, data, balance_experts=True)

    def objective(windows: list[Example]) -> Shares:
        """Each micro-batch's share of the mean loss over `windows`, which all ranks divide up."""
        tokens = count_scored(windows)
        for batch in policy.micro_batches(windows, apart=True):
            output = policy(batch, losses.token_logp)
            logp = output.scores  # (N,)
            loss = (output.router_loss - logp).sum() / tokens
            yield loss, {"perplexity": -logp}  # the tally takes exp() of the mean

    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    run = Run(args, data, policy, optimizer, objective)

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
        run.end_step(measured)  # validate, log, checkpoint, maybe stop
    run.finish()


if __name__ == "__main__":
    ranks.launch(main)
