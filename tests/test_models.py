"""Every family scores as its own eager forward pass does, or is refused."""

import numpy as np
import pytest
import torch
from helpers import load_model, make_config, make_model

from lib import frozen_blocks, load, losses, prefix_tree
from lib.batching import micro_batches
from lib.config import Plan
from lib.data import Example, Tokens
from lib.errors import UserError
from lib.model import Policy
from lib.run import build_model
from lib.run.build import find_logit_transform
from lib.teacher import Teacher

SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"], head_dim=8)
EXPERTS = dict(num_experts_per_tok=2, num_local_experts=4, router_aux_loss_coef=0.3)
GATED_DELTA = dict(
    layer_types=["linear_attention", "full_attention"], head_dim=16, linear_key_head_dim=8,
    linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip
TREE = {
    "gpt2": {},
    "llama": dict(attention_bias=True),
    "mistral": dict(sliding_window=5),
    "qwen2": dict(SLIDING, use_sliding_window=True),
    "qwen3": dict(head_dim=8),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "mixtral": EXPERTS,
    "gemma": dict(head_dim=8),
    "gemma3_text": dict(SLIDING, final_logit_softcapping=0.5),
    "phi": {},  # its head has a bias
    "phi3": {},
    "gpt_neox": {},
    "olmo2": {},
    "granite": dict(logits_scaling=4.0, attention_multiplier=0.3),
    "cohere": dict(logit_scale=0.3),
    "smollm3": dict(no_rope_layers=[1, 0]),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=16),
    "starcoder2": dict(sliding_window=5),
}
PADDED = {
    "gemma2": dict(SLIDING, attn_logit_softcapping=0.05, final_logit_softcapping=0.5),
    "gpt_oss": SLIDING | EXPERTS,
    "llama4_text": dict(EXPERTS, attention_chunk_size=4, head_dim=8, intermediate_size_mlp=48),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "qwen3_5_text": GATED_DELTA,
    "mamba2": dict(num_heads=4, head_dim=16, n_groups=1, state_size=8, chunk_size=8),
    "falcon_h1": dict(
        mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8, lm_head_multiplier=0.3
    ),
    "bloom": {},
    "falcon": {},
}  # fmt: skip


def sequences():
    """Some share a prefix, one is a prefix of another, and together they cross a tile."""
    random = np.random.default_rng(0)
    stem, tails = random.integers(4, 400, 40), [random.integers(4, 400, n) for n in (30, 3, 90)]
    every = [np.r_[stem, tails[0]], np.r_[stem[:35], tails[1]], stem[:20], tails[2]]
    return [Tokens(ids.astype(np.int32), np.arange(len(ids)) % 3 > 0) for ids in every]


def own_logp(model):
    found = []
    for sequence in sequences():
        ids = torch.tensor(sequence.ids, device=model.device).long()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        found.append(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]][sequence.trained[1:]])
    return torch.cat(found)


def assert_same(ours, model, theirs, stock, tolerance=1e-4):
    assert (ours - theirs).abs().max() < tolerance
    ours.mean().backward()
    theirs.mean().backward()
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True)]
    error = sum((a - b).square().sum() for a, b in pairs if b is not None) ** 0.5
    assert error < tolerance * sum(b.square().sum() for _, b in pairs if b is not None) ** 0.5


def build(folder, flags="", **plan):
    return build_model(make_config("dpo", folder, flags=flags), Plan(**plan))


def our_logp(model, policy=None):
    (batch,) = micro_batches([Example(sequences())], model.layout)
    return (policy or Policy(model)).logp(batch)


def check(folder, flags="", **plan):
    model, stock = build(folder, flags, **plan), load_model(folder, attn_implementation="eager")
    assert_same(our_logp(model), model.model, own_logp(stock.to(model.model.device)), stock)
    return model


@pytest.mark.parametrize("family", TREE | PADDED)
def test_family(family, tmp_path):
    model = check(make_model(tmp_path, family, **(TREE | PADDED)[family]))
    assert bool(model.layout.tree) == (family in TREE)


