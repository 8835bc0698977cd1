"""The folder that a run names is the model that it trained."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import assistant, load_model, make_model, run, user, write_rows
from safetensors.torch import load_file
from test_loading import (
    EXPERTS,
    FOREIGN,
    GATED_DELTA,
    SFT,
    amend_weights,
    assert_same_logits,
    load_multimodal,
    logits,
    make_foreign_adapter,
    make_fp8,
    make_multimodal,
    make_mxfp4,
    perturb,
)

from lib import load
from lib.config import LoraConfig
from lib.errors import UserError
from lib.run import export, rounding
from lib.run.build import loading_options, lora_settings

FAMILIES = {
    "gpt2": {},
    "phi": {},
    "mixtral": EXPERTS,
    "qwen3_5_text": GATED_DELTA,
    "falcon_h1": dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8),
}


def load_trainable(config, stops):
    lora = lora_settings(config, stops) if config.lora else None
    return load.trainable(config.model, lora=lora, **loading_options(config) | {"device": "cpu"})


def train_and_save(source, folder, stops=(1,), scale=0.05, dtype="float32", **flags):
    """Returns the trained model, which the folder should equal."""
    config = LoraConfig(str(source), dtype, lora_r=2, lora_alpha=4, **flags)
    model = load_trainable(config, stops)
    if dtype == "bfloat16":
        rounding.dither_(model, config.seed)
    export.save(folder, perturb(model, scale), config, list(stops), None)
    return model


def read(path):
    return json.loads(path.read_text())


def flat(model):
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
def test_default_lora_reaches_every_block_and_reloads(family, tmp_path):
    base = make_model(tmp_path / "base", family, **FAMILIES[family])
    trained = train_and_save(base, tmp_path / "out", lora=True, merge=True)
    before, after = load_model(base), load_model(tmp_path / "out")
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        bypassed = "mamba.out_proj" in name or name.endswith("mlp.gate.weight")  # not a Linear
        in_block = any(part.isdigit() for part in name.split(".")) and "conv1d" not in name
        assert (not torch.equal(old, new)) == (in_block and old.ndim > 1 and not bypassed), name
    assert_same_logits(after, trained)
    assert_same_logits(peft.PeftModel.from_pretrained(before, tmp_path / "out/adapter"), trained)


def test_a_plain_adapter_is_saved_alone_and_needs_no_base_weights(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    config = LoraConfig(str(base), "float32", lora=True, lora_r=2)
    trained = load_trainable(config, [1])
    (base / "model.safetensors").rename(tmp_path / "away")
    export.save(tmp_path / "out", perturb(trained), config, [1], None)
    (tmp_path / "away").rename(base / "model.safetensors")
    assert not (tmp_path / "out/config.json").exists()
    assert_same_logits(load_model(tmp_path / "out"), trained)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", FOREIGN)
def test_another_trainers_adapter_is_saved_whole(kind, lora, tmp_path):
    make_foreign_adapter(tmp_path / "adapter", kind)
    trained = train_and_save(tmp_path / "adapter", tmp_path / "out", lora=lora)
    assert not (tmp_path / "out/adapter_config.json").exists()  # no server takes all of these
    assert_same_logits(load_model(tmp_path / "out"), trained)
    if lora:
        kept = load.frozen(str(tmp_path / "out/adapter"), dtype=torch.float32)
        assert_same_logits(kept, trained)


def test_an_adapted_head_is_merged_unasked_and_untied(tiny, tmp_path, capsys):
    trained = train_and_save(tiny, tmp_path, lora=True, lora_targets=["lm_head"])
    assert "merging the adapter, since" in capsys.readouterr().out
    merged = load_model(tmp_path)
    assert torch.equal(merged.model.embed_tokens.weight, load_model(tiny).model.embed_tokens.weight)
    assert_same_logits(merged, trained)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("flags", [{}, {"lora": True}, {"lora": True, "merge": True}])
def test_a_multimodal_model_keeps_its_architecture(family, flags, tmp_path):
    base = make_multimodal(tmp_path / "base", family)
    trained = train_and_save(base, tmp_path / "out", **flags)
    published = load_multimodal(tmp_path / "out")
    assert_same_logits(published, trained)
    assert_same_logits(load_model(tmp_path / "out"), trained)
    tower = {n: w for n, w in load_multimodal(base).state_dict().items() if ".vis" in n}
    assert tower and all(torch.equal(published.state_dict()[n], w) for n, w in tower.items())


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_a_multimodal_model_learns_in_a_run(family, tmp_path):
    base = make_multimodal(tmp_path / "base", family)
    result = run("sft", base, SFT, tmp_path / "out", "--max-steps 3 --batch-size 4 --lr 0.01")
    assert result.metrics[-1]["loss"] < result.metrics[0]["loss"]
    assert not torch.allclose(logits(load_multimodal(base)), logits(load_multimodal(result.folder)))


def test_a_draft_layer_is_declared_only_if_it_is_saved(tmp_path):
    base, draft = make_multimodal(tmp_path / "base", "qwen3_5"), torch.randn(32, 64)
    train_and_save(base, tmp_path / "without")
    assert read(tmp_path / "without/config.json")["text_config"]["mtp_num_hidden_layers"] == 0
    amend_weights(base / "model.safetensors", lambda weights: weights | {"mtp.fc.weight": draft})
    train_and_save(base, tmp_path / "with")
    assert read(tmp_path / "with/config.json")["text_config"]["mtp_num_hidden_layers"] == 1
    saved = load_file(tmp_path / "with/model.safetensors")
    assert saved.keys() == load_file(base / "model.safetensors").keys()
    assert torch.equal(saved["mtp.fc.weight"], draft)


@pytest.mark.parametrize("flags", [{}, {"lora": True, "merge": True}])
@pytest.mark.parametrize("make", [make_fp8, make_mxfp4])
def test_a_dequantised_model_is_saved_in_16_bits(make, flags, tmp_path):
    expected = make(tmp_path / "base")
    train_and_save(tmp_path / "base", tmp_path / "out", scale=0, **flags)
    assert load_model(tmp_path / "out").dtype == torch.bfloat16
    assert_same_logits(load_model(tmp_path / "out", dtype=torch.float32), expected)


def test_bfloat16_training_saves_the_matrices_that_it_computed_with(tmp_path):
    base = make_model(tmp_path / "base", dtype=torch.bfloat16)
    trained = train_and_save(base, tmp_path / "out", scale=1e-4, dtype="bfloat16")
    saved = load_file(tmp_path / "out/model.safetensors")
    for name, weight in trained.named_parameters():
        assert saved[name].dtype == torch.bfloat16
        if "proj" in name or "lm_head" in name:
            assert torch.equal(saved[name], weight.bfloat16())


@pytest.mark.parametrize("flags", [{}, {"lora": True, "merge": True}])
@pytest.mark.parametrize(
    "values, stored", [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float32")]
)
def test_a_small_update_survives_in_either_dtype(values, stored, flags, tmp_path):
    values, stored = getattr(torch, values), getattr(torch, stored)
    base = make_model(tmp_path / "base", dtype=values, hidden_size=128, intermediate_size=512)
    load_model(base).to(stored).save_pretrained(tmp_path / "stored")
    shutil.copytree(tmp_path / "stored", base, dirs_exist_ok=True)
    scale = 1e-4 if flags else 2e-5  # far below the spacing of bfloat16
    trained = train_and_save(base, tmp_path / "out", scale=scale, **flags)
    trained = trained.merge_and_unload() if flags else trained
    assert load_model(tmp_path / "out").dtype == stored
    update = flat(trained) - flat(load_model(base))
    for dtype in (torch.float32, torch.bfloat16):
        kept = flat(load_model(tmp_path / "out", dtype=dtype)) - flat(load_model(base, dtype=dtype))
        assert (kept @ update / update.square().sum()).item() == pytest.approx(1, abs=0.15)


def test_the_sources_files_and_config_fields_are_kept(tmp_path):
    base = make_model(tmp_path / "base")
    fields = read(base / "config.json") | {"rope_theta": 1234.0}  # as older libraries wrote it
    del fields["rope_parameters"]
    (base / "config.json").write_text(json.dumps(fields))
    (base / "additional_chat_templates").mkdir()
    extras = ["additional_chat_templates/tool_use.jinja", "tekken.json", "LICENSE.txt"]
    for name in extras:
        (base / name).write_text((base / "chat_template.jinja").read_text())
    (base / "tekken.json").write_text("{}")
    out = run("sft", base, SFT, tmp_path / "out", "--max-steps 1 --batch-size 1").folder
    assert read(out / "config.json")["rope_theta"] == 1234.0
    for name in [*extras, "tokenizer.json", "chat_template.jinja"]:
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert "from base" in (out / "README.md").read_text()


def test_saving_again_replaces_the_model_and_nothing_else(tiny, tmp_path):
    others = [tmp_path / "run.json", tmp_path / "ema/model.safetensors"]
    others[1].parent.mkdir()
    for path in [*others, tmp_path / "model-00001-of-00002.safetensors"]:
        path.write_text("earlier")
    for flags, expected in [
        ({"lora": True}, {"adapter_model.safetensors"}),
        ({"lora": True, "merge": True}, {"model.safetensors", "adapter"}),
        ({"lora": True}, {"adapter_model.safetensors"}),
    ]:
        trained = train_and_save(tiny, tmp_path, **flags)
        found = [*tmp_path.glob("*.safetensors"), *tmp_path.glob("adapter")]
        assert {path.name for path in found} == expected
        assert_same_logits(load_model(tmp_path), trained)
    assert all(path.read_text() == "earlier" for path in others)


@pytest.mark.parametrize("lora", [True, False])
def test_weights_that_are_missing_or_not_finite_are_an_error(lora, tiny, tmp_path):
    config = LoraConfig(str(tiny), "float32", lora=lora)
    weights = perturb(load_trainable(config, []))
    name, weight = weights.popitem()
    with pytest.raises(UserError, match="do not match"):
        export.save(tmp_path, weights, config, [], None)
    with pytest.raises(UserError, match="not finite"):
        export.save(tmp_path, weights | {name: weight / 0}, config, [], None)
    assert not any(tmp_path.iterdir())


def test_a_failed_merge_leaves_the_adapter(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "source_model", lambda *args: torch.empty(2**60))
    with pytest.raises(RuntimeError):
        train_and_save(tiny, tmp_path, lora=True, merge=True)
    assert not torch.equal(logits(load_model(tmp_path / "adapter")), logits(load_model(tiny)))


@pytest.mark.parametrize("has_template, flags", [(True, "--lora"), (False, "")])
def test_a_tuned_base_model_answers_stops_and_goes_on_to_dpo(has_template, flags, tmp_path):
    base = make_model(tmp_path / "base", tie_word_embeddings=False, initializer_range=0.5)
    unused = [3, *range(380, 400)]  # <|im_end|> is one of many rows that were never trained

    def untrain(weights):
        weights["lm_head.weight"][unused] = weights["lm_head.weight"][2].clone()
        return weights

    amend_weights(base / "model.safetensors", untrain)
    if not has_template:
        (base / "chat_template.jinja").unlink()
    chat = [user("Mud?"), assistant("It settles.")]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    out = run("sft", base, data, tmp_path / "sft", f"{flags} --max-steps 40 --lr 0.005").folder

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt"
    )
    reply = load_model(out).generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.eos_token == ("<|im_end|>" if has_template else "</s>")  # for llama.cpp
    assert tokenizer.decode(reply) == "It settles." + tokenizer.eos_token

    pair = {"prompt": "Mud?", "chosen": "It settles.", "rejected": "No."}
    pairs = write_rows(tmp_path / "pair.jsonl", [pair])
    (first,) = run("dpo", out, pairs, tmp_path / "dpo", "" if flags else "--lora").metrics
    assert first["logp_chosen"] > -5 and first["reward_margin"] == pytest.approx(0, abs=1e-5)
