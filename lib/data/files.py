"""Files to records: JSON Lines, JSON arrays, CSV, Parquet and Hub datasets."""

import csv
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from .. import ranks
from ..errors import UserError, error_context

Record = dict[str, Any]
MAX_ROW = 8_000_000  # characters: about two million tokens
TOO_LONG = f"the row has over {MAX_ROW:,} characters; split it"
HUB_DATASET = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[^:]+){0,2}")
MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from)"')  # in a CSV cell
EXTENSIONS = (".json", ".jsonl", ".csv", ".parquet", ".txt")


class Dropped(Exception):
    """A well-formed row with nothing to learn from. It is counted under this reason."""


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def parse_json(text: str) -> Any:
    with error_context("not valid JSON", ValueError, RecursionError):
        return json.loads(text)


def json_rows(path: str) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            text = file.read()
            with error_context(path):
                yield from ((f"row {n}", row) for n, row in enumerate(parse_json(text), 1))
            return
        for n, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), 1):
            with error_context(f"{path}, line {n}"):
                if len(line) > MAX_ROW:
                    raise UserError(TOO_LONG)
                if line.strip():
                    yield f"line {n}", parse_json(line.rstrip())


def csv_rows(path: str) -> Iterator[tuple[str, Any]]:
    """The standard library reads every cell as text, so 007 and NA stay as they were typed."""
    csv.field_size_limit(MAX_ROW)
    with open_text(path) as file, error_context(path, csv.Error):
        for n, row in enumerate(csv.DictReader(file, strict=True), 2):
            if None in row:
                raise UserError(f"row {n} has more cells than the header; separate them by commas")
            if any(row.values()):
                with error_context(f"row {n}"):
                    chats = {k: parse_json(v) for k, v in row.items() if MESSAGES.match(v or "")}
                yield f"row {n}", row | chats


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, set to null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def arrow_rows(source: str) -> Iterator[tuple[str, Any]]:
    with error_context(
        f"{source}: Parquet files and Hub datasets need `pip install datasets`", ImportError
    ):
        import datasets
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    with error_context(f"cannot read {source} as a file or a Hub dataset", Exception):
        if Path(source).is_file():
            rows = datasets.Dataset.from_parquet(source)
        else:
            name, *rest = source.split(":")  # OWNER/NAME[:CONFIG]:SPLIT
            rows = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else "train")
    return ((f"row {n}", dict.fromkeys(row) | without_nulls(row)) for n, row in enumerate(rows, 1))


def records(source: str, columns: Sequence[str] = ()) -> Iterator[tuple[str, Record]]:
    """Each record, after the words that locate it for an error message.

    `columns` renames fields, and holds strings of the form OLD=NEW.
    """
    with error_context("--columns takes OLD=NEW", ValueError):
        renames = dict(pair.split("=") for pair in columns)
    extension = Path(source).suffix.lower()
    if Path(source).is_file():
        rows = {".csv": csv_rows, ".parquet": arrow_rows}.get(extension, json_rows)(source)
    elif Path(source).is_dir():
        raise UserError(f"{source} is a folder; name its files, as in {Path(source, '*.jsonl')}")
    elif HUB_DATASET.fullmatch(source) and extension not in EXTENSIONS:
        rows = arrow_rows(source)
    else:
        raise UserError(f"{source}: no such file")
    unseen = set(renames)
    for place, row in rows:
        where = f"{source}, {place}"
        if not isinstance(row, dict):
            raise UserError(f'{where}: a row must be an object, such as {{"messages": [...]}}')
        if len(str(row)) > MAX_ROW:
            raise UserError(f"{where}: {TOO_LONG}")
        kept = {key: value for key, value in row.items() if key not in renames}
        renamed = {new: row[old] for old, new in renames.items() if old in row}
        unseen -= row.keys()
        yield where, kept | renamed
    for name in unseen:
        # Not an error: one --columns serves every file of a run, and they may differ.
        ranks.say(f"{source}: no row has the field {name} that --columns renames")


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(sources: list[str], columns: list[str]) -> str:
    """Of the input before it is interpreted, so a change in how rows are read leaves it alone."""
    state = hashlib.sha256(repr(columns).encode())
    for source in sources:
        if Path(source).is_file():
            state.update(file_digest(source).encode())
        else:
            for _, row in records(source):
                state.update(repr(row).encode())
    return state.hexdigest()
