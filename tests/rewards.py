import random


def vowels(prompt, completion, row):
    return sum(letter in "aeiou" for letter in completion) / 4


def noisy(prompt, completion, row):
    return len(completion) + len(row["hint"]) + random.random()


def raises(prompt, completion, row):
    return 1 / (prompt != "Mud?")


def infinite(prompt, completion, row):
    return float("inf") if prompt == "Mud?" else 0.0
