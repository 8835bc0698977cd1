# ruff: noqa: F401, F811
"""A file gives the same tokens however it was saved, or an error that names the cause."""

import bz2
import gzip
import json
import lzma

import pytest
from helpers import assistant, user, write_rows
from reading import EVERYTHING, build, texts

from lib.data import documents
from lib.errors import UserError

FLAT = [
    {"instruction": 'Mud, "wet"?\nOr NA;', "input": "Café", "output": "It's wet."},
    {"instruction": "Sand?", "input": None, "output": "Dry."},
]
CALL = {"function": {"name": "silt", "arguments": {"at": "3} {4"}}}
SAMPLES = {
    "flat": ("sft", FLAT),
    "history": ("sft", [row | {"history": [["a", "b"], ["c", "d"]]} for row in FLAT]),
    "calls": ("sft", [{"messages": [user("It's\nmud"), assistant("a", tool_calls=[CALL])]}] * 2),
    "pairs": (
        "dpo",
        [{"prompt": [user("a")], "chosen": assistant("b"), "rejected": assistant("c")}],
    ),
    "ids": ("ftpo", [{"prompt_ids": [5, 66, 7], "rejected_token_id": 8, "chosen_ids": [9, 10]}]),
    "strings": (
        "ftpo",
        [
            {
                "context_with_chat_template": "a",
                "rejected_decoded": " the",
                "multi_chosen_decoded": ["a", "t"],
            }
        ],
    ),
    "text": ("seq", [{"text": "Mud, then\nsand."}, {"text": "007"}]),
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(
    "library, method, name",
    [
        ("pandas", "to_csv", "a.csv"),
        ("pandas", "to_json", "a.json"),
        ("pandas", "to_excel", "a.xlsx"),
        ("pandas", "to_parquet", "a[0].parquet"),
        ("datasets", "to_csv", "a.csv"),
        ("datasets", "to_json", "a.json"),
        ("datasets", "save_to_disk", "saved"),
    ],
)
def test_what_libraries_write_by_default(build, tmp_path, sample, library, method, name):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    if method == "to_excel":
        pytest.importorskip("openpyxl")
    script, rows = SAMPLES[sample]
    table = pandas.DataFrame(rows) if library == "pandas" else datasets.Dataset.from_list(rows)
    getattr(table, method)(str(tmp_path / name))
    data, clean = (build(script, source, template=EVERYTHING) for source in (tmp_path / name, rows))
    assert (data.digest, data.counts) == (clean.digest, clean.counts)


LINES = "".join(json.dumps(row) + "\n" for row in FLAT)
CELLS = '"Mud, ""wet""?\nOr NA;"|Café|It\'s wet.\nSand?||Dry.\n'
SAVED = {
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.JSONL.bz2": bz2.compress(LINES.encode()),
    "a.csv.xz": lzma.compress(f"instruction|input|output\n{CELLS}".encode()),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in FLAT),
    "joined.jsonl": LINES.replace("\n", ""),
    "wrapped.json": json.dumps({"data": FLAT}, indent=1),
    "semicolons.csv": f"Instruction|INPUT|Output\n{CELLS}".replace("|", ";"),
    "tabs.tsv": f"instruction|input|output\n{CELLS}".replace("|", "\t"),
    "spaces.csv": f"instruction|input|output\n{CELLS}".replace("|", ", "),
    "title.csv": f"Soils||\n\ninstruction|input|output\n{CELLS}".replace("|", ","),
    "r.csv": (
        '"","instruction","input","output"\n'
        '"1","Mud, ""wet""?\nOr NA;","Café","It\'s wet."\n"2","Sand?",NA,"Dry."\n'
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_ordinary_files_open(build, tmp_path, name):
    content = SAVED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = build("sft", tmp_path / name)
    assert texts(data) == texts(build("sft", FLAT)) and data.counts["data"]["changed"] == {}


@pytest.mark.parametrize("count", [1, 2])
def test_a_row_may_be_a_bare_chat_and_one_row_is_no_wrapper(build, count):
    messages = [user("Mud?"), assistant("Yes.")]
    row = {"prompt": "Mud?", "completion": "Yes.", "examples": FLAT}
    expected = texts(build("sft", [{"messages": messages}] * count))
    assert len(expected) == count
    assert texts(build("sft", [messages] * count)) == texts(build("sft", [row] * count)) == expected


def test_a_folder_means_its_data_files(build, tmp_path):
    folder = tmp_path / "soils"
    (folder / "more").mkdir(parents=True)
    write_rows(folder / "a.jsonl", [FLAT[0] | {"text": "One."}])
    write_rows(folder / "more/b.json", [FLAT[1] | {"text": "Two."}])
    for name in ("README.md", ".hidden.json", "make.py", "notes.md"):
        (folder / name).write_text("Three.")
    assert texts(build("sft", folder)) == texts(build("sft", FLAT))
    assert list(documents([str(folder)])) == ["One.", "Two.", "Three."]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", LINES.encode("utf-16"), "is UTF-16"),
        ("a.csv", "prompt\nCafé".encode("cp1252"), "is not UTF-8"),
        ("a.jsonl", gzip.compress(LINES.encode()), "is not text; unpack"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "ended before"),
        ("a.json", b'{\n"prompt": "a"\n}\n{\n"prompt" 1}', "line 4: not valid JSON.*line 5"),
        ("a.md", b"# Tides", "plain text is for train_seq.py"),
        ("a.csv", b"prompt,completion\na,b,c", "row 2 has more cells"),
        ("a.tsv", b'prompt\tcompletion\na\t"b" c', "line 2: .*quotes"),
        ("a.csv", b"prompt,prompt,completion\na,b,c", "two columns have the same name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_its_cause(build, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        build("sft", tmp_path / name)
