"""Seeded property tests of the prefix tree, its masks, and the cutting of batches."""

import numpy as np
import pytest
import torch
from helpers import make_args
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoModelForCausalLM, Qwen3Config

from lib import attention, batches, budget, tree
from lib.layouts import Packed, Padded
from lib.tokens import Example, continued

CPU = torch.device("cpu")


def family(seed, longest=150):
    """Sequences that branch from one another at random points."""
    random = np.random.default_rng(seed)
    found = [random.integers(0, 3, 5)]
    for _ in range(random.integers(1, 12)):
        parent = found[random.integers(len(found))]
        tail = random.integers(0, 70000, random.integers(2, longest))
        found.append(np.r_[parent[: random.integers(len(parent) + 1)], tail])
    return [*found, found[-1], found[-1][:2]]


def allowed(row, window):
    """Straight from the definition: each token sees the earlier ones of its own sequences."""
    mask = np.eye(len(row.ids), dtype=bool)
    for path in row.paths:
        for i, q in enumerate(path):
            mask[q, path[max(0, i + 1 - (window or 10**6)) : i + 1]] = True
    return torch.tensor(mask)


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_prefix_once(seed):
    sequences = family(seed)
    row = tree.pack(sequences)
    for ids, path in zip(sequences, row.paths, strict=True):
        assert row.ids[path].tolist() == ids.tolist()
        assert row.depth[path].tolist() == list(range(len(ids)))
    prefixes = {ids[:n].tobytes() for ids in sequences for n in range(1, len(ids) + 1)}
    assert len(row.ids) == len(prefixes) == tree.size(sequences)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("window", [None, 7, 200])
def test_both_masks_are_the_ancestor_rule(seed, window, monkeypatch):
    monkeypatch.setattr(attention, "MANY_KEYS", 200)
    row = tree.pack(family(seed, 400), least=32 * (seed % 2), multiple=attention.TILE)
    size, expected = len(row.ids), allowed(row, window)
    q, (k, v) = torch.randn(1, 4, size, 16), torch.randn(2, 1, 2, size, 16)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, expected, enable_gqa=True)
    tiled = attention.attend_by_tile(q, k, v, attention.tiles(row, window, CPU), None)
    torch.testing.assert_close(tiled.transpose(1, 2), wanted)

    # The GPU's kernel skips unlisted tiles, and does not consult the rule in full ones.
    blocks = attention.block_mask(row, window, CPU)
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), wanted)
    by_tile = expected.view(-1, 128, size // 128, 128).transpose(1, 2).flatten(2)
    assert not (by_tile.any(2) & ~blocks.to_dense()[0, 0].bool()).any()
    for tile, count in enumerate(blocks.full_kv_num_blocks[0, 0]):
        assert by_tile[tile, blocks.full_kv_indices[0, 0, tile, :count]].all()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("layout", [Padded(CPU), Packed(CPU, None, flex=False)])
def test_micro_batches_hold_every_example_once_within_the_budget(seed, layout):
    examples = [
        Example([continued(ids, [1, 2]), continued(ids, [3])], i)
        for i, ids in enumerate(family(seed))
    ]
    limit, size = 60 * (seed + 1), 1 + seed % 4
    parts = batches.cut(examples, layout, limit, size)
    assert len(parts) % size == 0
    assert sorted(e.extra for part in parts for e in part) == list(range(len(examples)))
    for part in parts:
        assert (
            len(part) <= 1 or batches.Batch(part, layout).inputs["input_ids"].numel() < limit + 32
        )


def test_ranks_get_even_shares():
    examples = [Example([continued([i] * 50, [1])]) for i in range(12)]
    parts = batches.cut(examples, Packed(CPU, None, flex=False), 10_000, 3)
    assert [len(part) for part in parts] == [4, 4, 4]


def test_the_budget_follows_the_model_and_the_memory():
    sizes = dict(num_hidden_layers=36, hidden_size=4096, intermediate_size=12288)
    with torch.device("meta"):  # Qwen3 8B, frozen as under LoRA
        model = AutoModelForCausalLM.from_config(
            Qwen3Config(**sizes, num_key_value_heads=8), dtype="bfloat16"
        )
    args = make_args("none", dtype="bfloat16")

    def fits(gigabytes, checkpointing):
        return budget.tokens_that_fit(model, args, gigabytes * 2**30, checkpointing)

    assert fits(80, False) < 0
    model.requires_grad_(False)
    assert fits(24, False) < 2048 < fits(24, True) and fits(80, False) > 4096
