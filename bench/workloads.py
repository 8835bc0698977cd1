"""The benchmark's models and rows, in forms that every contender reads alike."""

import time
from argparse import Namespace as Args
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from lib import forms, ftpo_rows, ranks, tree
from lib.data import Counts
from lib.errors import Dropped
from lib.files import records
from lib.template import Template
from lib.tokens import Text, Tokens

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FIELDS = (
    "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {  # those of SmolLM2, LFM2 (which needs the padded layout) and Qwen3
    "tiny": ("llama", (32000, 2, 64, 128, 4, 2, 16, True)),
    "135m": ("llama", (49152, 30, 576, 1536, 9, 3, 64, True)),
    "hybrid": ("lfm2", (65536, 8, 1024, 6656, 16, 8, 64, True)),
    "0.6b": ("qwen3", (151936, 28, 1024, 3072, 16, 8, 128, True)),
    "8b": ("qwen3", (151936, 36, 4096, 12288, 32, 8, 128, False)),
}


def build_model(shape: str, tokenizer_name: str | None, files: list[str], folder: Path) -> None:
    """Random weights, and a tokenizer learnt from the data unless one is named."""
    if tokenizer_name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    else:
        core = ByteLevelBPETokenizer()
        core.train(files, 32000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(core.to_str()),
            eos_token="<|im_end|>",
            pad_token="<|im_end|>",
            chat_template=CHATML,
        )
    family, sizes = SHAPES[shape]
    fields: dict[str, Any] = dict(zip(FIELDS, sizes, strict=True))
    fields |= {"full_attn_idxs": [2, 5, 7]} if family == "lfm2" else {}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=32768, **fields)
    torch.manual_seed(0)
    with ranks.device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rows(
    objective: str, path: str, model: str, max_length: int
) -> Iterator[tuple[dict[str, Any], list[Tokens]]]:
    """The rows that fit, with their tokens. Chats are rendered here, so no side differs in that."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = Template(tokenizer, Args(max_length=max_length, raw=False, started=datetime.now()))
    if path.endswith(".txt"):
        source = [{"text": part} for part in Path(path).read_text().split("\n\n") if part.strip()]
    else:
        source = [row for _, row in records(path, {})]
    for row in source:
        with suppress(Dropped):
            if objective == "ftpo":
                example = ftpo_rows.example(row, template.encoder, Counts())
                sequences, (*context, rejected) = (
                    example.sequences,
                    example.sequences[0].ids.tolist(),
                )
                row = dict(prompt_ids=context, rejected_token_id=rejected, chosen_ids=example.extra)
            elif objective == "seq":
                row, sequences = (
                    {"text": row["text"]},
                    template.encoder([Text(row["text"], [(0, len(row["text"]))])]),
                )
            else:
                read = forms.pair if objective == "dpo" else lambda *a: [forms.conversation(*a)]
                sides = [template.texts(side, "last") for side in read(row, template.strings)]
                if not all(sides):
                    continue
                texts = [side[0] for side in sides]
                start, names = (
                    texts[0].spans[0][0],
                    ["chosen", "rejected"] if sides[1:] else ["completion"],
                )
                row = {name: text.text[start:] for name, text in zip(names, texts, strict=True)}
                row["prompt"], sequences = texts[0].text[:start], template.encoder(texts)
            if max(map(len, sequences)) < max_length:
                yield row, sequences


def least_seconds(
    objective: str, sequences: list[Tokens], model: str, lora: bool, dtype: str
) -> float:
    """An epoch's matrix products, each shared prefix once, at this device's measured rate."""
    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(model)
        )
    body = sum(w.numel() for w in net.model.layers.parameters())
    weights = body * tree.size([s.ids for s in sequences])
    weights += net.lm_head.weight.numel() * sum(s.count for s in sequences)
    passes = (2 if lora else 3) + (objective in ("dpo", "ftpo"))

    size, seconds = 8192 if torch.cuda.is_available() else 2048, []
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=ranks.device())
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return float(passes * weights / size**3 * np.min(seconds))
