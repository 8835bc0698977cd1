"""The user's reward function: function(prompt, completion, row) -> a number, or a dict of them."""

import asyncio
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import ranks
from ..data import Example
from ..errors import OnEveryRank, UserError, error_context

Parts = dict[str, float]  # a plain number is the one part "reward"; named parts add up to that


class Reward:
    def __init__(self, spec: str) -> None:
        path, _, name = spec.rpartition(":")
        if not Path(path).is_file():
            raise UserError(f"--reward takes FILE.py:FUNCTION, and there is no file {path or name}")
        sys.path.append(str(Path(path).resolve().parent))  # it may import its neighbours
        with error_context(f"cannot run {path}", Exception):
            self.function: Any = runpy.run_path(path).get(name)
        if not callable(self.function):
            raise UserError(f"{path} has no function {name}")
        self.loop = asyncio.new_event_loop()  # one for the run, since a judge's client stays on it

    def __call__(self, samples: Sequence[tuple[Example, str, bool]]) -> list[Parts]:
        """Score each (prompt, reply, whether it was cut). Every rank does some, and gets all."""
        results = ranks.divide(lambda mine: self.loop.run_until_complete(self.score(mine)), samples)
        for (prompt, reply, _), result in zip(samples, results, strict=True):
            if isinstance(result, str):  # a failure travels as text, so that all ranks stop
                details, _, cause = result.strip().rpartition("\n")
                if details:
                    ranks.say(details)
                raise OnEveryRank(f"{prompt.extra.where}: {cause}, on the reply {reply[:500]!r}")
        return results

    async def score(self, samples: Sequence[tuple[Example, str, bool]]) -> list[Any]:
        return await asyncio.gather(*(self.score_one(*sample) for sample in samples))

    async def score_one(self, prompt: Example, reply: str, truncated: bool) -> Parts | str:
        try:
            value = self.function(prompt.extra.text, reply, prompt.row | {"truncated": truncated})
            value = await value if inspect.isawaitable(value) else value
        except Exception as error:
            return f"{traceback.format_exc()}the reward raised {error!r}"
        named = value if isinstance(value, dict) else {}
        numbers = list(named.values()) or [value]
        if not all(map(is_number, numbers)):
            return f"the reward returned {str(value)[:60]!r}, not a finite number or a dict of them"
        parts = {f"reward_{name}": float(number) for name, number in named.items()}
        return {"reward": sum(map(float, numbers))} | parts


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False
