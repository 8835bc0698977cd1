"""The benchmark's models and rows, in forms that every contender reads alike."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from lib import ranks
from lib.config import BatchConfig
from lib.data import documents, read_chats, read_ftpo_rows, read_pairs, read_prompts, records

SAMPLED = ("ppo", "distill")  # their rows are prompts, and each trainer writes its own replies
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


def rows(objective: str, path: str, model: str, max_length: int) -> Iterator[dict[str, Any]]:
    """The rows that fit. Chats are rendered here, so that no contender differs in that."""
    if objective == "seq":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        texts = (part for text in documents([path]) for part in paragraphs(text, path))
        yield from ({"text": t} for t in texts if len(tokenizer.encode(t)) < max_length)
        return
    config = BatchConfig(model=model, data=[path], max_length=8 * max_length)
    readers: dict[str, Any] = {
        "sft": lambda: read_chats(config, train_on="last"),
        "dpo": lambda: read_pairs(config),
        "ftpo": lambda: read_ftpo_rows(config),
        "ppo": lambda: read_prompts(config, max_new_tokens=1),
        "distill": lambda: read_prompts(config, max_new_tokens=1),
    }
    with redirect_stdout(io.StringIO()):
        data = readers[objective]()
    examples = list(data.train)
    if objective == "ftpo":  # which come sorted, so that the first few would share too much
        order = {repr(row): i for i, (_, row) in enumerate(records(path))}
        examples.sort(key=lambda example: order[repr(example.row)])
    for example in examples:
        first, decode = example.sequences[0], data.tokenizer.decode
        if max(map(len, example.sequences)) >= max_length:
            continue
        if objective == "ftpo":
            *context, rejected = first.ids.tolist()
            yield dict(prompt_ids=context, rejected_token_id=rejected, chosen_ids=example.extra.ids)
        elif objective in SAMPLED:
            yield {"prompt": decode(first.ids)}
        else:
            start = int(first.trained.argmax())
            names = ["chosen", "rejected"] if objective == "dpo" else ["completion"]
            replies = [decode(sequence.ids[start:]) for sequence in example.sequences]
            yield {"prompt": decode(first.ids[:start]), **dict(zip(names, replies, strict=True))}


def paragraphs(text: str, path: str) -> list[str]:
    return [p for p in text.split("\n\n") if p.strip()] if path.endswith(".txt") else [text]


def reward(prompt: str, completion: str, row: Any = None) -> float:
    """For GRPO: the share of a reply that is digits. It is cheap, and seldom ties."""
    return sum(map(str.isdigit, completion)) / max(1, len(completion))
