"""From files, folders and Hub datasets to rows."""

import bz2
import csv
import glob
import gzip
import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from .. import ranks
from ..errors import UserError, error_context
from .fields import Record, field_name
from .messages import decode_messages, is_messages

Rows = Iterator[tuple[str, Any]]  # each row's place in its file, and the row
MAX_ROW = 8_000_000  # characters: about two million tokens
HUB_DATASET = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[^:]+){0,2}")
DECOMPRESS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DOCUMENTS = (".txt", ".md")
EXTENSIONS = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".arrow",
    *DOCUMENTS,
)
# Every format of row has one of these, which tells a header from a title, and a row from a wrapper.
MAIN_FIELDS = {"messages", "conversations", "instruction", "prompt", "question", "input", "chosen"}
MAIN_FIELDS |= {"text", "prompt_ids", "context_with_chat_template"}
VALUE_START = re.compile(r"[^\s,\ufeff]")
NOT_JSON = "a table must be named .csv or .tsv, and plain text is for train_seq.py"
BARE_NA = re.compile(r'("[^"]*")|(?<![^,;\t\n])NA(?![^,;\t\n])')


def extension(path: str | Path) -> str:
    """.jsonl, for both a.jsonl and a.JSONL.gz."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in DECOMPRESS else name.suffix


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    opener = DECOMPRESS.get(Path(path).suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        if error.object.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UserError(f"{path} is UTF-16, not UTF-8; save it as UTF-8") from None
        if b"\0" in error.object:
            kinds = " ".join([*EXTENSIONS, *DECOMPRESS])
            raise UserError(f"{path} is not text; unpack, convert or rename it: {kinds}") from None
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (EOFError, OSError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def json_values(path: str) -> Rows:
    """Each value in a stream of them. JSON Lines are read a line at a time."""
    decoder = json.JSONDecoder()
    with open_text(path) as file:
        for number, text in enumerate(file, 1):
            line, start, end = number, 0, 0
            while found := VALUE_START.search(text, end):
                line += text.count("\n", start, found.start())
                start = found.start()
                try:
                    value, end = decoder.raw_decode(text, start)
                    yield f"line {line}", value
                except json.JSONDecodeError as error:
                    if error.pos == len(text) and (rest := file.read()):  # it has several lines
                        text += rest
                        continue
                    cause = f"{error.msg}: line {number + error.lineno - 1}, column {error.colno}"
                    if found[0] not in "[{":
                        cause = f"it starts {text[start : start + 20]!r}; {NOT_JSON}"
                    raise UserError(f"{path}, line {line}: not valid JSON ({cause})") from None


def unwrap(value: Any, known: set[str]) -> list[Any]:
    """The rows in a file that holds one JSON value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not is_messages(value) else [value]
    if all(isinstance(cells, dict) and "".join(cells).isdigit() for cells in value.values()):
        labels: Any = next(iter(value.values()), [])  # pandas writes {column: {row label: cell}}
        return [{name: cells.get(label) for name, cells in value.items()} for label in labels]
    lists = [key for key, v in value.items() if isinstance(v, list) and v and type(v[0]) is dict]
    if len(lists) != 1 or known & set(map(field_name, value)) or is_messages(value[lists[0]]):
        return [value]
    rows = value.pop(lists[0])  # {"data": [...]}, whose other fields apply to every row
    return [value | row if isinstance(row, dict) else row for row in rows]


def json_rows(path: str, known: set[str]) -> Rows:
    values = json_values(path)
    first_two = list(islice(values, 2))
    if len(first_two) == 1 and (rows := unwrap(first_two[0][1], known)) != [first_two[0][1]]:
        return ((f"row {n}", row) for n, row in enumerate(rows, 1))
    return chain(first_two, values)


def find_header(lines: Iterable[str], known: set[str]) -> int | None:
    """The index of the first line that names a known field. A title may come before it."""
    for index, line in enumerate(lines):
        if known & {field_name(cell.strip('" \n')) for cell in re.split("[,;\t|]", line)}:
            return index
    return None


