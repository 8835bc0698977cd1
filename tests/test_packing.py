"""Seeded property tests of the prefix tree, its masks, and the cutting of batches."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from lib import batching, prefix_tree
from lib.batching import Layout
from lib.data import Example, continued, count_scored

CPU = torch.device("cpu")
TREE = prefix_tree.PrefixTree(None, "", CPU, {None})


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
    row = prefix_tree.build(sequences)
    for ids, path in zip(sequences, row.paths, strict=True):
        assert row.ids[path].tolist() == ids.tolist()
        assert row.depth[path].tolist() == list(range(len(ids)))
    prefixes = {ids[:n].tobytes() for ids in sequences for n in range(1, len(ids) + 1)}
    assert len(row.ids) == len(prefixes) == prefix_tree.count_tokens(sequences)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("window", [None, 7, 200])
def test_both_masks_are_the_ancestor_rule(seed, window):
    row = prefix_tree.build(family(seed, 400), 32 * (seed % 2), multiple=prefix_tree.TILE)
    size, expected = len(row.ids), allowed(row, window)
    q, (k, v) = torch.randn(1, 4, size, 16), torch.randn(2, 1, 2, size, 16)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, expected, enable_gqa=True)
    tiled = prefix_tree.Tiles(row, window, CPU)(None, q, k, v, 0.25)
    torch.testing.assert_close(tiled.transpose(1, 2), wanted)

    # The GPU's kernel skips unlisted tiles, and does not consult the rule in full ones.
    blocks = prefix_tree.Flex(row, window, CPU, {}).mask
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), wanted)
    by_tile = expected.view(-1, 128, size // 128, 128).transpose(1, 2).flatten(2)
    assert not (by_tile.any(2) & ~blocks.to_dense()[0, 0].bool()).any()
    for tile, count in enumerate(blocks.full_kv_num_blocks[0, 0]):
        assert by_tile[tile, blocks.full_kv_indices[0, 0, tile, :count]].all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("autocast", [False, True])
def test_the_tiles_gradients_are_those_of_plain_attention(seed, autocast):
    long = [np.arange(1200)] if seed == 0 else []  # too long for its weights to be kept
    row, window = prefix_tree.build(family(seed, 400) + long, multiple=32), [None, 150][seed % 2]
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(row.ids), 16, requires_grad=True) for heads in (6, 2, 2)]
    plain = torch.nn.functional.scaled_dot_product_attention
    wanted = plain(*inputs, allowed(row, window), enable_gqa=True).transpose(1, 2)
    with torch.autocast("cpu", enabled=autocast):
        tiled = prefix_tree.Tiles(row, window, CPU)(None, *inputs, 0.25)
    direction = torch.randn_like(wanted)
    gradients = [torch.autograd.grad((y * direction).sum(), inputs) for y in (tiled, wanted)]
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < (0.02 if autocast else 1e-5) * theirs.norm()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("tree", [None, TREE])
def test_micro_batches_hold_every_example_once_within_the_budget(seed, tree):
    examples = [
        Example([continued(ids, [1, 2]), continued(ids, [3])], extra=i)
        for i, ids in enumerate(family(seed))
    ]
    limit, size = 60 * (seed + 1), 1 + seed % 4
    layout = Layout(tree, limit, max_scored=7 + seed)
    parts = batching.cut(examples, layout, size)
    assert len(parts) % size == 0
    assert sorted(e.extra for part in parts for e in part) == list(range(len(examples)))
    for part in parts:
        tokens = batching.Batch(part, layout).inputs["input_ids"].numel()
        assert len(part) <= 1 or tokens < limit + 32
        assert count_scored(part) <= layout.max_scored


def test_ranks_get_even_shares():
    examples = [Example([continued([i] * 50, [1])]) for i in range(12)]
    parts = batching.cut(examples, Layout(TREE, 10_000, 10_000), 3)
    assert [len(part) for part in parts] == [4, 4, 4]
