"""`python -m benchmarks`: its processes, its page, and what it draws from the page."""

import shutil
from contextlib import closing
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import apart, page
from benchmarks.tables import TIMES, Table, comparison
from benchmarks.worker import Failure, Worker

from . import toy

TOY = f"{toy.__name__}.cpu"


@pytest.fixture
def root(tmp_path, monkeypatch):
    shutil.copytree(page.ROOT / "docs", tmp_path / "docs")
    shutil.copy(page.ROOT / "README.md", tmp_path)
    monkeypatch.setattr(page, "ROOT", tmp_path)
    monkeypatch.setattr(page, "PAGE", tmp_path / "docs" / "performance.md")
    return tmp_path


def drawn(root):
    """The README's figures, and the chart's words in order."""
    texts = ElementTree.parse(root / "docs" / "speed.svg").iterfind(".//{*}text")
    return page.blocks(root / "README.md")["headlines"], [text.text for text in texts]


def test_the_chart_and_the_readme_agree_with_the_tables(root):
    before = drawn(root)
    command.main(["--draw"])
    assert drawn(root) == before, "run python -m benchmarks --draw"


def test_a_new_table_reaches_the_chart_and_the_readme_with_its_card_though_it_loses(root):
    times = {name: {"ours": ms, "sort recipe": 1} for name, ms in [("a", 1), ("b", 4)]}
    table = Table("histogram.exact", "", *comparison("ms", times))
    page.write(page.PAGE, table, "`histogram.exact`: Some Card, torch 3")
    command.main(["--draw"])
    readme, chart = drawn(root)
    assert f"| 0.50{TIMES} | 0.25{TIMES} (b) | Some Card |" in readme
    assert {f"0.50{TIMES}", "against torch.sort, in a CUDA graph (Some Card)"} <= set(chart)


def test_a_failed_suite_costs_only_what_it_had_not_measured(root, monkeypatch, capsys):
    def run(_, name, limit):
        if name == "benchmarks.lstm.sizes":
            yield Table("lstm.sizes-inference", "", ["new"], [["1"]]), "Some Card"
            raise Failure("it crashed")
        if name == "benchmarks.conv.cpu":
            yield Table("conv.cpu", "", ["new"], [["2"]]), "Some CPU"

    monkeypatch.setattr(Worker, "run", run)
    before = page.blocks(page.PAGE)
    with pytest.raises(SystemExit, match=r"stand: lstm\.sizes$"):
        command.main(["lstm.sizes", "CONV", "--skip", "layers"])
    after = page.blocks(page.PAGE)
    assert [name for name in before if after[name] != before[name]] == [
        "lstm.sizes-inference",
        "conv.cpu",
    ]
    assert page.read(page.PAGE, "conv.cpu") == (
        Table("conv.cpu", "", ["new"], [["2"]]),
        "`conv.cpu`: Some CPU",
    )
    printed = capsys.readouterr().out
    assert "skipped" in printed and "conv.layers" not in printed


def test_with_a_page_of_ones_own_nothing_else_changes(root, monkeypatch):
    table = Table("conv.layers", "", ["new"], [["1"]])
    monkeypatch.setattr(Worker, "run", lambda *_: [(table, "Some Card")])
    before = page.PAGE.read_text(), drawn(root)
    command.main(["conv.layers", "--page", str(root / "mine.md")])
    assert page.read(root / "mine.md", "conv.layers")[0] == table
    assert (page.PAGE.read_text(), drawn(root)) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cnn"], "'cnn' names none of lstm.float16"),
        (["--limit", "0"], "not a positive number"),
        (["--page", "README.md"], "is not a copy"),
        (["--page", "missing/page.md"], "No such file"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(root, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(root)
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("ending", "status"), [("raises", 1), ("crashes", -9)])
def test_a_worker_delivers_the_tables_before_a_failure(monkeypatch, ending, status):
    monkeypatch.setenv("TOY_ENDING", ending)
    with closing(Worker()) as worker:
        tables = worker.run(TOY, None)
        assert "thread" in next(tables)[1]
        with pytest.raises(Failure, match=f"status {status}$"):
            next(tables)


def test_a_worker_that_hangs_is_replaced_and_a_good_one_is_kept(monkeypatch):
    with closing(Worker()) as worker:
        monkeypatch.setenv("TOY_ENDING", "hangs")
        with pytest.raises(Failure, match=r"stopped after 0\.2 s"):
            list(worker.run(TOY, 0.2))
        monkeypatch.setenv("TOY_ENDING", "returns")
        [(first, _)], [(second, _)] = worker.run(TOY, None), worker.run(TOY, None)
        assert first.rows == second.rows


def test_cases_in_processes_of_their_own_take_turns():
    first, second, third = sorted(apart.each_apart(toy.times_of_a_turn, [1, 2, 3]))
    assert first[1] <= second[0] and second[1] <= third[0]


def test_a_bad_case_does_not_leave_the_others_waiting():
    with pytest.raises(ValueError, match="a bad case"):
        apart.each_apart(toy.times_of_a_turn, ["good", "bad"])
