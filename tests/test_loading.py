"""What --model takes: it loads with every weight in its place, or is refused in a line."""

import json
import runpy
import shutil
from functools import partial

import huggingface_hub as hub
import peft
import pytest
import torch
import transformers
from helpers import ROOT, TINY, load_model, make_model, make_tokenizer, run
from safetensors.torch import load_file, save_file

from lib import load
from lib.run import rounding

IDS = torch.arange(2, 26)[None]
SFT = ROOT / "examples/sft.jsonl"
EXPERTS = dict(num_experts_per_tok=2, num_local_experts=4)
GATED_DELTA = dict(
    layer_types=["linear_attention", "full_attention"], head_dim=16, linear_key_head_dim=8,
    linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip
MULTIMODAL = {
    "gemma3": dict(head_dim=8),
    "qwen3_5": GATED_DELTA | dict(mtp_num_hidden_layers=1),
    "mistral3": dict(model_type="mistral", head_dim=8),
    "qwen3_vl": dict(head_dim=8, rope_parameters=dict(rope_theta=1e4, mrope_section=[2, 1, 1])),
}
trainable = partial(load.trainable, dtype=torch.float32)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits.float()


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(logits(ours), logits(theirs), atol=1e-4, rtol=0)


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def amend_weights(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def make_multimodal(folder, family):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, depth=1, patch_size=4)
    vision |= dict(num_attention_heads=2, num_heads=2, image_size=16, out_hidden_size=32)
    config = transformers.AutoConfig.for_model(
        family, text_config=TINY | MULTIMODAL[family], vision_config=vision, mm_tokens_per_image=4
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_multimodal(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


@torch.no_grad()
def perturb(model, scale=0.05):
    """In place of training: move every trainable weight, and return those."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        weight += scale * torch.randn_like(weight)
    return {name: weight.detach() for name, weight in weights.items()}


def make_adapter(folder, model, targets, **more):
    """An adapter as another trainer leaves it. Returns the model that it saved."""
    settings = peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=targets, **more)
    model = peft.get_peft_model(model, settings)
    perturb(model)
    model.save_pretrained(folder)
    return model.eval()


FOREIGN = ["embedding", "stored rows", "resized", "resized with token rows", "dora", "rslora"]


def make_foreign_adapter(folder, kind):
    base = make_model(folder.with_name("base"), tie_word_embeddings=kind == "embedding")
    model = load_model(base)
    if kind == "embedding":
        return make_adapter(folder, model, ["embed_tokens", "q_proj"])
    if kind == "stored rows":  # peft stores the whole of an adapted embedding
        model.model.embed_tokens.weight.data[2:4] += 1
        model.lm_head.weight.data[2:4] += 1
        return make_adapter(folder, model, ["embed_tokens", "lm_head"])
    if kind in ("dora", "rslora"):
        return make_adapter(folder, model, ["q_proj"], **{f"use_{kind}": True})
    model.resize_token_embeddings(408, mean_resizing=False)
    if kind == "resized":
        return make_adapter(folder, model, ["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    return make_adapter(folder, model, ["q_proj"], trainable_token_indices=[5, 401])


def refusal(name, **options):
    with pytest.raises(ValueError) as caught:
        trainable(str(name), **options)
    assert "\n" not in str(caught.value) and "above report" not in str(caught.value)
    return str(caught.value)


def test_the_file_works_alone(adapter, tmp_path):
    pasted = runpy.run_path(shutil.copy(ROOT / "lib/load.py", tmp_path))
    model = pasted["frozen"](str(adapter), dtype=torch.float32)
    assert not model.training and not any(weight.requires_grad for weight in model.parameters())
    assert_same_logits(model, peft.AutoPeftModelForCausalLM.from_pretrained(adapter))


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_trainers_adapter_is_continued_or_merged(kind, tmp_path):
    saved = make_foreign_adapter(tmp_path / "adapter", kind)
    for lora in (load.Lora(), None):
        assert_same_logits(trainable(str(tmp_path / "adapter"), lora=lora), saved)


@pytest.mark.parametrize("loader", [load_model, load_multimodal])
def test_an_adapter_loads_whichever_class_it_was_trained_on(loader, tmp_path):
    model = loader(make_multimodal(tmp_path / "base", "qwen3_5"))
    full_names = [name for name, _ in model.named_modules() if name.endswith("up_proj")]
    saved = make_adapter(tmp_path / "adapter", model, full_names)
    assert_same_logits(trainable(str(tmp_path / "adapter"), lora=load.Lora()), saved)


def test_a_text_model_saved_out_of_a_multimodal_one_loads(tmp_path):
    text_model = load_model(make_multimodal(tmp_path / "base", "qwen3_5"))
    text_model.save_pretrained(tmp_path / "text")
    assert_same_logits(trainable(str(tmp_path / "text")), text_model)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_trains_only_its_text_model(family, tmp_path):
    model = trainable(str(make_multimodal(tmp_path, family)))
    assert_same_logits(model, load_multimodal(tmp_path))
    for name, weight in model.named_parameters():
        assert weight.requires_grad == ("language_model" in name or "lm_head" in name), name


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(num_hidden_layers=1), "no place"),
        (dict(num_hidden_layers=3), "missing"),
        (dict(intermediate_size=64), "size"),
        (dict(quantization_config={"quant_method": "gptq", "bits": 4}), "quantis"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(change, cause, tmp_path):
    amend(make_model(tmp_path) / "config.json", **change)
    assert cause in refusal(tmp_path)


def test_a_refusal_is_all_that_a_run_prints(tmp_path):
    amend(make_model(tmp_path / "base") / "config.json", num_hidden_layers=1)
    result = run("sft", tmp_path / "base", SFT, tmp_path / "out", ok=False)
    assert "model.layers.1." in result.error and "REPORT" not in result.output


def test_a_null_quantisation_and_known_extra_tensors_are_harmless(tmp_path):
    expected = load_model(make_model(tmp_path / "clean"))
    amend(make_model(tmp_path / "base") / "config.json", quantization_config=None)
    extra = {"mtp.fc.weight": torch.ones(2), "v_head.summary.weight": torch.ones(2)}
    amend_weights(tmp_path / "base/model.safetensors", lambda weights: weights | extra)
    assert_same_logits(trainable(str(tmp_path / "base")), expected)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda w: w | {"base_model.model.model.other.lora_A.weight": torch.ones(2)}, "no place"),
        (lambda w: {key: value for key, value in w.items() if "layers.1" not in key}, "missing"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(change, cause, adapter, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "adapter")
    amend_weights(copy / "adapter_model.safetensors", change)
    assert cause in refusal(copy, lora=load.Lora())


def test_a_prompt_tuning_adapter_is_refused(tiny, tmp_path):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(load_model(tiny), settings).save_pretrained(tmp_path)
    assert "LoRA" in refusal(tmp_path, lora=load.Lora())


def test_a_base_that_has_moved_is_named(adapter, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "adapter")
    amend(copy / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    message = refusal(copy, lora=load.Lora())
    assert str(tmp_path / "gone") in message and "base_model_name_or_path" in message


def make_fp8(folder):
    """Returns the model that the FP8 checkpoint in `folder` stands for."""
    model = load_model(make_model(folder, dtype=torch.bfloat16), dtype=torch.float32)
    stored = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            stored[name] = (weight.data * 64).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.full([n // 16 for n in weight.shape], 1 / 64)
            weight.data = stored[name].float() / 64
    amend_weights(folder / "model.safetensors", lambda _: stored)
    quantization = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    amend(folder / "config.json", quantization_config=quantization)
    return model


def make_mxfp4(folder):
    """Returns the model that the MXFP4 checkpoint in `folder` stands for."""
    shape = EXPERTS | dict(head_dim=8, intermediate_size=64)
    make_model(folder, "gpt_oss", dtype=torch.bfloat16, **shape)
    model, stored = load_model(folder, dtype=torch.float32), load_file(folder / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = stored.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5).byte()
            values = torch.cat([magnitudes, -magnitudes])[codes] / 2**5
            weight.data = values.flatten(2).transpose(1, 2).contiguous()
    amend_weights(folder / "model.safetensors", lambda _: stored)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    quantization = dict(quant_method="mxfp4", modules_to_not_convert=skipped)
    amend(folder / "config.json", quantization_config=quantization)
    return model


@pytest.mark.parametrize("lora", [None, load.Lora(r=2)])
@pytest.mark.parametrize("make", [make_fp8, make_mxfp4])
def test_fp8_and_mxfp4_are_dequantised(make, lora, tmp_path):
    expected = make(tmp_path)
    assert_same_logits(trainable(str(tmp_path), lora=lora), expected)


def test_a_gated_model_says_to_log_in(monkeypatch):
    def refuse(*args, **kwargs):
        raise hub.errors.GatedRepoError.__new__(hub.errors.GatedRepoError, "401")

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    assert "hf auth login" in refusal("someone/gated")


def test_offline_with_a_partial_cache(tiny, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--cached", "a" * 40
    shutil.copytree(tiny, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    # The cache's list of the repository's files has one that transformers never fetches.
    listing = {"format_version": 1, "files": {"results.json": {"size": 1, "blob_id": "b" * 40}}}
    (repository / "trees").mkdir()
    (repository / f"trees/{commit}.json").write_text(json.dumps(listing))
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_logits(trainable("someone/cached"), load_model(tiny))


def test_remote_code_runs_only_when_trusted(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    amend(model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in run("sft", model, SFT, tmp_path / "out", ok=False).error
    assert not (tmp_path / "ran").exists()


def test_lora_targets(tiny):
    def adapted(**options):
        model = trainable(str(tiny), lora=load.Lora(r=2, **options))
        names = [name for name, _ in model.named_parameters() if "lora_A" in name]
        return {name.removeprefix("base_model.model.").partition(".lora_A")[0] for name in names}

    assert len(adapted()) == 2 * 7 and "lm_head" not in adapted()
    mlp = {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert adapted(targets=("mlp,lm_head",), last_layers=1) == mlp | {"lm_head"}
    assert "q_proj" in refusal(tiny, lora=load.Lora(targets=("query",)))


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_rows_of_a_new_stop_token_only(tied, tmp_path):
    base = load_model(make_model(tmp_path, tie_word_embeddings=tied))
    model = trainable(str(tmp_path), lora=load.Lora(r=2, stop_tokens=(1, 3)))  # 1 is the base's
    assert_same_logits(model, base)
    perturb(model)
    merged = model.merge_and_unload()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        moved = merged.get_parameter(name) != base.get_parameter(name)
        assert moved.any(1).nonzero().flatten().tolist() == [3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dithered_weights_round_to_the_source_and_show_a_small_update(dtype, tmp_path):
    source = load_model(make_model(tmp_path, dtype=dtype, hidden_size=256))
    model, again = trainable(str(tmp_path)), trainable(str(tmp_path))
    rounding.dither_(model, seed=1)
    rounding.dither_(again, seed=1)
    for name, weight in model.named_parameters():
        assert torch.equal(weight, again.get_parameter(name))
        assert torch.equal(weight.to(dtype), source.get_parameter(name))
    assert torch.equal(model.model.embed_tokens.weight, source.model.embed_tokens.weight.float())

    head = model.lm_head.weight.detach()
    update = head * torch.finfo(dtype).eps / 20
    seen = (head + update).bfloat16().float() - head.bfloat16().float()
    assert (seen * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)


def test_dithering_leaves_float32_values_and_a_new_adapter_alone(tiny, tmp_path):
    narrow = make_model(tmp_path, dtype=torch.bfloat16)
    for model in (trainable(str(tiny)), trainable(str(narrow), lora=load.Lora(r=2))):
        before = [weight.clone() for weight in model.parameters()]
        rounding.dither_(model, seed=0)
        assert all(map(torch.equal, before, model.parameters()))


def test_bfloat16_sees_a_small_adapter_that_was_merged_for_full_training(tmp_path):
    base = load_model(make_model(tmp_path / "base", dtype=torch.bfloat16), dtype=torch.float32)
    before = base.lm_head.weight.detach().clone()
    saved = make_adapter(tmp_path / "adapter", base, ["lm_head"], lora_alpha=0.01)
    update = saved.lm_head.get_delta_weight("default")
    model = load.trainable(str(tmp_path / "adapter"), dtype=torch.bfloat16)
    rounding.dither_(model, seed=0)
    seen = model.lm_head.weight.bfloat16().float() - before
    assert ((seen * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.15)
