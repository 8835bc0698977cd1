"""Checkpoints: whole tensors in safetensors files, so that any number of ranks can resume.

checkpoints/step-00000100/  state.json, and one file for each group of tensors
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from . import ranks
from .errors import UserError, blame
from .folder import staged

FORMAT = 1
KEEP = 3
Tensors = Mapping[str, Tensor]


def on_first_rank(tensors: Tensors) -> dict[str, Tensor]:
    """The whole tensors, one at a time, into rank 0's main memory. Every rank must call it."""
    whole = ((name, ranks.whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in whole if ranks.rank() == 0}


@torch.no_grad()
def put(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


def moments(optimizer: torch.optim.Optimizer, weights: Tensors) -> dict[str, dict[str, Tensor]]:
    """AdamW's state, made first if no step has made it yet."""
    for weight in weights.values():
        if not optimizer.state[weight]:
            step = torch.zeros((), device=weight.device)
            zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": step} | zeros
    return {
        f"adam_{kind}": {name: optimizer.state[weight][kind] for name, weight in weights.items()}
        for kind in ("step", "exp_avg", "exp_avg_sq")
    }


def saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoints/step-*"))


def save(folder: Path, state: dict[str, Any], groups: Mapping[str, Tensors]) -> None:
    """A checkpoint appears in one rename, when it is whole. Only then do older ones go."""
    first, name = ranks.rank() == 0, f"step-{state['step']:08}"
    with staged(folder / "checkpoints") if first else nullcontext(folder) as scratch:
        if first:
            (scratch / name).mkdir()
            (scratch / name / "state.json").write_text(json.dumps({"format": FORMAT} | state))
        for group, tensors in groups.items():
            if whole := on_first_rank(tensors):
                save_file(whole, scratch / name / f"{group}.safetensors")
            ranks.wait()
    for old in saved(folder)[:-KEEP] if first else []:
        shutil.rmtree(old.rename(old.with_name(".partial")))  # never half a checkpoint by name
    ranks.wait()


def latest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    found = saved(folder)[-1:]
    if len({tuple(path.name for path in theirs) for theirs in ranks.gather(found)}) > 1:
        raise UserError(f"the ranks see different checkpoints; put {folder} on shared storage")
    if not found:
        return None
    with blame(f"{found[0]} is damaged; delete it to use the one before", ValueError, OSError):
        state = json.loads((found[0] / "state.json").read_text())
    if state["format"] > FORMAT:
        raise UserError(f"{found[0]} is from a newer plaintune; upgrade to resume it")
    return found[0], state


def restore(path: Path, groups: Mapping[str, Tensors]) -> None:
    """Fill the tensors in place."""
    for group, tensors in groups.items():
        with blame(f"{path} is damaged; delete it to use the one before", Exception):
            if tensors:
                with safe_open(path / f"{group}.safetensors", "pt") as file:
                    for name, tensor in tensors.items():
                        put(tensor, file.get_tensor(name))
