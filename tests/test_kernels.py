"""Triton compiles FlexAttention for real cards, with no card. What is chosen must fit each."""

from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import fake_gpu
import pytest
import torch
from helpers import FORKS

from lib import prefix_tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("triton") or not torch.version.cuda, reason="needs Triton"),
    pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="uses private names"),
]
CASES = [  # the card, the arithmetic, the head size, and whether FlexAttention can run
    ("T4", torch.float32, 96, True),
    ("T4", torch.float32, 128, True),
    ("T4", torch.float32, 256, False),
    ("4090", torch.bfloat16, 128, True),
    ("4090", torch.bfloat16, 256, True),
    ("4090", torch.float32, 128, True),
    ("5090", torch.bfloat16, 256, True),
    ("A100", torch.bfloat16, 512, True),
    ("H100", torch.bfloat16, 512, True),
]


def choose(card, dtype, size):
    fake_gpu.pretend_to_have(card)
    fake_gpu.take_the_gpus_branch(fake_gpu.compile_for_the_card)
    device, shapes = fake_gpu.LooksLikeAGpu("cpu"), {(4, 2, size, size)}
    tree = prefix_tree.PrefixTree(None, "sdpa", device, windows={None}, shapes=shapes)
    prefix_tree.choose_kernel(tree, "auto", dtype)
    return tree.flex_options, tree.fallback, fake_gpu.loaded


@pytest.mark.parametrize("card, dtype, size, has_flex", CASES, ids=str)
def test_the_chosen_kernel_fits_the_card(card, dtype, size, has_flex):
    with ProcessPoolExecutor(1, mp_context=FORKS) as process:
        options, fallback, loaded = process.submit(choose, card, dtype, size).result()
    print(fallback, loaded)
    assert (options is not None) == has_flex
    assert len(loaded) >= 2 or not has_flex  # forward and backward
    if options != prefix_tree.KERNELS[0][1]:
        assert "shared memory" in fallback and str(fake_gpu.CARDS[card][1]) in fallback
