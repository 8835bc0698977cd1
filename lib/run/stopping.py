"""Two rules that end a run early, on any logged metric."""

import re
from statistics import fmean
from typing import Any

from ..errors import UserError
from .settings import StoppingConfig

THRESHOLD = re.compile(r"\s*(\w+)\s*([<>]=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*")
GOAL = re.compile(r"(\w+):(min|max)")


def watched_metrics(config: StoppingConfig) -> set[str]:
    threshold, goal = (
        THRESHOLD.fullmatch(config.stop_at or ""),
        GOAL.fullmatch(config.early_stop or ""),
    )
    if config.stop_at and not threshold:
        raise UserError("write --stop-at as 'chosen_win>=0.85' or 'loss<=0.1', in quotes")
    if config.early_stop and not goal:
        raise UserError("write --early-stop as eval_loss:min or reward:max")
    return {rule[1] for rule in (threshold, goal) if rule}


class Stopping:
    def __init__(self, config: StoppingConfig) -> None:
        self.config, self.names = config, watched_metrics(config)
        # All that a checkpoint must hold. `reason` is set once the run should stop.
        self.state: dict[str, Any] = {"window": [], "best": None, "misses": 0, "reason": None}

    def resume(self, state: dict[str, Any], changed: set[str]) -> None:
        """Take over as much of a checkpoint's state as holds under the options that changed."""
        if "early_stop" not in changed:
            self.state = state
        if changed & {"stop_at", "patience", "min_delta", "stop_window"}:
            self.state.update(window=[], misses=0, reason=None)

    def window_means(self, metrics: dict[str, float]) -> dict[str, float]:
        """One step's value is too noisy to act on, so a training metric counts once a window."""
        window = self.state["window"]
        window.append({name: metrics[name] for name in self.names & metrics.keys()})
        if len(window) < self.config.stop_window:
            return {}
        self.state["window"] = []
        names = {name for step in window for name in step if not name.startswith("eval_")}
        return {name: fmean(step[name] for step in window if name in step) for name in names}

    def update(self, step: int, values: dict[str, float]) -> bool:
        """Take in window means, or a validation. True if these weights are the best so far."""
        config, state = self.config, self.state
        threshold = THRESHOLD.fullmatch(config.stop_at or "")
        if threshold and threshold[1] in values and step > 0:
            value, limit = values[threshold[1]], float(threshold[3])
            if value >= limit if threshold[2] == ">=" else value <= limit:
                state["reason"] = f"{threshold[1]} reached {value:.4g}"

        name, _, direction = (config.early_stop or "").partition(":")
        if name not in values:
            return False
        sign = 1 if direction == "max" else -1
        if state["best"] is None or sign * (values[name] - state["best"]) > config.min_delta:
            state.update(best=values[name], best_step=step, misses=0)
            return True
        state["misses"] += 1
        if state["misses"] >= config.patience:
            state["reason"] = (
                f"{name} has not beaten {state['best']:.4g} in {config.patience} tries"
            )
        return False
