"""The NVBitFI folder, driven as NVBitFI's scripts drive it, but with no NVBit."""

import ast
import logging
import math
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import instrument
from highway_ext.faults import write_nvbitfi_app
from highway_ext.faults.nvbitfi import _folder as writer

from .campaigns import Around, images, small_cnn

LOGS = "diff.log", "stdout_diff.log", "stderr_diff.log", "special_check.log"
AWKWARD = 'it\'s "a" $(touch ran) `touch ran` {x} é=1'

# DAMAGE stands in for the injector.
PROGRAM = """\
#!/bin/sh
printf 'argument %s\\n' "$@"
echo "time $(date +%N)"
echo "answer ${ANSWER:-42}"
echo "${DATA:-data}" >"$1"
eval "$DAMAGE"
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.rglob("ran"))


def script(name, text=PROGRAM):
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    return Path(name)


def run_as_nvbitfi(entry, preload=""):
    """The outcome that NVBitFI reads from the logs that are not empty."""
    [(folder, _, binaries, _, _)] = entry.values()
    place = Path(f"run{len(os.listdir())}")
    place.mkdir()
    environment = os.environ | {"APP_DIR": folder, "BIN_DIR": binaries, "PRELOAD_FLAG": preload}
    for name in "run.sh", "sdc_check.sh":
        subprocess.run([Path(folder, name)], cwd=place, env=environment, capture_output=True)
    diff, stdout, stderr, special = ((place / log).stat().st_size > 0 for log in LOGS)
    if diff:
        return "critical"  # "SDC: Output file is different"
    if stdout:
        return "a class that should not occur"
    if stderr:
        return "crash"  # "Pot DUE: Stderr is different"
    return "tolerable" if special else "masked"  # "SDC: App specific check failed"


@pytest.fixture
def program_entry():
    with pytest.warns(UserWarning, match="to a shell unquoted"):
        return write_nvbitfi_app(
            f"app {AWKWARD}",
            command=[script(AWKWARD), f"out {AWKWARD}", "", "two\nlines"],
            outputs=f"out {AWKWARD}",
            ignored_lines="^time |'$(touch ran)",
            critical_lines="^answer",
        )


@pytest.mark.parametrize(
    ("preload", "outcome"),
    [
        ("", "masked"),
        ("DAMAGE='echo :::Injecting into a kernel:::'", "masked"),
        ("DATA=dada", "tolerable"),
        ("DAMAGE='printf \\\\0'", "tolerable"),
        ("DAMAGE='rm out*'", "critical"),
        ("ANSWER=43", "critical"),
        ("ANSWER=43 DAMAGE='echo oops >&2'", "critical"),
        ("DATA=dada DAMAGE='echo oops >&2'", "crash"),
        ("DAMAGE='kill -9 $$'", "crash"),
        ("ANSWER=43 DAMAGE='rm out*; exit 1'", "crash"),
        ("ANSWER=43 DAMAGE='kill -9 $PPID'", "crash"),
    ],
)
def test_each_run_of_a_program_gets_its_class(program_entry, preload, outcome):
    assert run_as_nvbitfi(program_entry, preload) == outcome


def test_without_critical_lines_every_change_is_critical_and_no_pattern_hides_a_crash():
    command = [script("program"), "out"]
    entry = write_nvbitfi_app("app", command=command, outputs="out", ignored_lines="^time|status")
    preloads = "DATA=dada", "ANSWER=43", "DAMAGE='exit 1'", ""
    found = [run_as_nvbitfi(entry, preload) for preload in preloads]
    assert found == ["critical", "critical", "crash", "masked"]


def test_critical_lines_that_match_nothing_get_a_warning():
    with pytest.warns(UserWarning, match="matches no line") as caught:
        write_nvbitfi_app("app", command=["echo", "answer"], critical_lines="^Answer")
    assert caught[0].filename == __file__


def test_names_stay_text_in_the_scripts_and_in_the_entry(program_entry):
    folder = Path(f"app {AWKWARD}").absolute()
    printed = (folder / "golden_stdout.txt").read_text()
    assert printed.startswith(f"argument out {AWKWARD}\nargument \nargument two\nlines\n")
    assert (folder / f"golden_out {AWKWARD}").read_text() == "data\n"
    assert ast.literal_eval("{" + (folder / "params_entry.txt").read_text() + "}") == program_entry
    assert program_entry[folder.name][:3] == [str(folder), AWKWARD, os.getcwd()]


def test_the_scripts_run_inside_a_moved_folder_with_no_variables(program_entry):
    Path(f"app {AWKWARD}").rename("moved")
    subprocess.run("./run.sh && ./sdc_check.sh", shell=True, cwd="moved", check=True)
    assert [Path("moved", log).read_text() for log in LOGS] == [""] * 4


def test_a_models_clean_run_passes_and_a_flipped_weight_is_flagged(device):
    model, inputs = small_cnn().to(device), images()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entry = write_nvbitfi_app("app", model, inputs)
    assert any("on the CPU" in str(each.message) for each in caught) == (device == "cpu")
    twin = instrument(model)
    expected = twin(inputs.to(device)).cpu()
    assert Path("app/golden_output.bin").read_bytes() == expected.numpy().tobytes()
    assert str(expected.argmax(1).tolist()) in Path("app/golden_stdout.txt").read_text()
    assert run_as_nvbitfi(entry) == "masked"
    for bit, outcome in (8, "tolerable"), (30, "critical"):
        twin.last.weight.view(torch.int32)[0] ^= 1 << bit
        torch.save(twin, "app/model.pt")
        assert run_as_nvbitfi(entry) == outcome
    assert run_as_nvbitfi(entry, "PYTHONHOME=/absent") == "crash"


@pytest.mark.filterwarnings("ignore:.*on the CPU", "ignore:.*has no nn.Conv2d")
@pytest.mark.parametrize(
    ("output", "class_dim", "printed"),
    [
        (torch.tensor([[[0.0, 1, 2], [5, 4, 3]]]), -1, "True\ntop classes: [[2, 0]]"),
        (torch.tensor([[[[0.0]], [[-math.inf]]]]), None, "all but 1\ntop classes: [[[0]]]"),
        (torch.tensor([[7, 3]]), None, "True\nvalues: [[7, 3]]"),
        (torch.tensor([[0.5]]), None, "True\nvalues: [[0.5]]"),
    ],
    ids=["tokens", "masked pixels", "integers", "one score"],
)
def test_a_models_critical_lines_hold_its_answer(monkeypatch, capsys, output, class_dim, printed):
    monkeypatch.setattr(writer, "_record_golden", lambda *_: 1)  # A process takes seconds to start.
    write_nvbitfi_app("app", nn.Identity().eval(), output, class_dim=class_dim)
    [argument] = re.findall(r"run_model\.py (\S+)", Path("app/run.sh").read_text())
    monkeypatch.setattr(sys, "argv", ["", argument])
    monkeypatch.setattr(logging, "disable", lambda _: None)
    runpy.run_path("app/run_model.py", run_name="__main__")
    assert capsys.readouterr().out == f"finite: {printed}\n"
    pattern = re.findall(r"grep -a -E -e '(.*)'", Path("app/sdc_check.sh").read_text())[0]
    assert len(re.findall(pattern, f"finite: {printed}", re.M)) == 2


@pytest.mark.filterwarnings("ignore:.*on the CPU")
def test_a_model_that_a_script_defines_is_exported(monkeypatch):
    kind = type("Net", (nn.Sequential,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Net", kind, raising=False)
    model = kind(*small_cnn()).eval()
    write_nvbitfi_app("app", model, images())
    expected = instrument(model)(images()).numpy().tobytes()
    assert Path("app/golden_output.bin").read_bytes() == expected


TOKENS = nn.Linear(3, 4).eval()
BRANCHING = Around(lambda model, x: model(x) if x.sum() > 0 else -model(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "either a model and its input, or a command"),
        ({"model": small_cnn()}, TypeError, "either a model and its input"),
        ({"model": small_cnn().train(), "input": images()}, ValueError, "training mode"),
        ({"model": small_cnn(), "input": images()[:, :1]}, ValueError, "channels"),
        ({"model": BRANCHING, "input": images()}, ValueError, "top level of a module"),
        ({"model": TOKENS, "input": torch.ones(1, 2, 3)}, ValueError, "class_dim is None"),
        (
            {"model": TOKENS, "input": torch.ones(1, 3), "class_dim": 2},
            ValueError,
            "class_dim is 2",
        ),
        ({"command": "true", "class_dim": 1}, ValueError, "None, for a command"),
        ({"command": "./absent"}, ValueError, "command is './absent'"),
        ({"command": ["true", 3]}, TypeError, "a word of command is 3"),
        ({"command": ["sh", "-c", "echo why >&2; exit 3"]}, RuntimeError, "why\nexit status 3"),
        ({"command": ["date", "+%N"]}, RuntimeError, "ignored_lines"),
        ({"command": "true", "ignored_lines": "("}, ValueError, r"ignored_lines is '\('"),
        ({"command": "true", "outputs": "unwritten"}, ValueError, "'unwritten'.*program writes"),
        ({"command": "true", "outputs": "../up"}, ValueError, "no folder"),
        ({"command": "true", "outputs": "run.sh"}, ValueError, "the scripts do not use"),
    ],
)
def test_a_refusal_leaves_nothing_behind(options, error, message):
    with pytest.raises(error, match=message):
        write_nvbitfi_app("app", **options)
    assert os.listdir() == []


def test_a_folder_is_used_only_if_it_is_empty():
    Path("app").mkdir()
    write_nvbitfi_app("app/", command=["echo", "first"])
    with pytest.raises(FileExistsError, match="a new or an empty one"):
        write_nvbitfi_app("app", command=["echo", "second"])
    assert Path("app/golden_stdout.txt").read_text() == "first\n"


def test_the_working_folder_is_filled_and_not_replaced():
    write_nvbitfi_app(".", command=["echo", "here"])
    assert Path("golden_stdout.txt").read_text() == "here\n"
