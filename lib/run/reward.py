"""The user's reward function: function(prompt, completion, row) -> a number, or a dict of them."""

import asyncio
import inspect
import math
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from .. import ranks
from ..data import Example
from ..errors import UserError, error_context
from ..sampling import Reply
from .metrics import OnEveryRank

Parts = dict[str, float]  # a plain number is the one part "reward"; named parts add up to that


class Reward:
    def __init__(self, spec: str, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        path, _, name = spec.rpartition(":")
        if not Path(path).is_file():
            raise UserError(f"--reward takes FILE.py:FUNCTION, and there is no file {path or name}")
        sys.path.append(str(Path(path).resolve().parent))  # it may import its neighbours
        with error_context(f"cannot run {path}", Exception):
            self.function: Any = runpy.run_path(path).get(name)
        if not callable(self.function):
            raise UserError(f"{path} has no function {name}")
        self.loop = asyncio.new_event_loop()  # one for the run, since a judge's client stays on it

    def __call__(self, prompts: list[Example], replies: list[Reply]) -> list[Parts]:
        """Each rank scores some, concurrently if the function is async, and gets all."""
        samples = list(zip(prompts, replies, strict=True))
        tasks = [self.loop.create_task(self.score(*sample)) for sample in ranks.my_slice(samples)]
        results = ranks.gather_lists([self.loop.run_until_complete(task) for task in tasks])
        for (prompt, reply), result in zip(samples, results, strict=True):
            if isinstance(result, str):  # a failure travels as text, so that all ranks stop
                details, _, cause = result.rpartition("\n")
                ranks.say(details)
                text = reply.text(self.tokenizer)[:500]
                raise OnEveryRank(f"{prompt.extra.where}: {cause}, on the reply {text!r}")
        return results

    async def score(self, prompt: Example, reply: Reply) -> Any:
        row = prompt.row | {"truncated": reply.truncated}
        try:
            value = self.function(prompt.extra.text, reply.text(self.tokenizer), row)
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
