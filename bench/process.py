"""Run a script under watch.py, and return what that saw."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants

ROOT = Path(__file__).parent.parent


def watched(*command: Any, stdin: str = "", **environment: str) -> dict[str, Any]:
    """Its `seconds`, `peak` bytes and `work`, and the `times` of its updates, from its start."""
    with tempfile.NamedTemporaryFile("r") as report:
        arguments = [sys.executable, *map(str, (ROOT / "bench/watch.py", report.name, *command))]
        variables = os.environ | environment
        began = time.perf_counter()
        done = subprocess.run(arguments, input=stdin, capture_output=True, text=True, env=variables)
        seconds = time.perf_counter() - began
        if done.returncode:
            raise RuntimeError((done.stderr.strip() or "killed").splitlines()[-1])
        result = json.load(report)
    return result | {"seconds": seconds, "times": [moment - began for moment in result["times"]]}


def cache_in(folder: Path) -> dict[str, str]:
    """An environment in which a corpus is tokenised anew, but no model is downloaded again."""
    return {"XDG_CACHE_HOME": str(folder), "HF_HOME": constants.HF_HOME}
