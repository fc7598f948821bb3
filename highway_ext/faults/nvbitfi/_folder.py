"""write_nvbitfi_app."""

import json
import math
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.arguments import Checks
from ..._core.models import device_of, require_eval, tensors_in
from ...conv._instrument import instrumented_copy
from .._files import PathLike, path_of, whole
from ._scripts import FAILURE, LOGS, STREAMS, check_script, run_script

_check = Checks("write_nvbitfi_app")
_DRIVER = Path(__file__).with_name("_run_model.py")
_DRIVER_COPY = "run_model.py"  # its name in the folder
_OWN_FILES = "run.sh", "sdc_check.sh", "params_entry.txt", FAILURE, *LOGS, *STREAMS


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(_check.complaint(name, value, "a string"))
    if "\0" in value:
        raise ValueError(_check.complaint(name, value, "text with no NUL"))
    return value


def _is_pattern(text: str) -> bool:
    command = ["grep", "-E", "-e", text, os.devnull]
    return bool(text) and subprocess.run(command, capture_output=True).returncode == 1


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _command(command: Any) -> tuple[str, list[str]]:
    """Returns the program and its arguments. Paths become absolute, since it runs elsewhere."""
    words = [
        os.path.abspath(word) if isinstance(word, os.PathLike) else _text("a word of command", word)
        for word in _listed(command)
    ]
    program = shutil.which(words[0]) if words else None
    if program is None:
        expected = "an executable file, or a list of one and its arguments,"
        raise ValueError(_check.complaint("command", command, expected))
    return os.path.abspath(program), words[1:]


def _outputs(outputs: Any) -> list[str]:
    names = [os.fspath(n) if isinstance(n, os.PathLike) else n for n in _listed(outputs)]
    for name in names:
        is_plain = "/" not in _text("a name in outputs", name) and name not in ("", ".", "..")
        if not is_plain or name in _OWN_FILES or name.startswith("golden_"):
            expected = "a file's name, with no folder, that the scripts do not use,"
            raise ValueError(_check.complaint("a name in outputs", name, expected))
    return list(dict.fromkeys(names))


def _class_dim(output: Any, given: Any) -> int | None:
    """Returns the first tensor's dimension of scores, or None if its values count as they are."""
    first = next(iter(tensors_in(output)), None)
    if first is None:
        expected = "a Tensor, or tuples, lists and dicts of them,"
        raise TypeError(_check.complaint("the output's type", type(output), expected))
    shape, rank = list(first.shape), first.dim()
    if given is None:
        if first.is_floating_point() and rank == 3:
            expected = f"the dimension of the classes in an output of shape {shape}"
            raise ValueError(_check.complaint("class_dim", None, expected))
        return 1 if first.is_floating_point() and rank > 1 and shape[1] > 1 else None
    dim = _check.integer("class_dim", given)
    if not -rank <= dim < rank or shape[dim] < 2 or first.is_complex() or first.dtype == torch.bool:
        expected = f"a dimension with several scores, in a {first.dtype} output of shape {shape},"
        raise ValueError(_check.complaint("class_dim", given, expected))
    return dim


def _pickled(model: nn.Module, path: Path) -> bool:
    """Tries to pickle the model, and returns whether another process will be able to load it."""
    try:
        torch.save(model, path)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return not any(name.startswith("__main__.") for name in names)


def _store_model(app: Path, model: nn.Module, input: Tensor) -> None:
    if not _pickled(model, app / "model.pt"):
        (app / "model.pt").unlink(missing_ok=True)
        try:
            exported = torch.export.export(model, (input.clone(),))
        except Exception as error:
            raise ValueError(
                f"{_check.caller}: another process cannot import the model's code, nor can "
                "torch.export trace it. Define its classes at the top level of a module."
            ) from error
        with open(app / "model.pt2", "wb") as file:
            torch.export.save(exported, file)
    torch.save(input, app / "input.pt")
    (app / "python_path.json").write_text(json.dumps([os.path.abspath(p) for p in sys.path]))
    shutil.copyfile(_DRIVER, app / _DRIVER_COPY)


def _call(script: Path, place: Path) -> int:
    unset = "PRELOAD_FLAG", "APP_DIR", "BIN_DIR"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = ["bash", str(script)]
    return subprocess.run(command, cwd=place, env=environment, stdin=subprocess.DEVNULL).returncode


def _end_of(path: Path) -> str:
    return path.read_bytes()[-2000:].decode(errors="replace")


def _run(app: Path, place: Path, outputs: Sequence[str]) -> float:
    """Runs the program once in the new folder `place`, and returns the seconds that it took."""
    place.mkdir()
    began = time.perf_counter()
    if _call(app / "run.sh", place) != 0:
        problem = f"failed with no fault:\n{_end_of(place / 'stderr.txt')}"
        raise RuntimeError(f"{_check.caller}: the program {problem}")
    for name in outputs:
        if not (place / name).is_file():
            expected = "a file that the program writes in its working folder"
            raise ValueError(_check.complaint("a name in outputs", name, expected))
    return time.perf_counter() - began