def test_a_model_that_sees_the_future_is_refused(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        check(make_model(tmp_path, "bert"))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_chunks_of_the_head_change_nothing(tiny, checkpointing):
    check(tiny, head_logits=400 * 7, checkpointing=checkpointing)


def test_a_typed_attention_is_used_or_refused(tiny, hybrid):
    assert check(tiny, "--attention padded").layout.tree is None
    assert check(tiny, "--attention tiles").layout.tree.flex_options is None
    with pytest.raises(UserError, match="--attention tiles: it has conv layers"):
        build(hybrid, "--attention tiles")


def test_the_router_loss_is_the_models_own(tmp_path):
    model, sequence = build(make_model(tmp_path, "mixtral", **EXPERTS)), sequences()[0]
    (batch,) = micro_batches([Example([sequence])], model.layout)
    ids = torch.tensor(sequence.ids[None, :-1]).long()
    expected = 0.3 * load_model(tmp_path)(input_ids=ids, output_router_logits=True).aux_loss
    router_loss = Policy(model, balance_experts=True)(batch, losses.token_logp).router_loss
    assert router_loss.requires_grad and router_loss.item() == pytest.approx(expected.item())
    assert Policy(model)(batch, losses.token_logp).router_loss == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_positions_gets_no_tree(tiny, dtype):
    prefix_tree.enable(load_model(tiny, dtype=dtype))
    model = load_model(tiny, dtype=dtype)
    forget = lambda module, args, kwargs: (args, kwargs | {"position_ids": None})  # noqa: E731
    model.model.register_forward_pre_hook(forget, with_kwargs=True)
    model.model.layers[0].register_forward_pre_hook(
        lambda module, args: (args[0] + torch.arange(args[0].shape[1]).to(args[0])[:, None].sin(),)
    )
    with pytest.raises(prefix_tree.Unsupported, match="as they do alone"):
        prefix_tree.enable(model)
    assert model.config._attn_implementation == "sdpa"


def test_logits_finished_in_an_unknown_way_are_refused(tiny):
    model = load_model(tiny)
    model.register_forward_hook(lambda module, args, out: setattr(out, "logits", out.logits.relu()))
    with pytest.raises(UserError, match="logits"):
        find_logit_transform(model)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
def test_a_fixed_teacher_is_the_policy_in_half_the_bytes(family, tmp_path):
    folder = make_model(tmp_path, family, dtype=torch.bfloat16, **TREE[family])
    model = build(folder, "--dtype bfloat16")
    teacher = Teacher(model, make_config("dpo", folder))
    assert torch.equal(our_logp(model), our_logp(model, teacher.model))
    matrices = [w for name, w in teacher.weights.items() if "mlp" in name and w.ndim == 2]
    assert {weight.dtype for weight in matrices} == {torch.bfloat16}


@pytest.mark.parametrize(
    "family, stops, passes",
    [*((family, (), 1) for family in ("llama", "gpt2", "gemma3_text", "mixtral")),
     ("llama", (77,), 2)],  # the new stop token's embedding trains, below the blocks
)  # fmt: skip
def test_blocks_below_an_adapter_run_once_where_that_is_safe(family, stops, passes, tmp_path):
    folder = make_model(tmp_path, family, **TREE[family])
    config = make_config("dpo", folder, flags="--lora --lora-r 2 --lora-last-layers 1")
    model, calls = build_model(config, Plan(checkpointing=True), stops), []
    teacher = Teacher(model, config)
    for weight in model.trainable().values():
        weight.data.normal_(std=0.1)
    for net in (model, teacher.model.module):
        first_child = next(load.decoder_layers(net.model)[0].children())
        first_child.register_forward_hook(lambda *unused: calls.append(1))

    (batch,) = micro_batches([Example(sequences())], model.layout)
    ref_logp, logp = teacher.model.logp(batch), Policy(model).logp(batch)
    assert model.layout.tree and len(calls) == passes
    stock = load_model(folder, attn_implementation="eager").to(logp.device)
    torch.testing.assert_close(ref_logp, own_logp(stock), atol=1e-4, rtol=0)
    weights = list(model.trainable().values())
    ours, alone = ([y, *torch.autograd.grad(y.sum(), weights)] for y in (logp, our_logp(model)))
    torch.testing.assert_close(ours, alone)
    assert not torch.allclose(logp, ref_logp, atol=1e-3)


@pytest.mark.parametrize("take", [list.pop, lambda notes: notes.pop() if notes else 0])
def test_blocks_that_hand_on_more_than_their_output_are_not_skipped(take, tmp_path):
    model, notes = load_model(make_model(tmp_path)).requires_grad_(False), []
    lower, upper = load.decoder_layers(model)
    upper.requires_grad_()
    inputs = {"input_ids": torch.arange(5)[None]}
    assert frozen_blocks.find(model, inputs).count == 1
    lower.mlp.register_forward_hook(lambda _, inputs, output: notes.append(output))
    upper.mlp.register_forward_hook(lambda _, inputs, output: output + take(notes))
    assert frozen_blocks.find(model, inputs).count == 0
