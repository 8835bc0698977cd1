"""On-policy distillation: the student writes, and a teacher corrects every token.

The teacher is another model, or the student itself with the row's `hint` added to its prompt.

    reply ~ student(. | prompt)
    loss  = mean over its tokens of divergence(student(. | prompt), teacher(. | prompt, hint))

    torchrun train_distill.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data examples/distill.jsonl
"""

import math
from argparse import Namespace as Args

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from lib import agc, examples, load, losses, options, ranks, sample
from lib.batches import Batch
from lib.errors import UserError
from lib.policy import Policy
from lib.preview import preview
from lib.run import Run, Shares
from lib.tally import Tally
from lib.teacher import Teacher
from lib.tokens import Example, continued, count_scored

DIVERGENCES = {
    "forward": losses.forward_kl,
    "reverse": losses.reverse_kl,
    "js": losses.jensen_shannon,
}


def parse_args() -> Args:
    parser = options.Parser(__doc__)
    add = parser.group("distillation")
    add("--divergence", tuple(DIVERGENCES), "forward", "KL either way, or Jensen-Shannon")
    add = options.teacher_flags(parser, dynamic=True)
    add("--teacher-model", str, None, "another model with the same vocabulary")
    options.sampling_flags(parser)
    options.training_flags(parser, lr=(0.05, 2e-4))
    return options.parse(parser)


def main() -> None:
    args = parse_args()
    data = examples.prompts(args, hints=True)
    if not args.teacher_model and all(len(e.sequences) == 1 for e in data.source.examples):
        raise UserError("the teacher knows nothing new: give rows a hint, or pass --teacher-model")
    if args.dry_run:
        return preview(data)
    policy = Policy(load.model(args), args, data)
    teacher = Teacher(policy, args)

    def divergence(logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:  # (n,)
        size = min(logits.shape[1], teacher_logits.shape[1])  # heads are padded differently
        return DIVERGENCES[args.divergence](logits[:, :size], teacher_logits[:, :size])

    def objective(prompts: list[Example], step: int = -1) -> Shares:
        """Each micro-batch's share of the mean loss over `prompts`, which all ranks divide up."""
        asked = [prompt.sequences[0].ids for prompt in prompts]
        hinted = [prompt.sequences[-1].ids for prompt in prompts]
        replies = sample.replies(policy, asked, data.stops, args, step)
        samples = [
            Example([continued(prompt, reply)], extra=Example([continued(with_hint, reply)]))
            for prompt, with_hint, reply in zip(asked, hinted, replies, strict=True)
        ]
        tokens = count_scored(samples)
        for batch in policy.micro_batches(samples):
            with torch.no_grad():  # the same replies in the same order, after the hinted prompts
                theirs = Batch([example.extra for example in batch.examples], teacher.model.layout)
                teacher_logits = teacher.model.logits(theirs)  # (N, V)
            loss = policy(batch, divergence, teacher_logits).scores.sum() / tokens
            yield loss, {"length": batch.lengths}

    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    run = Run(args, data, policy, optimizer, objective, teacher)

    for step in run.steps():
        tally = Tally()
        for loss, metrics in objective(data.batch(step), step):
            (loss * ranks.size()).backward()  # ranks average their gradients; shares must add up
            tally.add(loss, metrics)
        grad_norm = clip_grad_norm_(weights, args.max_grad_norm or math.inf)
        if args.agc:
            agc.clip_(weights, args.agc)
        measured = tally.checked(step, grad_norm)  # ends the run on a NaN, before it does harm
        optimizer.step()
        optimizer.zero_grad()
        teacher.update(step)
        run.end_step(measured)  # validate, log, checkpoint, maybe stop
    run.finish()


if __name__ == "__main__":
    ranks.launch(main)
