"""The user's reward function, called as function(prompt, completion, row)."""

import math
import runpy
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path

from . import ranks
from .errors import UserError, blame
from .examples import Prompt


def load(spec: str) -> Callable[..., float]:
    path, _, name = spec.rpartition(":")
    if not Path(path).is_file():
        raise UserError(f"--reward takes FILE.py:FUNCTION, and there is no file {path or name}")
    sys.path.append(str(Path(path).resolve().parent))  # it may import its neighbours
    with blame(f"cannot run {path}", Exception):
        function = runpy.run_path(path).get(name)
    if not callable(function):
        raise UserError(f"{path} has no function {name}")
    return function


def score(function: Callable[..., float], samples: Sequence[tuple[Prompt, str]]) -> list[float]:
    """Each rank scores some. A failure travels as its message, so that all of them stop."""

    def one(prompt: Prompt, completion: str) -> float | str:
        try:
            value = function(prompt.text, completion, prompt.row)
        except Exception as error:
            return f"{prompt.where}: the reward raised {error!r}"
        if not isinstance(value, Real) or not math.isfinite(value):
            return f"{prompt.where}: the reward returned {value!r:.60}, not a finite number"
        return float(value)

    results = ranks.share(lambda some: [one(*sample) for sample in some], samples)
    for failure in (result for result in results if isinstance(result, str)):
        raise UserError(failure)
    return [float(result) for result in results]
