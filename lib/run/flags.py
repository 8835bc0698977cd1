"""From the command line to a Config: parse it, fill in what was not typed, and check it."""

import argparse
import shlex
import sys
from copy import copy
from dataclasses import fields, make_dataclass, replace
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast, get_args

import torch
from transformers import HfArgumentParser

from .. import load, ranks
from ..config import DataConfig, SamplingConfig, TemplateConfig
from ..errors import UserError
from . import checkpoint, folder, stopping
from .settings import TrainConfig

C = TypeVar("C", bound=TemplateConfig)


class Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def convert_arg_line_to_args(self, line: str) -> list[str]:  # of an @file
        return shlex.split(line, comments=True)


class Help(argparse.RawDescriptionHelpFormatter):
    def add_argument(self, action: argparse.Action) -> None:
        """Show a flag's spelling with hyphens, and its default."""
        action.option_strings = action.option_strings[-1:]
        if action.const is True or action.nargs == 0:  # a switch
            action.nargs = 0
        elif action.default not in (None, "", []) and "default" not in str(action.help):
            action.help = f"{action.help} (default: %(default)s)"
        super().add_argument(action)


def make_parser(kind: type, doc: str | None) -> Parser:
    """A group of flags for each class that the Config inherits."""
    flags, groups = {f.name: f for f in fields(kind) if f.metadata}, []
    for concern in [kind, *reversed(kind.__mro__[1:-1])]:
        names = vars(concern).get("__annotations__", {})
        own = [copy(flags.pop(name)) for name in names if name in flags]
        title = {"_argument_group_name": concern.__doc__}
        groups.append(make_dataclass("Flags", [(f.name, f.type, f) for f in own], namespace=title))
    return Parser(
        groups,
        usage="%(prog)s --model NAME [options] [@FILE of options]",
        description=doc,
        formatter_class=partial(Help, max_help_position=32),
        allow_abbrev=False,
        fromfile_prefix_chars="@",
    )


def typed_options(kind: type, doc: str | None, argv: list[str]) -> dict[str, Any]:
    blank = argparse.Namespace(**{f.name: None for f in fields(kind)})  # keeps the defaults out
    parsed = make_parser(kind, doc).parse_args(argv, blank)
    typed = {name: value for name, value in vars(parsed).items() if value is not None}
    for f in fields(kind):
        for option in (f.type, *get_args(f.type)):  # Count, or the Count in `Count | None`
            if f.name in typed and hasattr(option, "__metadata__"):
                wanted, fits = option.__metadata__
                if not fits(typed[f.name]):
                    raise UserError(f"{folder.as_flag(f.name)} {typed[f.name]} is not {wanted}")
    return typed


def native_dtype() -> str:
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(f) for f in ("avx512_bf16", "amx_bf16"))
    return "bfloat16" if native else "float32"


def parse(kind: type[C], doc: str | None = None, argv: list[str] | None = None) -> C:
    """The settings. A resumed run takes those that were not typed from its run.json."""
    program, *arguments = argv or sys.argv
    typed = typed_options(kind, doc, arguments)
    if typed.get("dtype") == "auto":
        del typed["dtype"]
    options = {"dtype": native_dtype(), "started": ranks.gather(f"{datetime.now():%F %T}")[0]}
    options |= folder.stored_options(typed, Path(program).stem) | typed
    options |= model_defaults(options)
    if issubclass(kind, SamplingConfig):
        options.setdefault("max_new_tokens", min(512, options["max_length"] // 2))
    config = folder.to_config(kind, options | {"script": Path(program).stem})

    if isinstance(config, DataConfig) and not config.data:
        raise UserError("--data is required (see --help)")
    if (config.load_in_4bit or load.is_4bit(config.model)) and not find_spec("bitsandbytes"):
        raise UserError("4-bit weights need `pip install bitsandbytes`")
    if isinstance(config, TrainConfig):
        check_lora(config, typed)
        check_training(config)
        return cast(C, replace(config, output_dir=folder.choose(config)))
    return config


def max_positions(text_config: Any) -> int | None:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, the frequencies follow the longest sequence in the batch, not each one's own.
        return rope["original_max_position_embeddings"]
    limit = getattr(text_config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def model_defaults(options: dict[str, Any]) -> dict[str, Any]:
    if not options.get("model"):
        raise UserError("--model is required (see --help)")
    trust = options.get("trust_remote_code", False)
    with ranks.one_first():
        name = checkpoint.as_model(options["model"], trust)
        text_config = load.config(name, trust_remote_code=trust).get_text_config()
    limit = max_positions(text_config)
    max_length = options.get("max_length", min(2048, limit or 2048))
    if not 2 <= max_length <= (limit or max_length):
        raise UserError(f"--max-length must be from 2 to this model's limit, {limit}")
    return {"model": name, "max_length": max_length, "width": text_config.hidden_size}


def check_lora(config: TrainConfig, typed: dict[str, Any]) -> None:
    adapter = load.adapter_config(config.model)
    for name in ("lora_r", "lora_alpha", "lora_targets", "lora_last_layers", "merge"):
        if typed.get(name) and not config.lora:
            raise UserError(f"{folder.as_flag(name)} needs --lora")
    if adapter:
        own = {"lora_r": adapter.get("r"), "lora_alpha": adapter.get("lora_alpha")}
        for name in typed.keys() & {"lora_r", "lora_alpha", "lora_targets", "lora_last_layers"}:
            if typed[name] != own.get(name):
                raise UserError(
                    f"--lora continues the adapter in {config.model}, whose rank and layers are "
                    f"fixed; drop {folder.as_flag(name)}, or start from a model saved with --merge"
                )
    if config.load_in_4bit or load.is_4bit(config.model):
        if not config.lora:
            raise UserError("4-bit weights cannot be trained themselves; add --lora")
        if config.shard:
            raise UserError("4-bit weights cannot be sharded; drop --shard")


def check_training(config: TrainConfig) -> None:
    if config.eval_data and config.eval_fraction:
        raise UserError("give --eval-data or --eval-fraction, not both")
    for name in stopping.watched_metrics(config):
        if name.startswith("eval_") and not (config.eval_data or config.eval_fraction):
            raise UserError(f"stopping on {name} needs --eval-data or --eval-fraction")
    for package in config.report_to:
        if not find_spec(package):
            raise UserError(f"--report-to {package} needs `pip install {package}`")
