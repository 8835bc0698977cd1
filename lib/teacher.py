"""The reference model: a frozen twin of the policy, whose weights may follow it."""

from argparse import Namespace as Args

from torch import Tensor

from . import load
from .ema import EMA
from .errors import UserError
from .policy import Policy


class Teacher:
    """
    fixed     the weights with which the run began
    ema       their moving average
    snapshot  a copy taken every --snapshot-every steps
    dynamic   the live weights

    Only trainable weights are copied, so under LoRA a teacher costs one more adapter. Nothing
    is ever swapped in or out of the policy.
    """

    def __init__(self, policy: Policy, args: Args) -> None:
        self.weights: dict[str, Tensor] = {}  # what a checkpoint must hold
        self.every = 0
        if getattr(args, "teacher_model", None):
            self.model = other_model(policy, args)
        elif args.teacher == "dynamic":
            self.model = policy
        else:
            # A snapshot is an average that forgets everything, updated rarely.
            decay, self.every = {
                "fixed": (1.0, 0),
                "ema": (args.ema_decay, 1),
                "snapshot": (0.0, args.snapshot_every),
            }[args.teacher]
            self.average = EMA(policy.weights, decay)
            self.model = policy.frozen_copy(self.average.shadow)
            if args.lora and not self.every and load.base_of(args.model) == args.model:
                self.model.scorer.model.disable_adapter_layers()  # a new adapter adds nothing
            own = dict(self.model.scorer.named_parameters())
            self.weights = self.average.shadow = {name: own[name] for name in policy.weights}

    def update(self, step: int) -> None:
        """Call it after the optimiser's step, counted from 0."""
        if self.every and (step + 1) % self.every == 0:
            self.average.update()


def other_model(policy: Policy, args: Args) -> Policy:
    if args.teacher != "fixed":
        raise UserError(f"--teacher-model is fixed; it cannot also be --teacher {args.teacher}")
    names = (args.model, args.teacher_model)
    ours, theirs = (load.tokenizer(Args(**vars(args) | {"model": name})) for name in names)
    if ours.get_vocab() != theirs.get_vocab():
        raise UserError("--teacher-model must have the same vocabulary as --model")
    teacher = Policy(load.frozen(args.teacher_model, args), args)
    policy.digest += teacher.digest  # a resumed run must find both unchanged
    return teacher
