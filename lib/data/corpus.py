"""Tokenise a corpus once, in bounded memory, into a cache. Steps read their windows from it."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from .. import ranks
from ..config import BatchConfig
from .dataset import Data, Source
from .fields import Fields, as_text
from .files import DOCUMENTS, data_files, extension, file_digest, open_text
from .tokens import Encoder, Example, Text, Tokens, load_tokenizer

VERSION = 3  # of the cache's format
CHUNK = 1 << 15  # characters tokenised as one string
LAST_WORD_END = re.compile(r".*\w(?=[ \n])", re.DOTALL)  # no token reaches across one
Chunk = tuple[str, bool, bool]  # some text; is it a document's first? its last?


def take_text(row: Fields) -> str:
    if "text" not in row.values:
        raise row.unknown_format("text")
    return Text(as_text(row.take("text"), "text")).text


def document_blocks(source: Source) -> Iterator[Iterable[str]]:
    """Each document, in blocks. A text file is one document, however large."""
    for path in chain.from_iterable(map(data_files, source.paths)):
        if extension(path) in DOCUMENTS:
            with open_text(path) as file:
                yield iter(partial(file.read, CHUNK), "")
        else:
            for _, text in source.parse(take_text, [path]):
                yield [text[i : i + CHUNK] for i in range(0, len(text), CHUNK)]


def documents(paths: Sequence[str], columns: Sequence[str] = ()) -> Iterator[str]:
    """The whole text of each document."""
    return map("".join, document_blocks(Source(list(paths), list(columns))))


def chunk_batches(source: Source) -> Iterator[list[Chunk]]:
    """The documents, cut between words, in batches for the tokenizer to work on in parallel."""
    batch, size = [], 0
    for blocks in document_blocks(source):
        held, is_first = "", True
        for block in blocks:
            if held:
                found = LAST_WORD_END.match(held)
                end = found.end() if found else len(held)
                batch.append((held[:end], is_first, False))
                held, is_first = held[end:], False
            held += block
            size += len(block)
            if size > 16 * CHUNK:
                yield batch
                batch, size = [], 0
        if is_first and not held.strip():
            source.dropped["the text is empty"] += 1
        else:
            batch.append((held, is_first, True))
    yield batch


def write_cache(source: Source, encoder: Encoder, eos: int, folder: Path) -> None:
    """tokens.bin holds the documents end to end; ends.bin, the targets up to each one's end."""
    targets = 0
    with open(folder / "tokens.bin", "wb") as tokens, open(folder / "ends.bin", "wb") as ends:
        for batch in chunk_batches(source):
            # Some tokenizers treat a string's start specially, so later chunks follow a dummy word.
            leads = ["a" if text[0].isspace() and not first else "" for text, first, _ in batch]
            texts = [lead + text for lead, (text, _, _) in zip(leads, batch, strict=True)]
            encodings = encoder.core.encode_batch_fast(texts)
            for encoding, lead, (_, is_first, is_last) in zip(encodings, leads, batch, strict=True):
                ids = encoding.ids[len(encoder.ids(lead)) :] if lead else encoding.ids
                if is_first:
                    ids = encoder.with_bos(ids)
                ends_with_eos = len(ids) > 1 and ids[-1] == eos
                if is_last and not ends_with_eos:
                    ids.append(eos)
                tokens.write(np.array(ids, np.int32).tobytes())
                targets += len(ids) - 1 if is_first else len(ids)
                if is_last:
                    ends.write(np.int64(targets).tobytes())
    summary = {"dropped": source.dropped, "changed": source.changed, "digest": cache_digest(folder)}
    (folder / "summary.json").write_text(json.dumps(summary))


def cache_digest(folder: Path) -> str:
    return file_digest(folder / "tokens.bin") + file_digest(folder / "ends.bin")


def is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / "summary.json").read_text())["digest"] == cache_digest(folder)
    except (OSError, ValueError, KeyError):
        return False


def cache_folder(source: Source, tokenizer: Any) -> Path:
    """The tokens of these files. The folder appears in one rename, and is checked on each use."""
    encoder, eos = Encoder(tokenizer), tokenizer.eos_token_id
    kinds = [extension(file) for path in source.paths for file in data_files(path)]
    parts = [VERSION, encoder.core.to_str(), encoder.bos, eos, kinds, source.files_digest]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plaintune", key)
    with ranks.one_first():
        if not is_intact(folder):
            ranks.say(f"tokenising into {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                write_cache(source, encoder, eos, Path(scratch))
                with suppress(OSError):  # another node got there first
                    Path(scratch).rename(folder)
    return folder


class Windows(Sequence[Example]):
    """Documents are cut, from their own start, into pieces of at most `length` targets.

    A window holds the pieces that begin within its `length` targets of the corpus. So a short
    document is never cut, and windows hold `length` targets on average.
    """

    def __init__(self, folder: Path, length: int) -> None:
        self.tokens = np.memmap(folder / "tokens.bin", np.int32, "r")
        self.ends = np.memmap(folder / "ends.bin", np.int64, "r")
        self.length = length

    def start(self, document: int) -> int:
        return int(self.ends[document - 1]) if document else 0

    def __len__(self) -> int:
        start = self.start(len(self.ends) - 1)
        return start // self.length + (int(self.ends[-1]) - start - 1) // self.length + 1

    def __getitem__(self, window: Any) -> Any:
        if window >= len(self):
            raise IndexError(window)
        low, high, pieces = window * self.length, (window + 1) * self.length, []
        first, last = np.searchsorted(self.ends, [low, high - 1], side="right")
        for document in range(first, min(last + 1, len(self.ends))):
            start, end = self.start(document), int(self.ends[document])
            if start < low:  # skip the pieces that earlier windows hold
                start = low + (start - low) % self.length
            if start < end:
                # Each document holds one token more than it has targets, and so does each piece.
                stop = min(start + self.length, end)
                ids = np.array(self.tokens[start + document : stop + document + 1])
                pieces.append(Tokens(ids, np.arange(len(ids)) > 0))
        return Example(pieces)


def read(source: Source, tokenizer: Any, length: int) -> Source:
    folder = cache_folder(source, tokenizer)
    summary = json.loads((folder / "summary.json").read_text())
    source.dropped, source.changed = Counter(summary["dropped"]), Counter(summary["changed"])
    source.report(kept=(folder / "ends.bin").stat().st_size // 8)
    source.examples = windows = Windows(folder, length)
    source.counts["tokens"] = len(windows.tokens)
    source.digest, source.groups = summary["digest"], np.arange(len(windows))
    source.longest = min(length, int(np.diff(windows.ends, prepend=0).max())) + 1
    return source


def read_corpus(config: BatchConfig) -> Data:
    tokenizer = load_tokenizer(config)
    sources = [read(source, tokenizer, config.max_length) for source in Source.all(config)]
    return Data(config, tokenizer, [tokenizer.eos_token_id], sources)
