"""Two rules that end a run early, on any logged metric."""

import re
from argparse import ArgumentTypeError
from argparse import Namespace as Args
from statistics import fmean
from typing import Any

from .errors import UserError

THRESHOLD = re.compile(r"(\w+)([<>]=)([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")


def threshold(text: str) -> str:
    if not THRESHOLD.fullmatch(text := text.replace(" ", "")):
        raise ArgumentTypeError("write it as 'chosen_win>=0.85' or 'loss<=0.1', in quotes")
    return text


def goal(text: str) -> str:
    if not re.fullmatch(r"\w+:(min|max)", text):
        raise ArgumentTypeError("write it as eval_loss:min or reward:max")
    return text


class Stopping:
    def __init__(self, args: Args) -> None:
        self.args = args
        rules = filter(None, (args.stop_at, args.early_stop))
        self.names = {re.split(r"\W", rule)[0] for rule in rules}
        # All that a checkpoint must hold. `reason` is set once the run should stop.
        self.state: dict[str, Any] = {"window": [], "best": None, "misses": 0, "reason": None}

    def check(self, logged: list[str]) -> None:
        for name in self.names - set(logged):
            raise UserError(f"cannot stop on {name}; this run logs {', '.join(logged)}")

    def update(self, metrics: dict[str, float]) -> bool:
        """Take in one step's metrics. True if these weights are the best so far."""
        args, state = self.args, self.state
        seen = {name: value for name, value in metrics.items() if name.startswith("eval_")}
        # One step's value is too noisy to act on, so training metrics count once per window.
        state["window"].append({name: metrics[name] for name in self.names & set(metrics)})
        if len(state["window"]) == args.stop_window:
            for name in (name for name in self.names if not name.startswith("eval_")):
                seen[name] = fmean(step[name] for step in state["window"])
            state["window"] = []

        if rule := THRESHOLD.fullmatch(args.stop_at or ""):
            name, sign, limit = rule[1], 1 if rule[2] == ">=" else -1, float(rule[3])
            if name in seen and sign * seen[name] >= sign * limit:
                state["reason"] = f"{name} reached {seen[name]:.4g}"

        name, _, direction = (args.early_stop or "").partition(":")
        if name not in seen:
            return False
        sign = 1 if direction == "max" else -1
        if state["best"] is None or sign * (seen[name] - state["best"]) > args.min_delta:
            state.update(best=seen[name], best_step=metrics["step"], misses=0)
            return True
        state["misses"] += 1
        if state["misses"] >= args.patience:
            state["reason"] = f"{name} has not beaten {state['best']:.4g} in {args.patience} tries"
        return False
