"""Runs every example in the docs and docstrings, and the example scripts."""

import doctest
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import highway_ext
from highway_ext import faults, jit
from highway_ext.compat import allennlp, scipy, skimage, stanza

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")])
}
BLOCKS = {page: re.findall(r"```python\n(.*?)```", text, re.S) for page, text in PAGES.items()}
del BLOCKS["docs/guide/extensions.md"]  # Its examples compile, so scripts/installs runs them.
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (highway_ext, faults, jit, allennlp, scipy, skimage, stanza)
    for name in module.__all__
}
# The compiled module's functions are documented in its stub, which runs as Python.
STUB = {"__package__": "highway_ext"}
exec((ROOT / "highway_ext" / "native.pyi").read_text(), STUB)
PUBLIC |= {f"highway_ext.native.{n}": STUB[n] for n in dir(highway_ext.native) if n[0] != "_"}
CALLABLES = {name: item for name, item in PUBLIC.items() if callable(item)}


def examples_of(name):
    """The docstrings that have one: its own and, for a class, its members'."""
    item = PUBLIC[name]
    members = inspect.getmembers(item) if inspect.isclass(item) else []
    ours = [part for key, part in members if not hasattr(torch.nn.Module, key) or key in vars(item)]
    texts = [part.__doc__ for part in [item, *ours] if isinstance(part.__doc__, str)]
    return [text for text in texts if ">>>" in text]


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in "".join(BLOCKS[page]), "an example should show what comes out"
    exec("\n".join(BLOCKS[page]), {})


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / (path or Path(page).name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_pages_that_the_code_names_exist():
    folders = "benchmarks", "csrc", "examples", "highway_ext"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    text = "".join(
        p.read_text() for p in sources if p.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")
    )
    named = set(re.findall(r"docs/[\w/]+\.md", text))
    assert named and named <= set(PAGES)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w/]+\.md)\)", PAGES["README.md"].split("## Docs")[1])
    assert {*listed, "docs/index.md"} == {page for page in PAGES if page.startswith("docs/")}


def test_the_site_builds_with_an_entry_for_every_public_name(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    html = "".join(page.read_text() for page in (tmp_path / "reference").glob("*.html"))
    assert [name for name in PUBLIC if html.count(f'id="{name}"') != 1] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_has_arguments_returns_and_an_example(name):
    item = CALLABLES[name]
    text = inspect.cleandoc(item.__doc__ or "")
    sections = dict(re.findall(r"^(\w+):\n((?:(?: .*)?\n)*)", text + "\n", re.M))
    # The fields of a record are its arguments.
    entries = sections.get("Args") or sections.get("Attributes", "")
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:]*):", entries, re.M)))
    arguments = set(inspect.signature(item).parameters)
    assert arguments == set(described) if "Args" in sections else arguments <= set(described)
    returns = not inspect.isclass(item) and item.__annotations__["return"] not in (None, "None")
    assert "Returns" in sections or not returns
    assert ">>>" in sections.get("Example", "")


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC if examples_of(name) and name != "highway_ext.jit.load"]
)
def test_a_docstrings_examples_hold(name, tmp_path, monkeypatch):
    """That of jit.load compiles, so scripts/installs runs it."""
    monkeypatch.chdir(tmp_path)
    names = vars(highway_ext) | vars(faults) | {"np": np, "torch": torch, "nn": torch.nn}
    if ".compat." in name:
        names[PUBLIC[name].__name__] = PUBLIC[name]
    for text in examples_of(name):
        example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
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


def test_the_policy_learns_to_remember_its_cue(run_example):
    printed = run_example("train_policy.py")
    # Without a memory it would be right in a quarter of the episodes.
    assert float(re.findall(r"([\d.]+)% right", printed)[-1]) > 90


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
        assert float(re.search(name + r".*logits (\S+)%", printed)[1]) < 14  # a cosine of 0.99


def test_the_fault_example_draws_its_figure_and_checks_each_finding(run_example, device, tmp_path):
    pytest.importorskip("timm")
    sizes = "--samples", 200, "--crops", 8, "--size", 32, "--output", tmp_path / "figure.png"
    printed = run_example(
        "fault_campaign.py", "test_resnet", "--random-weights", "--device", device, *sizes
    )
    assert printed.count("published:") == 5 and (tmp_path / "figure.png").stat().st_size
    harm = {name: float(found) for name, found in re.findall(r"  (.+): ([\d.]+)%", printed)}
    assert harm["weight, bit 30 stuck at 1"] > harm["weight, mantissa"]


def test_the_vit_example_ranks_each_kind_of_layer_and_gives_a_verdict(run_example, device):
    pytest.importorskip("timm")
    options = "--random-weights", "--device", device, "--samples", 10, "--crops", 2, "--size", 160
    printed = run_example("rank_vit_layers.py", "test_vit", *options)
    harm = [float(found) for found in re.findall(r"^  \D+ ([\d.]+)%", printed, re.M)]
    assert len(harm) == 14 and harm[:7] == sorted(harm[:7], reverse=True) and harm[0] > 0
    assert len(re.findall(r"^(agrees|disagrees|undecided):", printed, re.M)) == 2
    with pytest.raises(SystemExit, match="one of timm's ViTs"):
        run_example("rank_vit_layers.py", "test_resnet", *options)
