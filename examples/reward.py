"""A reward for train_ppo.py. `row` is the prompt's whole row, which may hold an answer to check."""

from typing import Any


def brief(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """1 for a finished sentence of 5 to 20 words, and otherwise 0."""
    return float(5 <= len(completion.split()) <= 20 and completion.rstrip().endswith("."))
