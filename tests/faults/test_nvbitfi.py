"""The NVBitFI folder, driven as NVBitFI's scripts drive it, but with no NVBit."""

import ast
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import instrument
from highway_ext.faults import write_nvbitfi_app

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
    """The logs that are not empty."""
    [(folder, _, binaries, _, _)] = entry.values()
    place = Path(f"run{len(os.listdir())}")
    place.mkdir()
    environment = os.environ | {"APP_DIR": folder, "BIN_DIR": binaries, "PRELOAD_FLAG": preload}
    for name in "run.sh", "sdc_check.sh":
        subprocess.run([Path(folder, name)], cwd=place, env=environment, capture_output=True)
    return {log for log in LOGS if (place / log).stat().st_size}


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
    ("preload", "logs"),
    [
        ("", set()),
        ("DAMAGE='echo :::Injecting into a kernel:::'", set()),
        ("DATA=dada", {"diff.log"}),
        ("DAMAGE='rm out*'", {"diff.log"}),
        ("DAMAGE='printf \\\\0'", {"stdout_diff.log"}),
        ("ANSWER=43", {"stdout_diff.log", "special_check.log"}),
        ("DAMAGE='echo oops >&2'", {"stderr_diff.log"}),
        ("DAMAGE='kill -9 $$'", {"stderr_diff.log"}),
    ],
    ids=["clean", "notice", "file", "no file", "stdout", "answer", "stderr", "crash"],
)
def test_a_programs_clean_run_passes_and_each_corruption_is_flagged(program_entry, preload, logs):
    assert run_as_nvbitfi(program_entry, preload) == logs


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
    assert run_as_nvbitfi(entry) == set()
    twin.last.weight.view(torch.int32)[0] ^= 1 << 30
    torch.save(twin, "app/model.pt")
    assert run_as_nvbitfi(entry) == {"diff.log", "stdout_diff.log", "special_check.log"}


@pytest.mark.filterwarnings("ignore:.*on the CPU")
def test_a_model_that_a_script_defines_is_exported(monkeypatch):
    kind = type("Net", (nn.Sequential,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Net", kind, raising=False)
    model = kind(*small_cnn()).eval()
    write_nvbitfi_app("app", model, images())
    expected = instrument(model)(images()).numpy().tobytes()
    assert Path("app/golden_output.bin").read_bytes() == expected


BRANCHING = Around(lambda model, x: model(x) if x.sum() > 0 else -model(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "either a model and its input, or a command"),
        ({"model": small_cnn()}, TypeError, "either a model and its input"),
        ({"model": small_cnn().train(), "input": images()}, ValueError, "training mode"),
        ({"model": small_cnn(), "input": images()[:, :1]}, ValueError, "channels"),
        ({"model": BRANCHING, "input": images()}, ValueError, "top level of a module"),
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
