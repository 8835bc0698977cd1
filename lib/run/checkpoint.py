"""Checkpoints: whole tensors in safetensors files, so that any number of ranks can resume.

checkpoints/step-00000100/ holds state.json, and a file for each group of tensors.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import load, ranks
from ..config import LoraConfig
from ..errors import UserError, error_context
from . import export, folder

FORMAT = 2
KEEP = 3
Tensors = Mapping[str, Tensor]


def on_first_rank(tensors: Tensors) -> dict[str, Tensor]:
    """The whole tensors, in rank 0's main memory. If they are sharded, every rank must call it."""
    whole = ((name, ranks.full_tensor(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in whole if ranks.rank() == 0}


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def saved(output_dir: Path) -> list[Path]:
    return sorted(output_dir.glob("checkpoints/step-*"))


def save(output_dir: Path, state: dict[str, Any], groups: Mapping[str, Tensors]) -> None:
    """A checkpoint appears in one rename, when it is whole. Only then do older ones go."""
    is_writer = ranks.rank() == 0
    with folder.staged(output_dir / "checkpoints") if is_writer else nullcontext(Path()) as scratch:
        path, checksums = scratch / f"step-{state['step']:08}", {}
        for group, tensors in groups.items():
            if whole := on_first_rank(tensors):
                if group == "weights" and not all(w.isfinite().all() for w in whole.values()):
                    raise UserError("the weights are not finite; lower --lr")
                path.mkdir(exist_ok=True)
                save_file(whole, path / f"{group}.safetensors")
                checksums[group] = checksum(path / f"{group}.safetensors")
        if is_writer:
            state = state | {"format": FORMAT, "checksums": checksums}
            (path / "state.json").write_text(json.dumps(state))
    if is_writer:
        for old in saved(output_dir)[:-KEEP]:
            shutil.rmtree(old.rename(old.with_name(".partial")))  # never half a checkpoint by name


class Checkpoint:
    """One to read, of any format so far."""

    def __init__(self, path: Path) -> None:
        self.path, self.damaged = path, f"{path} is damaged; delete it to use the one before"
        with error_context(self.damaged, ValueError, OSError, KeyError):
            self.state = json.loads((path / "state.json").read_bytes())
            self.format = self.state["format"]
        if self.format > FORMAT:
            raise UserError(f"{path} is from a newer plaintune; upgrade to use it")
        self.record = folder.upgraded(self.state["run"])
        self.groups = {group: group for group in self.state.get("checksums", {})}  # -> file name
        if self.format == 1:  # it had no checksums, and only AdamW
            names = [file.stem for file in path.glob("*.safetensors")]
            self.groups = {name.replace("adam_", "optimizer."): name for name in names}

    def read(self, group: str) -> dict[str, Tensor]:
        """The tensors, by stored_name()."""
        with error_context(self.damaged, Exception):
            path = self.path / f"{self.groups[group]}.safetensors"
            if self.format > 1 and checksum(path) != self.state["checksums"][group]:
                raise UserError(f"{path.name} has changed since it was written")
            return {stored_name(name): tensor for name, tensor in load_file(path).items()}

    @torch.no_grad()
    def restore(self, group: str, tensors: Tensors) -> None:
        """Fill the tensors in place."""
        stored = self.read(group)
        if odd := stored.keys() ^ set(map(stored_name, tensors)):
            raise UserError(f"{self.path} does not match the model's weights, as at {min(odd)}")
        for name, tensor in tensors.items():
            tensor.copy_(sharded_like(tensor, stored[stored_name(name)]))

    def restore_optimizer(self, name: str, optimizer: Any, weights: Tensors) -> None:
        """Its state only. Its rates and other settings stay as the script gave them."""
        keys = [group.partition(".")[2] for group in self.groups if group.startswith(f"{name}.")]
        stored = {key: self.read(f"{name}.{key}") for key in keys}
        names = {weight: stored_name(weight_name) for weight_name, weight in weights.items()}
        numbers = self.state.get("numbers", {}).get(name, [])
        state: dict[int, dict[str, Any]] = {}
        for index, weight in enumerate(w for g in optimizer.param_groups for w in g["params"]):
            for key, tensors in stored.items():
                if (value := tensors.get(names.get(weight, ""))) is not None:
                    own = value.item() if key in numbers else sharded_like(weight, value.clone())
                    state.setdefault(index, {})[key] = own
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def stored_name(name: str) -> str:
    """Format 1 held some multimodal models' text model alone, without this part of the name."""
    return name.replace("language_model.", "")


def sharded_like(weight: Tensor, whole: Tensor) -> Tensor:
    if isinstance(weight, DTensor) and weight.shape == whole.shape:
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
    return whole


def optimizer_state(optimizer: Any, weights: Tensors) -> tuple[dict[str, Any], list[str]]:
    """A group of tensors for each kind of state, and the kinds that were plain numbers."""
    groups: dict[str, dict[str, Tensor]] = {}
    numbers = set()
    for name, weight in weights.items():
        for key, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, int | float):
                numbers.add(key)
                value = torch.tensor(
                    value, dtype=torch.int64 if type(value) is int else torch.double
                )
            if value is not None:
                groups.setdefault(key, {})[name] = value
    return groups, sorted(numbers)


def latest(output_dir: Path) -> Checkpoint | None:
    found = saved(output_dir)[-1:]
    if len({tuple(path.name for path in theirs) for theirs in ranks.gather(found)}) > 1:
        raise UserError(f"the ranks see different checkpoints; put {output_dir} on shared storage")
    return Checkpoint(found[0]) if found else None


def save_model(path: Path, weights: Tensors, config: LoraConfig, record: folder.Record) -> None:
    """`weights` are named as in a Model. Its value head is no part of the saved model."""
    own = {k.removeprefix("model."): w for k, w in weights.items() if k.startswith("model.")}
    export.save(path, own, config, record.get("stops", []), record.get("chat_template"))


def as_model(name: str, trust_remote_code: bool) -> str:
    """For a checkpoint or an unfinished run, a model's folder, saved beside the checkpoint once.

    Later checkpoints do not displace it, so runs and adapters that build on it keep working.
    """
    path = Path(name)
    if saved(path) and not folder.read(path).get("finished"):
        path = saved(path)[-1]
    if not (path / "state.json").exists() or (path / "config.json").exists():
        return name
    path = path.resolve()
    destination = path.with_name(f"model-of-{path.name}-{checksum(path / 'state.json')[:8]}")
    if not destination.exists():
        ranks.say(f"saving the model of {path} in {destination}")
        checkpoint = Checkpoint(path)
        config = folder.to_config(LoraConfig, checkpoint.record["options"])
        config = replace(config, trust_remote_code=trust_remote_code)
        record = checkpoint.record
        if checkpoint.format == 1 and (template := record["options"]["chat_template"]):
            record["chat_template"] = load.tokenizer(
                config.model, chat_template=template
            ).chat_template
        checkpoint.read("weights")  # checks them
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            save_model(
                Path(scratch, "model"), load_file(path / "weights.safetensors"), config, record
            )
            with suppress(OSError):  # another node got there first
                Path(scratch, "model").rename(destination)
    return str(destination)


def as_second_model(name: str, flag: str, tokenizer: Any, trust_remote_code: bool) -> str:
    """as_model, for one that will be given the token ids of --model's `tokenizer`."""
    name = as_model(name, trust_remote_code)
    own = load.tokenizer(name, trust_remote_code=trust_remote_code)
    if own.get_vocab() != tokenizer.get_vocab():
        raise UserError(f"{flag} must have the same vocabulary as --model")
    return name