def _record_golden(app: Path, outputs: Sequence[str], critical_lines: str | None) -> float:
    """Stores a clean run's outputs, and returns the seconds that a run takes.

    A second run must pass the check, or every fault would look like a corruption.
    """
    with tempfile.TemporaryDirectory() as scratch:
        first, second = Path(scratch, "first"), Path(scratch, "second")
        seconds = _run(app, first, outputs)
        for name in *STREAMS, *outputs:
            shutil.copyfile(first / name, app / f"golden_{name}")
        seconds = max(seconds, _run(app, second, outputs))
        _call(app / "sdc_check.sh", second)
        for log in LOGS:
            if found := _end_of(second / log):
                raise RuntimeError(
                    f"{_check.caller}: a second run with no fault failed the check. Lines that "
                    f"vary, such as times, belong in ignored_lines. {log} holds:\n{found}"
                )
        (second / "stdout.txt").write_bytes(b"")
        _call(app / "sdc_check.sh", second)
        if critical_lines is not None and not _end_of(second / "diff.log"):
            warnings.warn(
                f"{_check.caller}: critical_lines is {critical_lines!r}, which matches no line of "
                "a clean run, so a change is critical only if it prints such a line",
                stacklevel=3,
            )
    return seconds


def write_nvbitfi_app(
    folder: PathLike,
    model: nn.Module | None = None,
    input: Tensor | None = None,
    *,
    command: PathLike | Sequence[PathLike] | None = None,
    outputs: PathLike | Sequence[PathLike] = (),
    ignored_lines: str | None = None,
    critical_lines: str | None = None,
    class_dim: int | None = None,
) -> dict[str, list[Any]]:
    """Writes `run.sh`, `sdc_check.sh` and the golden outputs into a new folder.

    Give it a model and its input, or else a `command`. It runs the program twice without faults.

    Args:
        folder: a new or an empty one.
        model: in eval mode, and on the GPU where NVBitFI is to inject.
        input: one batch for the model.
        command: a program, such as a libtorch one, or a list of it and its arguments.
        outputs: the files that the program writes in its working folder.
        ignored_lines: a pattern, for `grep -E`, of printed lines that vary between runs.
        critical_lines: a pattern of the lines of stdout in which a change is critical. Any other
            change is then tolerable. Without it, every change in a program's results is critical.
        class_dim: the dimension of a model's output that holds the classes. It is 1 by default,
            and a 3-D float output needs it.

    Returns:
        The entry for `apps` in NVBitFI's params.py, as a dict whose one key is the folder's name.

    Example:
        >>> list(write_nvbitfi_app("greeting", command=["echo", "hello"]))
        ['greeting']
    """
    path = os.path.abspath(path_of(_check, folder, "folder"))
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise FileExistsError(_check.complaint("folder", path, "a new or an empty one"))
    if (model is None) == (command is None) or (model is None) != (input is None):
        raise TypeError(f"{_check.caller}: give either a model and its input, or a command")
    for name, pattern in ("ignored_lines", ignored_lines), ("critical_lines", critical_lines):
        if pattern is not None and not _is_pattern(_text(name, pattern)):
            raise ValueError(_check.complaint(name, pattern, "a pattern for grep -E, or None,"))
    written = _outputs(outputs)
    if model is None:
        if class_dim is not None:
            raise ValueError(_check.complaint("class_dim", class_dim, "None, for a command,"))
        script, (program, arguments) = None, _command(command)
    else:
        if written:
            raise ValueError(_check.complaint("outputs", outputs, "none, for a model,"))
        batch = _check.array("input", input).detach()
        require_eval(_check, model)
        model = instrumented_copy(_check, model)
        batch = batch.to(device_of(model, batch.device), copy=True)
        with torch.no_grad():
            # If the model fails, an error here is quicker and clearer than another process's.
            class_dim = _class_dim(model(batch.clone()), class_dim)
        script, program, arguments = _DRIVER_COPY, sys.executable, [json.dumps(class_dim)]
        written, critical_lines = ["output.bin"], critical_lines or "^(finite|top classes|values):"

    with whole(path) as scratch:
        app = Path(scratch)
        app.mkdir()
        if model is not None:
            _store_model(app, model, batch)
        for name, text in {
            "run.sh": run_script(program, script, arguments, written),
            "sdc_check.sh": check_script(written, ignored_lines, critical_lines),
        }.items():
            (app / name).write_bytes(os.fsencode(text))
            (app / name).chmod(0o755)
        seconds = math.ceil(_record_golden(app, written, critical_lines))
        name, (binaries, binary) = os.path.basename(path), os.path.split(program)
        entry = [path, binary, binaries, seconds, ""]
        (app / "params_entry.txt").write_text(f"{name!a}: {entry!a},\n")

    if shlex.quote(path) != path:
        problem = f"NVBitFI's own scripts give {path!r} to a shell unquoted: use a plainer path"
        warnings.warn(f"{_check.caller}: {problem}", stacklevel=2)
    if model is not None and not batch.is_cuda:
        problem = "the model is on the CPU, where NVBitFI finds no kernel to inject into"
        warnings.warn(f"{_check.caller}: {problem}", stacklevel=2)
    return {name: entry}
