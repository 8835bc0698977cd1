"""Supervised fine-tuning: imitate the assistant's turns.

Over every token that the model would have to write, the end-of-turn token included:

    loss = mean of -log p(token | all that comes before it)

    torchrun train_sft.py --model HuggingFaceTB/SmolLM2-135M --data examples/sft.jsonl
"""

import math
from argparse import Namespace as Args

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from lib import agc, examples, load, losses, options, ranks
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.tokens import Example, count_scored


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("SFT")
    add(
        "--train-on",
        ("assistant", "last", "all"),
        "assistant",
        "every reply, the last, or all text",
    )
    options.training_flags(parser, lr=(0.05, 2e-4))
    return options.parse(parser)


def score(logits: Tensor, targets: Tensor) -> Tensor:  # (n, V), (n,) -> (n, 2)
    return torch.stack([losses.token_logp(logits, targets), logits.max(-1).indices == targets], -1)


def main() -> None:
    args = parse_args()
    data = examples.chats(args)
    if args.dry_run:
        return preview(data)
    policy = Policy(load.model(args), args, data, balance_experts=True)

    def objective(chats: list[Example]) -> Shares:
        """Each micro-batch's share of the mean loss over `chats`, which all ranks divide up."""
        tokens = count_scored(chats)
        for batch in policy.micro_batches(chats, apart=True):
            output = policy(batch, score)
            logp, correct = output.scores.unbind(-1)  # (N,), (N,)
            loss = (output.router_loss - logp).sum() / tokens
            yield loss, {"token_accuracy": correct}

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
