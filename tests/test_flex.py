"""The GPU's branch, on a CPU: FlexAttention, compiled blocks, and what happens when they fail."""

from functools import partial

import fake_gpu
import numpy as np
import pytest
import torch
from helpers import ROOT, make_model, run
from test_models import TREE, build, check
from torch._inductor.compile_worker.subproc_pool import SubprocException
from torch._inductor.exc import InductorError, TritonMissing

from lib import head, prefix_tree
from lib.batching import micro_batches
from lib.data import Example, continued
from lib.errors import UserError
from lib.model import Policy

PAIRS = ROOT / "examples/dpo.jsonl"
SHARED_MEMORY = "No valid triton configs. OutOfResources: out of resource: shared memory"
NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable"


@pytest.fixture
def gpu(monkeypatch):
    """Call it, perhaps with a torch.compile backend. Nothing compiled outlives the test."""

    def forget():
        torch.compiler.reset()
        prefix_tree.compiled_flex_attention.cache_clear()
        head.compiled_score_chunk.cache_clear()

    forget()
    yield partial(fake_gpu.take_the_gpus_branch, patch=monkeypatch)
    forget()


@pytest.mark.parametrize(
    "family, plan",
    [
        ("qwen3", {}),
        ("gemma3_text", {"compile": True, "checkpointing": True}),  # with a window
    ],
)
def test_values_and_gradients_are_the_stock_models(family, plan, gpu, tmp_path):
    gpu()
    model = check(make_model(tmp_path, family, **TREE[family]), **plan)
    assert model.layout.tree.flex_options == prefix_tree.KERNELS[0][1]


@pytest.mark.slow
def test_lora_on_two_ranks_trains_as_padded_rows_do_on_one(tmp_path):
    model = make_model(tmp_path / "model", "mistral", **TREE["mistral"])
    flags = "--lora --lora-r 4 --lr 0.003 --max-steps 3 --batch-size 6 --micro-tokens 256"
    plain = run("dpo", model, PAIRS, tmp_path / "plain", f"{flags} --attention padded")
    flags += " --attention flex --compile on --gradient-checkpointing"
    prelude = "import fake_gpu; fake_gpu.take_the_gpus_branch()"
    ours = run("dpo", model, PAIRS, tmp_path / "ours", flags, size=2, prelude=prelude)
    torch.testing.assert_close(ours.gradients, plain.gradients, atol=1e-4, rtol=1e-3)
    for line, expected in zip(ours.metrics, plain.metrics, strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.slow
def test_nothing_is_compiled_again_once_warm(gpu, tmp_path):
    gpu()
    model = build(make_model(tmp_path, "qwen2", **TREE["qwen2"]), compile=True)
    random = np.random.default_rng(0)

    def step(lengths):
        rows = [Example([continued([5], random.integers(4, 400, n))]) for n in lengths]
        for batch in micro_batches(rows, model.layout):
            with torch.no_grad():  # as for a teacher, or validation
                Policy(model).logp(batch)
            Policy(model).logp(batch).sum().backward()

    for _ in range(2):  # a library may set a global in its first call
        step([300, 200, 100])
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in [[5], [128, 128], [400, 33], [500, 499, 20, 300], [90] * 10]:
            step(lengths)


def failing(error):
    def backend(graph, inputs):
        raise error

    return backend


def said(capsys):
    (line,) = capsys.readouterr().out.splitlines()
    return line


def test_too_little_shared_memory_gives_smaller_blocks(gpu, tiny, capsys):
    (first, _), (second, options) = prefix_tree.KERNELS[:2]
    errors = [InductorError(RuntimeError(SHARED_MEMORY), None)]

    def backend(graph, inputs):
        if errors:
            raise errors.pop()
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    gpu(backend)
    assert check(tiny).layout.tree.flex_options == options
    assert said(capsys) == f"using {second}, since {first} fails here ({SHARED_MEMORY})"


IN_A_WORKER = f'Traceback (most recent call last):\n  File "a.py"\nRuntimeError: {NO_COMPILER}\n'


@pytest.mark.parametrize(
    "error, cause",
    [
        (TritonMissing(None), "Cannot find a working triton installation"),
        (RuntimeError(NO_COMPILER), NO_COMPILER),  # which torch.compile wraps in its own error
        (InductorError(SubprocException(IN_A_WORKER), None), NO_COMPILER),
    ],
)
def test_no_triton_or_no_compiler_gives_tiles(error, cause, gpu, tiny, capsys):
    gpu(failing(error))
    assert check(tiny).layout.tree.flex_options is None
    line = said(capsys)
    assert line.startswith("using tiles, since FlexAttention fails") and cause in line


def test_a_typed_flex_is_refused_with_its_cause(gpu, tiny):
    with pytest.raises(UserError, match="cannot use --attention flex: .*backward on CPU"):
        build(tiny, "--attention flex")
    gpu(failing(TritonMissing(None)))
    prefix_tree.compiled_flex_attention.cache_clear()
    with pytest.raises(UserError, match="cannot use --attention flex: .*working triton"):
        build(tiny, "--attention flex")


def test_wrong_tiles_give_padded_rows(tiny, monkeypatch, capsys):
    backward = prefix_tree.TiledAttention.backward

    def wrong_gradient(ctx, grad):
        return backward(ctx, 2 * grad)

    monkeypatch.setattr(prefix_tree.TiledAttention, "backward", staticmethod(wrong_gradient))
    assert check(tiny).layout.tree is None
    assert said(capsys) == "using padded rows, since tiles fails here (its results are wrong)"
    with pytest.raises(UserError, match="cannot use --attention tiles: .*results are wrong"):
        build(tiny, "--attention tiles")


@pytest.mark.slow
def test_with_no_compiler_auto_does_not_compile_and_on_is_refused(tiny, tmp_path):
    """Through the real Inductor."""
    prelude = f"""
import os, torch._inductor.config
from lib.run import memory
os.environ["TORCHINDUCTOR_CACHE_DIR"] = "{tmp_path}/cache"
torch._inductor.config.cpp.cxx = ("no-such-compiler",)
memory.gpu_memory = lambda: 2**33
"""
    flags = "--max-steps 1000 --stop-at loss>=0 --stop-window 1"  # long enough to compile for
    auto = run("dpo", tiny, PAIRS, tmp_path / "auto", flags, prelude=prelude)
    (line,) = [line for line in auto.output.splitlines() if "not compiling" in line]
    assert "No working C++ compiler" in line and len(auto.metrics) == 1
    on = run("dpo", tiny, PAIRS, tmp_path / "on", "--compile on", ok=False, prelude=prelude)
    assert "cannot use --compile on: No working C++ compiler" in on.error


def test_ranks_that_would_cut_a_batch_differently_are_stopped(tiny, tmp_path):
    prelude = "import os, fake_gpu; os.environ['RANK'] == '1' and fake_gpu.take_the_gpus_branch()"
    result = run("dpo", tiny, PAIRS, tmp_path / "out", size=2, ok=False, prelude=prelude)
    assert "pass --attention tiles" in result.error
