import asyncio
import random

import numpy as np
import torch


def vowels(prompt, completion, row):
    return sum(letter in "aeiou" for letter in completion) / 4


def noisy(prompt, completion, row):
    return len(completion) + len(row["hint"]) + random.random()


def raises(prompt, completion, row):
    return 1 / (prompt != "Mud?")


def infinite(prompt, completion, row):
    return float("inf") if prompt == "Mud?" else 0.0


def tied(prompt, completion, row):
    return np.True_


async def judged(prompt, completion, row, waiting=[]):  # noqa: B006
    """Returns only once a second call has begun, so it needs them to be concurrent."""
    waiting.append(prompt)
    async with asyncio.timeout(5):
        while len(waiting) < 2:
            await asyncio.sleep(0)
    return {"size": torch.tensor(len(completion)), "cut": -1.5 * row["truncated"]}
