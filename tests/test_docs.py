"""Runs every example in the docs and docstrings, and the example scripts."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import highway_ext
from highway_ext import faults
from highway_ext.compat import allennlp, scipy, skimage, stanza

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
del BLOCKS["install.md"]  # Its examples compile, so scripts/installs runs them.
PUBLIC = [getattr(highway_ext, name) for name in highway_ext.__all__]
PUBLIC += [getattr(faults, name) for name in faults.__all__]
PUBLIC += [scipy.convolve2d, skimage.match_histograms, allennlp.AugmentedLstm, stanza.HighwayLSTM]
DOCUMENTED = [item for item in PUBLIC if ">>>" in (item.__doc__ or "")]


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in "".join(BLOCKS[page]), "an example should show what comes out"
    exec("\n".join(BLOCKS[page]), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().split("## Docs")[1]
    assert sorted(re.findall(r"\(docs/(\w+\.md)\)", table)) == [page.name for page in PAGES[1:]]


@pytest.mark.parametrize(
    "item", DOCUMENTED, ids=lambda item: "stanza" if item is stanza.HighwayLSTM else item.__name__
)
def test_a_docstrings_example_holds(item):
    names = vars(highway_ext) | vars(faults) | {"np": np, "torch": torch, item.__name__: item}
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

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


def test_the_tagger_reads_text_that_windows_saved(run_example, tmp_path):
    text = (ROOT / "LICENSE").read_text() + " Café."
    scores = set()
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"):
        (tmp_path / "text").write_text(text, encoding, newline=newline)
        scores.add(run_example("train_tagger.py", tmp_path / "text", "--steps", 1).split("F1")[1])
    assert len(scores) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "too short"), (b"Too short.", "too short"), (b"\xff", "utf-8")],
)
def test_the_tagger_refuses_a_file_that_it_cannot_use(run_example, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example("train_tagger.py", tmp_path / "text")


def test_the_colour_example_reads_any_picture_and_writes_a_figure(run_example, tmp_path):
    Image.linear_gradient("L").convert("P").save(tmp_path / "grey.gif")
    for pictures in [], [tmp_path / "grey.gif"]:
        run_example("match_colors.py", *pictures, "--output", tmp_path / "figure.png")
        with Image.open(tmp_path / "figure.png") as figure:
            assert figure.size == (900, 440)
    with pytest.raises(SystemExit, match="not a picture"):
        run_example("match_colors.py", ROOT / "LICENSE")


def test_the_quantized_resnet_stays_close_to_the_float_one(run_example, device):
    pytest.importorskip("timm")
    sizes = "--calibration", 8, "--crops", 8, "--size", 32
    with torch.backends.cudnn.flags(enabled=True):  # It restores the flags that the example sets.
        printed = run_example(
            "quantize_resnet.py", "test_resnet", "--random-weights", "--device", device, *sizes
        )
    assert "speed-up" in printed
    for name in "highway_ext", "ONNX Runtime":
        assert float(re.search(name + r".*cosine (\S+)", printed)[1]) > 0.99


def test_the_fault_example_draws_its_figure_and_checks_each_finding(run_example, device, tmp_path):
    pytest.importorskip("timm")
    sizes = "--samples", 200, "--crops", 8, "--size", 32, "--output", tmp_path / "figure.png"
    printed = run_example(
        "fault_campaign.py", "test_resnet", "--random-weights", "--device", device, *sizes
    )
    assert printed.count("published:") == 5 and (tmp_path / "figure.png").stat().st_size
    harm = {name: float(found) for name, found in re.findall(r"  (.+): ([\d.]+)%", printed)}
    assert harm["weight, bit 30 stuck at 1"] > harm["weight, mantissa"]
