"""The command line: the flags that the scripts share, and their checks."""

import argparse
import math
from argparse import Namespace as Args
from collections.abc import Callable
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch

from . import folder, load, ranks, schedules, stopping
from .errors import UserError, blame


def number(kind: type, wanted: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (math.isfinite(value) and fits(value)):
            raise argparse.ArgumentTypeError(f"{text} is not {wanted}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in "invalid int value"
    return parse


count = number(int, "1 or more", lambda x: x >= 1)
natural = number(int, "0 or more", lambda x: x >= 0)
positive = number(float, "above 0", lambda x: x > 0)
amount = number(float, "0 or more", lambda x: x >= 0)
fraction = number(float, "between 0 and 1", lambda x: 0 <= x <= 1)


def add_flag(group: Any, flag: str, kind: Any, default: Any, text: str, **more: Any) -> None:
    """`kind` is bool for a switch, a tuple of choices, or a function that parses the value."""
    if kind is bool:
        more["action"] = "store_true"
    elif isinstance(kind, tuple):
        more["choices"] = kind
    else:
        name = {"int": "N", "float": "X", "Path": "PATH"}.get(kind.__name__, "NAME")
        more = {"type": kind, "metavar": name} | more
    shown = "" if default is None or kind is bool else " (default: %(default)s)"
    group.add_argument(flag, default=default, help=text + shown, **more)


class Parser(argparse.ArgumentParser):
    def __init__(self, doc: str | None) -> None:
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30)
        usage = "%(prog)s --model NAME --data FILE [options]"
        super().__init__(usage=usage, description=doc, formatter_class=layout, allow_abbrev=False)

    def group(self, title: str) -> Callable[..., None]:
        return partial(add_flag, self.add_argument_group(title))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def input_flags(parser: Parser) -> Callable[..., None]:
    add = parser.group("model")
    add("--model", str, None, "a Hub id, a model's folder or an adapter's", required=True)
    add("--dtype", ("auto", "float32", "bfloat16"), "auto", "the precision of the arithmetic")
    add("--trust-remote-code", bool, False, "let the model's own Python files run")
    add("--chat-template", Path, None, "a Jinja file to use in place of the model's template")
    add = parser.group("data")
    many = {"nargs": "+", "action": "extend"}
    add("--data", str, None, "files, or Hub datasets as OWNER/NAME:SPLIT", required=True, **many)
    add("--columns", str, None, "rename fields, as in question=prompt", metavar="OLD=NEW", **many)
    add("--max-length", count, None, "tokens in a sequence (default: 2048, or the model's limit)")
    add("--raw", bool, False, "take string prompts as they stand, with no chat template")
    add("--seed", natural, 0, "decides the order, the split, new weights and samples")
    return add


def training_flags(parser: Parser, lr: tuple[float, float] | str, batch_size: int = 16) -> None:
    """`lr` is (default * the model's width, default under LoRA), or words for the script's own."""
    add = input_flags(parser)
    add("--eval-data", str, None, "files to validate on", nargs="+", action="extend")
    add("--eval-fraction", fraction, 0.0, "or hold out this share of --data")
    add("--dry-run", bool, False, "show what would be trained, and load no weights")

    add = parser.group("LoRA")
    add("--lora", bool, False, "train an adapter, or continue the one in --model")
    add("--lora-r", count, 64, "its rank")
    add("--lora-alpha", count, 128, "its output is scaled by alpha / rank")
    add("--lora-targets", str, None, "layers to adapt (default: all-linear)", nargs="+")
    add("--lora-last-layers", count, None, "adapt only the last N blocks")
    add("--merge", bool, False, "save whole weights, with the adapter folded in")

    add = parser.group("length")
    add("--epochs", positive, 1, "passes over the data")
    add("--max-steps", count, None, "take this many steps instead, repeating the data if need be")
    add("--batch-size", count, batch_size, "rows in a step, over all ranks")

    add = parser.group("optimiser (AdamW)")
    usual = (
        lr if isinstance(lr, str) else "{:g} / the model's width, or {:g} with --lora".format(*lr)
    )
    parser.set_defaults(default_lr=lr)
    add("--lr", amount, None, f"the peak learning rate (default: {usual})")
    add("--weight-decay", amount, 0.0, "decoupled weight decay")
    add("--max-grad-norm", amount, 1.0, "clip the whole gradient to this norm; 0 is off")
    add("--agc", amount, 0.0, "clip each tensor's gradient to this share of its norm, often 0.01")
    add("--schedule", schedules.KINDS, "cosine", "how the rate moves after warm-up")
    add("--warmup-steps", natural, None, "(default: a tenth of the run, at most 1000)")
    add("--min-rate", fraction, 0.05, "the rate's floor, as a share of --lr")
    add("--cycle-length", count, 1000, "sgdr: steps in the first cycle")
    add("--t-mult", number(float, "1 or more", lambda x: x >= 1), 2.0, "sgdr: growth per cycle")

    add = parser.group("stopping")
    add("--stop-at", stopping.threshold, None, "as in 'chosen_win>=0.85'", metavar="RULE")
    add("--early-stop", stopping.goal, None, "as in eval_loss:min; keeps the best", metavar="GOAL")
    add("--patience", count, 10, "values in a row that may fail to beat the best")
    add("--min-delta", amount, 0.0, "by how much they must beat it")
    add("--stop-window", count, 10, "steps over which a training metric is averaged first")

    add = parser.group("cost (these never change the result)")
    add("--micro-tokens", count, None, "tokens in a forward pass (default: from the memory)")
    add("--gradient-checkpointing", bool, False, "recompute activations to save memory")
    add("--compile", ("auto", "on", "off"), "auto", "auto compiles if the run is long enough")
    add("--shard", bool, False, "split the model and optimiser over the ranks (FSDP2)")

    add = parser.group("output")
    add("--output-dir", Path, None, "(default: a new folder under runs/)")
    add("--eval-every", count, 100, "steps between validations; the last step has one too")
    add("--save-every", natural, None, "steps between checkpoints; 0 is off (default: 30 minutes)")
    add("--resume", bool, False, "continue from the last checkpoint in --output-dir, if any")
    add("--save-ema", bool, False, "also save the moving average of the weights, in ema/")
    add("--ema-decay", fraction, 0.999, "the average's decay per step")
    add("--report-to", ("tensorboard", "wandb"), None, "also log there", nargs="+")


def teacher_flags(parser: Parser, dynamic: bool = False) -> Callable[..., None]:
    def mode(text: str) -> str:
        if text == "dynamic" and not dynamic:
            parser.error("--teacher dynamic is the policy itself, which would cancel the reference")
        return text

    add = parser.group("teacher (the reference model)")
    modes = ("fixed", "ema", "snapshot") + ("dynamic",) * dynamic
    add("--teacher", mode, "fixed", "which weights it has", choices=modes, metavar=None)
    add("--snapshot-every", count, 100, "snapshot: steps between copies")
    return add


def sampling_flags(parser: Parser) -> Callable[..., None]:
    add = parser.group("sampling")
    add("--max-new-tokens", count, 128, "the longest reply")
    add("--temperature", amount, 1.0, "0 is greedy")
    add("--sample-batch", count, 64, "replies that a rank generates at once")
    return add


def native_dtype() -> str:
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(f) for f in ("avx512_bf16", "amx_bf16"))
    return "bfloat16" if native else "float32"


