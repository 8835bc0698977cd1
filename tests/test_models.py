"""Every family scores as its own eager forward pass does, or is refused."""

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import ROOT, TINY, load_model, make_args, make_model, make_tokenizer, run

from lib import load, losses, wrapping
from lib.errors import UserError
from lib.layouts import Packed
from lib.policy import Policy
from lib.tokens import Example, Tokens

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


def our_logp(policy):
    (batch,) = policy.micro_batches([Example(sequences())])
    return policy.logp(batch)


def assert_same(ours, model, theirs, stock, tolerance=1e-4):
    assert (ours - theirs).abs().max() < tolerance
    ours.mean().backward()
    theirs.mean().backward()
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True)]
    error = sum((a - b).square().sum() for a, b in pairs if b is not None) ** 0.5
    assert error < tolerance * sum(b.square().sum() for _, b in pairs if b is not None) ** 0.5


def check(folder):
    args = make_args(folder)
    model = load.model(args)
    policy, stock = Policy(model, args), load_model(folder, attn_implementation="eager")
    assert_same(our_logp(policy), model, own_logp(stock.to(model.device)), stock)
    return policy


@pytest.mark.parametrize("family", TREE | PADDED)
def test_family(family, tmp_path):
    policy = check(make_model(tmp_path, family, **(TREE | PADDED)[family]))
    assert isinstance(policy.layout, Packed) == (family in TREE)


@pytest.mark.parametrize("family", ["gpt2", "phi", "mixtral", "qwen3_5_text", "falcon_h1"])
def test_default_lora_reaches_every_block_and_reloads(family, tmp_path):
    base = make_model(tmp_path / "base", family, **(TREE | PADDED)[family])
    flags = "--lora --lora-r 2 --merge --max-steps 2 --lr 0.01"
    out = run("sft", base, ROOT / "examples/sft.jsonl", tmp_path / "out", flags).folder
    before, after = load_model(base), load_model(out)
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        bypassed = "mamba.out_proj" in name or name.endswith("mlp.gate.weight")  # not a Linear
        in_block = any(part.isdigit() for part in name.split(".")) and "conv1d" not in name
        assert (not torch.equal(old, new)) == (in_block and old.ndim > 1 and not bypassed), name
    adapted = peft.PeftModel.from_pretrained(before, out / "adapter")
    torch.testing.assert_close(own_logp(adapted), own_logp(after), atol=1e-4, rtol=0)


def test_a_compiled_model_is_the_same(tiny):
    """The graphs are traced and run, but not turned into kernels, which would take minutes."""
    args = make_args(tiny)
    model, stock = load.model(args), load_model(tiny)
    policy = Policy(model, args)
    wrapping.prepare(policy.scorer, policy.plan._replace(compile=True, checkpoint=True))
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_same(our_logp(policy), model, own_logp(stock.to(model.device)), stock)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2


def test_chunks_of_the_head_change_nothing(tiny, monkeypatch):
    monkeypatch.setattr("lib.forward.CHUNK", {"cpu": 400 * 7, "cuda": 400 * 7})
    check(tiny)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("flags", ["", "--lora --lora-r 2", "--lora --lora-r 2 --merge"])
def test_a_multimodal_checkpoint_trains_its_text_model(family, flags, tmp_path):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, depth=1)
    vision |= dict(
        num_attention_heads=2, num_heads=2, image_size=16, patch_size=4, out_hidden_size=32
    )
    text = TINY | (SLIDING if family == "gemma3" else GATED_DELTA)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    check(tmp_path / "base")
    flags += " --max-steps 4 --lr 0.01"
    result = run("sft", tmp_path / "base", ROOT / "examples/sft.jsonl", tmp_path / "out", flags, 2)
    assert result.metrics[-1]["loss"] < result.metrics[0]["loss"]
    before, after = load_model(tmp_path / "base"), load_model(result.folder)
    assert not torch.allclose(own_logp(before), own_logp(after))
    trained = after.state_dict()
    assert all(torch.equal(w, trained[n]) for n, w in before.state_dict().items() if "vision" in n)


def test_the_router_loss_is_the_models_own(tmp_path):
    args = make_args(make_model(tmp_path, "mixtral", **EXPERTS))
    policy, sequence = Policy(load.model(args), args, balance_experts=True), sequences()[0]
    (batch,) = policy.micro_batches([Example([sequence])])
    ids = torch.tensor(sequence.ids[None, :-1]).long()
    expected = 0.3 * load_model(tmp_path)(input_ids=ids, output_router_logits=True).aux_loss
    router_loss = policy(batch, losses.token_logp).router_loss
    assert router_loss.requires_grad and router_loss.item() == pytest.approx(expected.item())


def test_a_model_that_sees_the_future_is_refused(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        check(make_model(tmp_path, "bert"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_positions_gets_padded_rows(tiny, dtype):
    assert isinstance(Policy(load_model(tiny, dtype=dtype), make_args(tiny)).layout, Packed)
    model = load_model(tiny, dtype=dtype)
    forget = lambda module, args, kwargs: (args, kwargs | {"position_ids": None})  # noqa: E731
    model.model.register_forward_pre_hook(forget, with_kwargs=True)
    model.model.layers[0].register_forward_pre_hook(
        lambda module, args: (args[0] + torch.arange(args[0].shape[1]).to(args[0])[:, None].sin(),)
    )
    assert not isinstance(Policy(model, make_args(tiny)).layout, Packed)


def test_logits_finished_in_an_unknown_way_are_refused(tiny):
    model = load_model(tiny)
    model.register_forward_hook(lambda module, args, out: setattr(out, "logits", out.logits.relu()))
    with pytest.raises(UserError, match="logits"):
        Policy(model, make_args(tiny))
