"""The output folder: choosing one that loses nothing, and run.json, which says what it holds."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from .. import ranks
from ..config import OptimizerConfig
from ..errors import UserError, error_context
from .settings import CostConfig, OutputConfig, StoppingConfig, TrainConfig

Record = dict[str, Any]  # run.json: options, versions, counts, digests, and more as it goes

# What a resumed run may change. The data is compared by its tokens, and not by its file names.
CHANGES_THE_RESULT = {"epochs", "max_steps", "merge"} | {
    f.name for f in fields(OptimizerConfig) + fields(StoppingConfig)
}
CHANGEABLE = CHANGES_THE_RESULT | {f.name for f in fields(CostConfig)} | {
    "eval_every", "save_every", "report_to", "attention", "sample_batch",
    "data", "eval_data", "columns", "chat_template",
}  # fmt: skip
NOT_INHERITED = {"output_dir", "resume", "dry_run", "trust_remote_code"}
# What a run leaves if it fails before its first checkpoint. Another may start over it.
LOGS = {"run.json", "metrics.jsonl", "samples.jsonl", "tensorboard", "wandb", ".lock", ".partial"}
OUTPUTS = (
    "metrics.jsonl",
    "checkpoints",
    "*config.json",
    "*.safetensors",
    "tokenizer*",
    "ema",
    "adapter",
)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def to_config(kind: Any, options: dict[str, Any]) -> Any:
    return kind(**{f.name: options[f.name] for f in fields(kind) if f.name in options})


def upgraded(record: Record) -> Record:
    """A record from release 0.1, with the settings that its run had but did not write down."""
    if not record or "plaintune" in record["versions"]:
        return record
    options = record["options"]
    options["columns"] = [f"{old}={new}" for old, new in options["columns"].items()]
    options["eval_data"] = options["eval_data"] or []
    if "reward" in options:
        options["reward"] = [options["reward"]]
    options["lora_targets"] = options["lora_targets"] or []
    if "lambda_mse" in options:  # FTPO
        options["lora_targets"] = options["lora_targets"] or ["all-linear", "lm_head"]
        options["balance_chosen"] = options["head_lr_scale"] = 0.0
    options["train_stop_tokens"] = False
    record["versions"]["plaintune"] = "0.1.0"
    return record


def read(folder: Path) -> Record:
    path = folder / "run.json"
    with error_context(f"{path} is damaged", ValueError, KeyError, TypeError):
        return upgraded(json.loads(path.read_bytes())) if path.exists() else {}


def write(folder: Path, record: Record) -> None:
    if ranks.rank() == 0:
        with staged(folder) as scratch:
            (scratch / "run.json").write_text(json.dumps(record, indent=2) + "\n")


def holds_work(folder: Path) -> bool:
    """Whether it has anything but the logs of a run that left nothing to resume."""
    harmless = LOGS if (folder / "run.json").exists() else {".lock"}
    return any(
        path.name not in harmless and (path.is_file() or any(path.iterdir()))
        for path in folder.glob("*")
    )


def stored_options(typed: dict[str, Any], script: str) -> dict[str, Any]:
    """Under --resume, the options that the run has had so far."""
    if not typed.get("resume"):
        return {}
    if "output_dir" not in typed:
        raise UserError("--resume needs --output-dir, to know which run to continue")
    if "model" in typed and not holds_work(typed["output_dir"]):
        return {}
    options = read(typed["output_dir"]).get("options", {})
    if options.get("script", script) != script:
        raise UserError(f"cannot resume: {typed['output_dir']} is a run of {options['script']}.py")
    if "epochs" in typed:  # which it would overrule
        options.pop("max_steps", None)
    return {name: value for name, value in options.items() if name not in NOT_INHERITED}


def changed_options(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """Each option's old and new value. Refuses any that would make it a different run."""
    names = (old.keys() & new.keys()) - NOT_INHERITED
    changes = {name: [old[name], new[name]] for name in sorted(names) if old[name] != new[name]}
    for name, (before, now) in changes.items():
        if name not in CHANGEABLE:
            raise UserError(f"cannot resume: {as_flag(name)} was {before} and is now {now}")
    return changes


def dated_folder(prefix: str, started: str) -> Path:
    """A new name under runs/. Its end is random, so ranks must agree on one."""
    time = datetime.fromisoformat(started)
    return Path("runs", f"{prefix}-{time:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}")


def choose(config: TrainConfig) -> Path:
    """The run's folder, checked before any time is spent."""
    default = dated_folder(config.script.removeprefix("train_"), config.started)
    folder = ranks.gather(config.output_dir or default)[0]
    if config.dry_run:
        return folder
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    with error_context(f"cannot write to {folder}", OSError):
        tempfile.TemporaryFile(dir=nearest).close()
    if ranks.rank() == 0 and folder.exists():
        claim(folder, config).release()
    ranks.wait()
    return folder


def claim(folder: Path, config: OutputConfig) -> BaseFileLock:
    """Become the folder's one writer. The lock ends with the process, however that ends."""
    if not (folder / "run.json").exists() and any(any(folder.glob(name)) for name in OUTPUTS):
        raise UserError(f"{folder} holds files that no run here wrote; pass another --output-dir")
    if holds_work(folder) and not config.resume:
        raise UserError(f"{folder} is not empty; pass --resume or another --output-dir")
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing to {folder}; pass another --output-dir") from None
    return lock


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose contents move into `folder` once all of them are on the disk."""
    scratch = folder / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with error_context(f"cannot write to {folder}", Exception):
            scratch.mkdir(parents=True)
            yield scratch
            for path in scratch.rglob("*"):
                if path.is_file():  # safetensors leaves its files readable by their owner alone
                    path.chmod(scratch.stat().st_mode & 0o666)
                sync(path)
            # A loader looks for the config first, so it moves last.
            for path in sorted(scratch.iterdir(), key=lambda path: "config" in path.name):
                if path.is_dir():
                    shutil.rmtree(folder / path.name, ignore_errors=True)
                path.replace(folder / path.name)
            sync(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
