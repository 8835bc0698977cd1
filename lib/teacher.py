"""The reference model: a frozen copy of the policy, whose weights may follow it."""

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from . import ranks
from .batching import Batch, concat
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
        # Under FSDP a pass needs every rank, so one rank cannot skip it.
        self.remembers = config.teacher == "fixed" and not model.plan.shard
        self.scores: dict[int, float] = {}  # by each sequence's key; the same on every rank
        self.new_scores: list[tuple[list[int], Tensor]] = []  # this rank's, since they were shared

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

    @torch.no_grad()
    def sequence_logp(self, batch: Batch) -> Tensor:  # (sequences,)
        """A fixed teacher's scores never change, so later epochs and validations look them up."""
        keys = [sequence.key() for example in batch.examples for sequence in example.sequences]
        if self.remembers and all(key in self.scores for key in keys):
            return concat([[self.scores[key] for key in keys]], np.float32)
        logp = batch.sum_per_sequence(self.model.logp(batch))
        if self.remembers:
            self.new_scores.append((keys, logp))
        return logp

    def share_scores(self) -> None:
        """In the next epoch, a sequence may go to another rank."""
        for keys, logp in ranks.gather_lists([(k, logp.tolist()) for k, logp in self.new_scores]):
            self.scores.update(zip(keys, logp, strict=True))
        self.new_scores.clear()

    def update(self, step: int) -> None:
        """Call it after the optimiser's step, counted from 0."""
        self.share_scores()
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
