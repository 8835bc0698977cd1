"""The reference model: a frozen copy of the policy, whose weights may follow it."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .config import TeacherConfig
from .ema import EMA
from .model import Model, Policy


class Teacher:
    """
    fixed     the weights with which the run began (the default)
    ema       their moving average
    snapshot  a copy taken every --snapshot-every steps
    dynamic   the live weights

    Only trainable weights are copied, so under LoRA a teacher costs one more adapter. Nothing
    is ever swapped in or out of the policy. `other` is a different model to use, which is fixed.
    """

    def __init__(self, model: Model, config: TeacherConfig, other: Model | None = None) -> None:
        self.weights: dict[str, Tensor] = {}  # what a checkpoint holds of it
        self.digest = other.digest if other else ""
        self.average: EMA | None = None
        self.update_every = config.snapshot_every if config.teacher == "snapshot" else 1

        if other or config.teacher == "dynamic":
            reference = other or model
        elif config.teacher == "fixed":
            reference = model.frozen_copy(compact_copy(model))
            self.weights = {name: reference.get_parameter(name) for name in model.trainable()}
            if model.has_new_adapter:  # which adds nothing yet, so it need not be computed
                reference.model.disable_adapter_layers()
        else:
            decay = config.ema_decay if config.teacher == "ema" else 0.0  # 0 takes a plain copy
            self.average = EMA(model.trainable(), decay)
            reference = model.frozen_copy(self.average.shadow)
            self.weights = {name: reference.get_parameter(name) for name in model.trainable()}
            self.average.shadow = self.weights  # FSDP may move them, so follow the parameters
        self.model = Policy(reference)  # so it scores a batch just as the policy does
        self.layout = reference.layout

    def update(self, step: int) -> None:
        """Call it after the optimiser's step, counted from 0."""
        if self.average and (step + 1) % self.update_every == 0:
            self.average.update()


def compact_copy(model: Model) -> dict[str, Tensor]:
    """The trainable weights. Those that autocast would round to bfloat16 are stored that way."""
    rounded = {m.weight for m in model.model.modules() if isinstance(m, nn.Linear | Conv1D)}
    rounded.discard(model.model.get_input_embeddings().weight)  # a tied head is also looked up
    return {
        name: weight.detach().to(model.dtype if weight in rounded else weight.dtype, copy=True)
        for name, weight in model.trainable().items()
    }
