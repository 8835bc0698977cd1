"""A reward for train_ppo.py. `row` is the prompt's whole row, which may hold an answer to check."""

import re
from typing import Any


def personal(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """1 if the reply speaks to its reader, and otherwise 0."""
    return float(bool(re.search(r"\byour?\b", completion, re.IGNORECASE)))
