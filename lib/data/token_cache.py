"""Tokenise a corpus once, in bounded memory, into files that later runs map."""

import hashlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import ranks
from ..errors import error_context
from . import formats
from .dataset import Counts
from .files import file_digest, open_text, records
from .messages import text
from .tokens import Encoder, Text

FORMAT = 2  # of the cache; part of its key
CHUNK = 1 << 15  # characters tokenised as one string
LAST_WORD_END = re.compile(r".*\w(?=[ \n])", re.DOTALL)  # no token reaches across one


def document_blocks(paths: Sequence[str], columns: Sequence[str]) -> Iterator[Iterable[str]]:
    """Each document, in blocks. A .txt file is one document, however large."""
    for path in paths:
        if Path(path).suffix.lower() == ".txt":
            with open_text(path) as file:
                yield iter(partial(file.read, CHUNK), "")
            continue
        for where, row in records(path, columns):
            with error_context(where, UnicodeError):
                if "text" not in row:
                    raise formats.unknown(row, "text")
                whole = Text(text(row["text"], "text")).text
            yield [whole[i : i + CHUNK] for i in range(0, len(whole), CHUNK)]


def documents(paths: Sequence[str], columns: Sequence[str] = ()) -> Iterator[str]:
    """The whole text of each document."""
    return ("".join(blocks) for blocks in document_blocks(paths, columns))


def chunks(blocks: Iterable[str]) -> Iterator[tuple[str, bool, bool]]:
    """The same text, cut between words: each piece, whether it is the first, and the last."""
    held, first = "", True
    for block in blocks:
        if held:
            end = found.end() if (found := LAST_WORD_END.match(held)) else len(held)
            yield held[:end], first, False
            held, first = held[end:], False
        held += block
    if not first or held.strip():
        yield held, first, True


def write_cache(
    paths: list[str], columns: list[str], encoder: Encoder, eos: int, folder: Path
) -> None:
    """tokens.bin holds the documents end to end; ends.bin, the targets up to each one's end."""
    counts = Counts()

    def batches() -> Iterator[list[tuple[str, bool, bool]]]:
        batch, size = [], 0
        for blocks in document_blocks(paths, columns):
            kept = counts.kept
            for chunk in chunks(blocks):
                batch.append(chunk)
                size, counts.kept = size + len(chunk[0]), kept + 1
                if size > 16 * CHUNK:
                    yield batch
                    batch, size = [], 0
            counts.dropped += Counter({"the text is empty": int(counts.kept == kept)})
        yield batch

    # Some tokenizers treat a string's start specially, so a later piece follows a throwaway word.
    skip, targets, start, longest = len(encoder.ids("a")), 0, 0, 0
    with open(folder / "tokens.bin", "wb") as tokens, open(folder / "ends.bin", "wb") as ends:
        for batch in batches():
            led = [not first and piece[0].isspace() for piece, first, _ in batch]
            texts = ["a" * lead + piece for lead, (piece, _, _) in zip(led, batch, strict=True)]
            encoded = encoder.core.encode_batch_fast(texts)
            for found, lead, (_, first, last) in zip(encoded, led, batch, strict=True):
                ids = encoder.with_bos(found.ids) if first else found.ids[skip * lead :]
                ids += [eos] * (last and (len(ids) < 2 or ids[-1] != eos))
                tokens.write(np.array(ids, np.int32).tobytes())
                targets += len(ids) - first
                if last:
                    ends.write(np.int64(targets).tobytes())
                    longest, start = max(longest, targets - start), targets
    digest = ""
    for path in (folder / "tokens.bin", folder / "ends.bin"):
        digest += file_digest(path)
    (folder / "counts.json").write_text(
        json.dumps(vars(counts) | {"digest": digest, "longest": longest})
    )


def cached(paths: list[str], columns: list[str], files_digest: str, tokenizer: Any) -> Path:
    """The folder for these files and this tokenizer. It appears in one rename, when whole."""
    encoder, eos = Encoder(tokenizer), tokenizer.eos_token_id
    suffixes = [Path(path).suffix.lower() for path in paths]
    parts = [FORMAT, encoder.core.to_str(), encoder.bos, eos, suffixes, files_digest]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plaintune", key)
    with ranks.one_first():
        if not folder.exists():
            ranks.say(f"tokenising into {folder}")
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                write_cache(paths, columns, encoder, eos, Path(scratch))
                with suppress(OSError):  # another node got there first
                    Path(scratch).rename(folder)
    return folder
