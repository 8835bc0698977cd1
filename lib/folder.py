"""The output folder: choosing one that loses nothing, and run.json, which says what it holds."""

import json
import os
import shutil
import tempfile
from argparse import Namespace as Args
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import ranks
from .errors import UserError, blame

# These may change when a run resumes. The data is compared by its tokens, not its file names.
FREE = {
    "micro_tokens", "gradient_checkpointing", "compile", "shard", "sample_batch", "output_dir",
    "save_every", "resume", "report_to", "trust_remote_code", "started", "data",
    "eval_data", "columns", "chat_template",
}  # fmt: skip
OUTPUTS = ("metrics.jsonl", "checkpoints", "*config.json", "*.safetensors", "tokenizer*")


def read(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    with blame(f"{path} is damaged", ValueError):
        return json.loads(path.read_text()) if path.exists() else {}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose contents move into `folder` once all of them are on the disk."""
    scratch = folder / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with blame(f"cannot write to {folder}", Exception):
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


def write(folder: Path, record: dict[str, Any]) -> None:
    if ranks.rank() == 0:
        with staged(folder) as scratch:
            (scratch / "run.json").write_text(json.dumps(record, indent=2) + "\n")


def choose(args: Args, script: str) -> None:
    """Settle args.output_dir, and check it before any time is spent. Nothing is written yet."""
    args.script = script
    if args.resume and not args.output_dir:
        raise UserError("--resume needs --output-dir, to know which run to continue")
    name = f"{script.removeprefix('train_')}-{args.started:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    folder = args.output_dir = ranks.gather(args.output_dir or Path("runs", name))[0]
    if args.dry_run:
        return
    if not args.resume and any(folder.glob("*")):
        raise UserError(f"{folder} is not empty; pass --resume or another --output-dir")
    if earlier := read(folder).get("options"):
        args.started = datetime.fromisoformat(earlier["started"])
    elif any(any(folder.glob(pattern)) for pattern in (*OUTPUTS, "run.json", "ema", "adapter")):
        raise UserError(f"{folder} holds files that no run here wrote; pass another --output-dir")
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    with blame(f"cannot write to {folder}", OSError):
        ranks.wait()  # for the others to have looked
        tempfile.TemporaryFile(dir=nearest).close()


def describe(args: Args, counts: dict[str, Any], **digests: str) -> dict[str, Any]:
    return {
        "options": json.loads(json.dumps(vars(args), default=str)),
        "versions": {name: version(name) for name in ("torch", "transformers", "peft")},
        "ranks": ranks.size(),
        "counts": counts,
        "digests": digests,
    }


def require_same(old: dict[str, Any], new: dict[str, Any]) -> None:
    watched = any(new["options"][rule] for rule in ("stop_at", "early_stop"))
    for name, value in new["options"].items():
        before = old["options"].get(name, value)
        if before != value and name not in FREE and (watched or name != "eval_every"):
            flag = "the script" if name == "script" else "--" + name.replace("_", "-")
            raise UserError(f"cannot resume: {flag} was {before} and is now {value}")
    for name, digest in new["digests"].items():
        if old["digests"][name] != digest:
            raise UserError(f"cannot resume: the {name} is not what this run began with")
