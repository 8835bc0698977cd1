"""Text to tokens, each marked as trained or not."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from .. import load
from ..config import TemplateConfig
from ..errors import UserError

# A Unicode non-character. Put inside a special token's spelling, it keeps that ordinary text:
# special tokens are matched first, and the normaliser then removes it.
BREAK = "\ufdd0"


@dataclass
class Text:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # the characters to train
    add_bos: bool = False  # a chat template writes its own

    def __post_init__(self) -> None:
        self.text.encode()  # JSON can spell half a character; fail here, where the row is known


@dataclass(slots=True)
class Tokens:
    ids: np.ndarray  # (T,) int32
    trained: np.ndarray  # (T,) bool: this token is scored, from those before it

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | np.ndarray) -> "Tokens":
        return Tokens(self.ids[index], self.trained[index])

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.trained))

    def key(self) -> int:
        """A 64-bit hash. Checkpoints hold these, so its recipe must not change."""
        digest = hashlib.sha256(self.ids.tobytes() + self.trained.tobytes()).digest()
        return int.from_bytes(digest[:8], signed=True)

    def cut(self, length: int) -> "Tokens":
        """At most `length` tokens, ending on a trained one. Empty if none of them is."""
        if 0 < len(self) <= length and self.trained[-1]:
            return self
        trained = np.flatnonzero(self.trained[:length])
        kept = self[: trained[-1] + 1 if len(trained) else 0]
        return Tokens(kept.ids.copy(), kept.trained.copy())  # a view would keep the rest alive


@dataclass(slots=True)
class ChosenTokens:
    """FTPO's extra. The sequence is the context and then the rejected token."""

    ids: list[int]


@dataclass(slots=True)
class Prompt:
    """A prompt's extra. The sequences are the prompt, then the prompt with its hint if any."""

    text: str  # the last user turn
    where: str  # the file and the row, for error messages


@dataclass(slots=True)
class Example:
    """One row of a batch: a chat, a pair, a window of text or a prompt."""

    sequences: list[Tokens]
    row: dict[str, Any] = field(default_factory=dict)  # as it was read, after --columns
    extra: Any = None  # what else the objective needs of this row


def continued(prompt: Sequence[int] | np.ndarray, reply: Sequence[int] | np.ndarray) -> Tokens:
    """A prompt, then a reply to score."""
    ids = np.concatenate([prompt, reply]).astype(np.int32)
    return Tokens(ids, np.arange(len(ids)) >= len(prompt))


def count_scored(examples: Sequence[Example]) -> int:
    return sum(sequence.count for example in examples for sequence in example.sequences)


def marked(sequence: Tokens, tokenizer: Any) -> str:
    """The text, shortened if it is long, with its trained tokens in ⟦⟧."""
    text = ""
    for is_trained, places in groupby(range(len(sequence)), lambda i: sequence.trained[i]):
        words = tokenizer.decode(sequence.ids[list(places)].tolist())
        if len(words) >= 700:
            words = f"{words[:300]} [...] {words[-300:]}"
        text += f"⟦{words}⟧" if is_trained else words
    return text


def load_tokenizer(config: TemplateConfig) -> Any:
    template, trust = config.chat_template, config.trust_remote_code
    try:
        return load.tokenizer(config.model, chat_template=template, trust_remote_code=trust)
    except ValueError as error:
        raise UserError(str(error)) from error


class Encoder:
    """The tokenizer's Rust core, set up to give exact character offsets."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
            raise UserError("the model needs a tokenizer.json and an end-of-text token")
        self.core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.core.no_truncation()
        self.core.no_padding()
        self.core.post_processor = None
        own = [self.core.normalizer] if self.core.normalizer else []
        self.core.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        usual = tokenizer("a")["input_ids"]
        self.bos: list[int] = usual[: usual.index(self.ids("a")[0])]  # none, for many tokenizers
        self.start_tokens = {*self.bos, tokenizer.bos_token_id}  # a template may write its own
        self.adds_space = self.core.encode("a").tokens[0][0] in "▁Ġ"

    def ids(self, text: str) -> list[int]:
        return self.core.encode(Text(text).text).ids

    def fragment(self, text: str) -> list[int]:
        """The ids in mid-text, without the space that SentencePiece adds at a text's start."""
        if not self.adds_space:
            return self.ids(text)
        lead = "0" if text[:1].isspace() else "\n"  # neither merges with what follows
        return self.ids(lead + text)[len(self.ids(lead)) :]

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def __call__(self, texts: Sequence[Text]) -> list[Tokens]:
        encodings = self.core.encode_batch([text.text for text in texts])
        return list(map(self.with_loss_mask, texts, encodings))

    def with_loss_mask(self, text: Text, encoding: Any) -> Tokens:
        """A text is tokenised whole. A token is trained if it covers any trained character."""
        ids = np.array(self.with_bos(encoding.ids) if text.add_bos else encoding.ids, np.int32)
        trained, added = np.zeros(len(ids), bool), len(ids) - len(encoding)
        for start, end in text.spans:
            tokens = range(len(encoding))
            first = bisect_right(tokens, start, key=lambda i: encoding.token_to_chars(i)[1])
            last = bisect_left(tokens, end, key=lambda i: encoding.token_to_chars(i)[0])
            trained[added + first : added + last] = True
        trained[:1] = False  # nothing comes before it
        return Tokens(ids, trained)