def table_rows(table: Iterator[Sequence[Any]], header_row: int) -> Rows:
    header = next(table, [])
    names = [str(cell or "").strip() or f"column_{n}" for n, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UserError(f"two columns have the same name: {', '.join(names)}")
    for n, cells in enumerate(table, header_row + 1):
        if any(cells[len(names) :]):
            cause = "quote text that holds the separator, and start the file with its header"
            raise UserError(f"row {n} has more cells than the header ({', '.join(names)}); {cause}")
        if cells != header and any(cell not in ("", None) for cell in cells):
            pairs = list(zip_longest(names, cells[: len(names)]))
            if not header[0] and str(cells[0]).isdigit():  # the row number, from pandas or R
                del pairs[0]
            yield f"row {n}", {k: decode_messages(cell, f"row {n}: {k}") for k, cell in pairs}


def csv_rows(path: str, known: set[str]) -> Rows:
    """The standard library reads every cell as text, so 007 and NA stay as they were typed."""
    csv.field_size_limit(MAX_ROW)
    with open_text(path) as file, error_context(path):
        top = list(islice(file, 20)) or [""]
        start = find_header(top, known) or 0
        header = top[start]
        lines: Iterable[str] = chain(top[start:], file)
        if header.startswith('"'):  # R quotes all text, and writes a missing value as a bare NA
            lines = io.StringIO(BARE_NA.sub(r"\1", "".join(lines)))
        separator = max("\t,;|" if extension(path) == ".tsv" else ",;\t|", key=header.count)
        is_spaced = f"{separator} " in header
        table = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            yield from table_rows(table, start + 1)
        except csv.Error as error:
            raise UserError(f"line {start + table.line_num}: {error}; check its quotes") from None


def excel_rows(path: str, known: set[str]) -> Rows:
    with error_context(f"{path}: Excel files need `pip install openpyxl`", ImportError):
        import openpyxl  # type: ignore[import-untyped]
    with error_context(path, Exception):
        sheets = [list(sheet.values) for sheet in openpyxl.load_workbook(path, data_only=True)]
        starts = [find_header((",".join(map(str, r)) for r in s[:20]), known) for s in sheets]
        found = [i for i, start in enumerate(starts) if start is not None] or [0]
        if len(found) > 1:
            raise UserError("several sheets hold rows; save the one to train on by itself")
        start = starts[found[0]] or 0
        yield from table_rows(iter(sheets[found[0]][start:]), start + 1)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, set to null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def arrow_rows(source: str, known: set[str]) -> Rows:
    with error_context(f"{source}: reading it needs `pip install datasets`", ImportError):
        import datasets
    datasets.disable_progress_bars()
    with error_context(f"cannot read {source} as a file or a Hub dataset", Exception):
        if Path(source).is_dir():
            rows = datasets.load_from_disk(source)
        elif extension(source) == ".parquet":
            rows = datasets.Dataset.from_parquet(glob.escape(source))
        elif extension(source) == ".arrow":
            rows = datasets.Dataset.from_file(source)
        else:
            name, *rest = source.split(":")  # OWNER/NAME[:CONFIG]:SPLIT
            rows = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else "train")
        for n, row in enumerate(rows, 1):
            yield f"row {n}", dict.fromkeys(row) | without_nulls(row)


READERS: dict[str, Any] = {".csv": csv_rows, ".tsv": csv_rows, ".xlsx": excel_rows}
READERS |= {".parquet": arrow_rows, ".arrow": arrow_rows}


def data_files(source: str) -> list[str]:
    """The data files in a folder, at any depth. Any other source stands for itself."""
    path = Path(source)
    if not path.exists() and (extension(path) in EXTENSIONS or not HUB_DATASET.fullmatch(source)):
        raise UserError(f"{source}: no such file")
    if (path / "dataset_dict.json").exists():  # this and state.json are save_to_disk's
        return data_files(str(path / "train"))
    if not path.is_dir() or (path / "state.json").exists():
        return [source]
    entries = [p for p in sorted(path.iterdir()) if not re.match("[._~]|README|LICENSE", p.name)]
    entries = [p for p in entries if p.is_dir() or extension(p) in EXTENSIONS]
    return [file for entry in entries for file in data_files(str(entry))]


def without_keys(value: Any, names: set[str]) -> Any:
    """Remove these keys from a row and its messages. A tool's arguments are data, and stay."""
    if isinstance(value, list):
        return [without_keys(item, names) for item in value]
    if not names or not isinstance(value, dict) or value.keys() & {"arguments", "properties"}:
        return value
    return {k: without_keys(v, names) for k, v in value.items() if field_name(k) not in names}


def records(source: str, columns: Sequence[str] = ()) -> Iterator[tuple[str, Record]]:
    """Each row, after the words that locate it. In `columns`, OLD=NEW renames and OLD= removes."""
    with error_context("--columns takes OLD=NEW", ValueError):
        pairs = dict(pair.split("=") for pair in columns)
    renames = {field_name(old): new for old, new in pairs.items() if new}
    removed = {field_name(old) for old, new in pairs.items() if not new}
    unseen = set(renames)
    for path in data_files(source):
        if path != source and extension(path) in DOCUMENTS:
            continue
        read = READERS.get(extension(path), json_rows) if Path(path).is_file() else arrow_rows
        for place, row in read(path, MAIN_FIELDS | set(renames)):
            where = f"{path}, {place}"
            if isinstance(row, list) and is_messages(row):
                row = {"messages": row}
            if not isinstance(row, dict):
                raise UserError(f'{where}: a row must be an object, such as {{"messages": [...]}}')
            if len(str(row)) > MAX_ROW:
                raise UserError(f"{where}: the row has over {MAX_ROW:,} characters; split it")
            if columns:
                keys = {field_name(key): key for key in row}
                unseen -= keys.keys()
                moved = {new: row.pop(keys[old]) for old, new in renames.items() if old in keys}
                row = without_keys(row | moved, removed)
            yield where, row
    for name in unseen:  # not an error: one --columns serves every file of a run
        ranks.say(f"{source}: no row has the field {name} that --columns renames")


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(sources: list[str], columns: list[str]) -> str:
    """Of the input before it is interpreted, so a change in how rows are read leaves it alone."""
    state = hashlib.sha256(repr(columns).encode())
    for path in chain.from_iterable(map(data_files, sources)):
        if Path(path).is_file():
            state.update(file_digest(path).encode())
        else:
            for _, row in arrow_rows(path, set()):
                state.update(repr(row).encode())
    return state.hexdigest()
