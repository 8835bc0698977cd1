"""What the docs show must work."""

import re
import shutil
import subprocess
import sys

import plain
import pytest
import torch
from helpers import ROOT, assistant, load_model, run, user, write_rows

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def blocks(language, pages=PAGES):
    text = "".join(page.read_text() for page in pages)
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert found
    return found


def test_the_pasted_loop(tmp_path):
    for name in ("losses", "schedules", "ema", "agc"):
        shutil.copy(ROOT / f"lib/{name}.py", tmp_path)
    (code,) = blocks("python", [ROOT / "docs/forking.md"])
    seeded = f"import torch; torch.manual_seed(0)\n{code}"
    subprocess.run([sys.executable, "-E", "-c", seeded], cwd=tmp_path, check=True)


def test_the_walkthroughs_sampler(tiny, monkeypatch, capsys):
    (code,) = blocks("python", [ROOT / "docs/walkthrough.md"])
    monkeypatch.setattr(sys, "argv", ["ask.py", str(tiny), "Mud?"])
    exec(code, {})
    assert capsys.readouterr().out.strip()


def test_the_orpo_fork(tiny, tmp_path):
    source = (ROOT / "train_dpo.py").read_text()
    for diff in blocks("diff"):
        old, new = (
            "".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+"
        )
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "train_orpo.py").write_text(source)
    (row,) = plain.rows("dpo", 1)
    data = write_rows(tmp_path / "rows.jsonl", [row])
    first, second = run(
        tmp_path / "train_orpo.py", tiny, data, tmp_path / "out", "--epochs 2", 2
    ).metrics

    chats = [[user(row["prompt"]), assistant(row[side])] for side in ("chosen", "rejected")]
    p, q = (plain.reply_logps(load_model(tiny), chat).mean().exp() for chat in chats)
    expected = -p.log() - 0.1 * torch.sigmoid((p / (1 - p)).log() - (q / (1 - q)).log()).log()
    assert (
        first["loss"] == pytest.approx(expected.item(), rel=1e-5) and second["loss"] < first["loss"]
    )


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