def parse(parser: Parser) -> Args:
    """Refuse what cannot work, fill in the defaults that depend on other flags, pick a folder."""
    args = parser.parse_args()
    if args.dtype == "auto":
        args.dtype = native_dtype()
    with blame("--columns takes OLD=NEW", ValueError):
        args.columns = dict(pair.split("=") for pair in args.columns or [])
    args.started = ranks.gather(datetime.now().replace(microsecond=0))[0]
    with ranks.one_first():
        config = load.config(args.model, args.trust_remote_code).get_text_config()
    limit, args.width = load.longest_sequence(config), config.hidden_size
    args.max_length = args.max_length or min(2048, limit or 2048)
    if not 2 <= args.max_length <= (limit or args.max_length):
        parser.error(f"--max-length must be from 2 to this model's limit, {limit}")
    if "output_dir" not in args:  # the miner trains nothing
        return args

    default_lr = vars(args).pop("default_lr")
    if args.lr is None and not isinstance(default_lr, str):
        full, adapter = default_lr
        args.lr = adapter if args.lora else full / args.width  # wider models need smaller steps
        args.lr *= 8 if getattr(args, "from_scratch", False) else 1
    for name in ("lora_r", "lora_alpha", "lora_targets", "lora_last_layers", "merge"):
        if not args.lora and getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs --lora")
    if args.eval_data and args.eval_fraction:
        parser.error("give --eval-data or --eval-fraction, not both")
    for rule in filter(None, (args.stop_at, args.early_stop)):
        if rule.startswith("eval_") and not (args.eval_data or args.eval_fraction):
            parser.error(f"stopping on {rule} needs --eval-data or --eval-fraction")
    args.report_to = args.report_to or []
    for package in args.report_to:
        if not find_spec(package):
            raise UserError(f"--report-to {package} needs `pip install {package}`")
    folder.choose(args, Path(parser.prog).stem)
    return args
