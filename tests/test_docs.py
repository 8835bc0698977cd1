"""What the docs show must work."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest
from helpers import ROOT, run

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def blocks(language, pages=PAGES):
    text = "".join(page.read_text() for page in pages)
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "block, files", [(0, ["losses", "schedules", "ema", "agc"]), (1, ["load", "prefix_tree"])]
)
def test_the_pasted_files_work_in_an_empty_folder(block, files, tiny, tmp_path):
    for name in files:
        assert not re.search(r"^\s*from (\.|lib)", (ROOT / f"lib/{name}.py").read_text(), re.M)
        shutil.copy(ROOT / f"lib/{name}.py", tmp_path)
    code = blocks("python", [ROOT / "docs/forking.md"])[block]
    seeded = f"import torch; torch.manual_seed(0)\n{code}"
    subprocess.run([sys.executable, "-E", "-c", seeded, tiny], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "page, script", [("README.md", "train_dpo.py"), ("docs/forking.md", "examples/train_kto.py")]
)
def test_the_code_that_a_page_quotes_is_the_scripts(page, script):
    source = (ROOT / script).read_text()
    for code in blocks("py", [ROOT / page]):
        assert any(textwrap.indent(code, " " * depth) in source for depth in (4, 8)), code


@pytest.mark.parametrize("script", ["seq", "sft", "dpo", "ftpo", "distill"])
def test_every_form_of_row_shown_is_kept(script, tiny, tmp_path):
    (rows,) = blocks(f"json {script}")
    (tmp_path / "rows.jsonl").write_text(rows)
    output = run(script, tiny, tmp_path / "rows.jsonl", tmp_path / "out", "--dry-run").output
    count = len(rows.splitlines())
    assert f"{count} rows read, {count} kept" in output and "unused" not in output


def test_links_and_the_map_of_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    readme = PAGES[0].read_text()
    assert not [path for path in ROOT.glob("lib/[!_]*.py") if f"`{path.stem}`" not in readme]
