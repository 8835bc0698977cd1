"""Rewards for train_ppo.py. `row` is the prompt's whole row, which may hold an answer to check."""

import re
from typing import Any


def personal(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """1 if the reply speaks to its reader, and otherwise 0."""
    return float(bool(re.search(r"\byour?\b", completion, re.IGNORECASE)))


def arithmetic(prompt: str, completion: str, row: dict[str, Any]) -> dict[str, float]:
    """1 if the reply's last number is the row's answer, plus 0.2 for any reply that ends."""
    numbers = re.findall(r"-?\d+", completion)
    is_correct = numbers[-1:] == [str(row["answer"])]
    return {"correct": float(is_correct), "finished": 0.0 if row["truncated"] else 0.2}
