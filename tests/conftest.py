import os

import peft
import pytest
import torch
from helpers import ROOT, load_model, make_model


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"  # for the fork server
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tied Llama whose dropout, if it were left on, would spoil every comparison."""
    folder = tmp_path_factory.mktemp("tiny")
    return make_model(folder, tie_word_embeddings=True, attention_dropout=0.5)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """Its convolution needs the padded layout."""
    folder = tmp_path_factory.mktemp("hybrid")
    return make_model(folder, "lfm2", layer_types=["conv", "full_attention"])


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    """An adapter on `tiny` that does something, on the tied head too."""
    folder = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(1)
    targets = ["q_proj", "down_proj", "lm_head"]
    settings = peft.LoraConfig(
        r=3,
        target_modules=targets,
        init_lora_weights=False,
        lora_dropout=0.5,
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(load_model(tiny), settings)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder
