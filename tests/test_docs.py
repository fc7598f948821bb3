"""Runs every example in the docs and docstrings, the example scripts and the benchmarks."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import lstm as lstm_benchmark
from highway_ext.lstm import _module

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in "".join(BLOCKS[page]), "an example should show what comes out"
    exec("\n".join(BLOCKS[page]), {})


@pytest.mark.parametrize("module", [_module], ids=lambda module: module.__name__)
def test_docstring_examples_hold(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_tagger_learns(run_example):
    printed = run_example("train_tagger.py", "--steps", 80)
    assert "tokens/s" in printed
    # Putting a space after every character would score about 0.3.
    assert float(re.search(r"held-out F1 (\S+)", printed)[1]) > 0.6


def test_the_tagger_reads_text_however_it_was_saved(run_example, tmp_path):
    text = (ROOT / "LICENSE").read_text() + " Café."
    scores = set()
    for encoding, newline in (
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\n"),
        ("cp1252", "\r"),
    ):
        (tmp_path / "text").write_text(text, encoding, newline=newline)
        scores.add(run_example("train_tagger.py", tmp_path / "text", "--steps", 1).split("F1")[1])
    assert len(scores) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "empty"), (b"Too short.", "too short"), (b"\0\1\2", "binary")],
)
def test_the_tagger_refuses_a_file_that_it_cannot_use(run_example, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example("train_tagger.py", tmp_path / "text")


def test_the_lstm_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lstm", "--suites", "cpu", "--shapes", "2,3,4,2,3"])
    lstm_benchmark.main()
    assert capsys.readouterr().out.count("| 2,3,4,2,3 |") == 2
