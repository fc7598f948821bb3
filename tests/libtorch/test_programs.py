"""Builds C++ programs against the package that Python imports, and runs them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import highway_ext
from highway_ext._core.loader import BUILT
from highway_ext.faults import write_nvbitfi_app

from ..quantize.models import ResNet, settled

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EXAMPLE = ROOT / "examples" / "libtorch"
PROGRAMS = "test_api", "example/train_cnn", "example/classify_digits"

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if BUILT["why_cpu_only"] and torch.cuda.is_available():
        pytest.skip("the programs would use the GPU, which this build cannot")
    folder = tmp_path_factory.mktemp("a build")
    run("cmake", "-S", HERE, "-B", folder, f"-DCMAKE_PREFIX_PATH={highway_ext.cmake_prefix_path}")
    run("cmake", "--build", folder, "--parallel", "2")
    return folder


@needs_cmake
def test_the_cpp_tests_pass_on_every_device(built):
    tests = len(re.findall(r"^TEST\(", (HERE / "test_api.cpp").read_text(), re.M))
    assert run(built / "test_api").count("passed ") == tests * (1 + torch.cuda.is_available())


@needs_cmake
def test_the_example_learns(built):
    printed = run(built / "example" / "train_cnn")
    assert f"training on {'cuda' if torch.cuda.is_available() else 'cpu'}" in printed
    # A guess would score 0.25.
    assert float(re.search(r"held-out accuracy (\S+)", printed)[1]) > 0.9


@needs_cmake
def test_the_example_passes_nvbitfis_check_until_its_answer_changes(built, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # cuDNN's gradients vary from run to run.
    monkeypatch.chdir(tmp_path)
    write_nvbitfi_app("app", command=built / "example" / "train_cnn", critical_lines="accuracy")
    run("app/run.sh")
    run("app/sdc_check.sh")
    assert [log.read_text() for log in tmp_path.glob("*.log")] == [""] * 4
    printed = Path("stdout.txt")
    printed.write_text(printed.read_text().replace("accuracy ", "accuracy -"))
    run("app/sdc_check.sh")
    assert "accuracy -" in Path("special_check.log").read_text()


@needs_cmake
def test_a_cnn_from_python_classifies_alike_and_its_folder_sees_a_flipped_weight(
    built, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    program = built / "example" / "classify_digits"
    printed = run(sys.executable, EXAMPLE / "train_digits.py", program, "app")
    assert float(re.search(r"held-out accuracy (\S+)", printed)[1]) > 0.9
    assert re.search("classes.*\n", printed)[0] in Path("app/golden_stdout.txt").read_text()
    tensors = torch.load("app.pt")
    for bit, expected in (None, []), (12, ["special_check.log"]), (30, ["diff.log"]):
        bias = tensors["4.bias"].clone()
        bias.view(torch.int32)[bias.argmax()] ^= 0 if bit is None else 1 << bit
        torch.save(tensors | {"4.bias": bias}, "app.pt")
        run("app/run.sh")
        run("app/sdc_check.sh")
        logs = sorted(log.name for log in tmp_path.glob("*.log") if log.read_text())
        assert logs[:1] == expected
    torch.save(tensors | {"0.bias": torch.ones(1)}, "app.pt")
    refused = subprocess.run([program, "app.pt"], capture_output=True, text=True)
    assert refused.returncode == 1 and "0.bias has shape [1], but [16]" in refused.stderr


@needs_cmake
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_loads_our_library_and_torch_but_no_python(built, program):
    loaded = dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", run("ldd", built / program), re.M))
    assert Path(loaded["libhighway_ext.so"]).parents[1].samefile(highway_ext.__path__[0])
    assert Path(loaded["libtorch_cpu.so"]).parents[1].samefile(torch.__path__[0])
    assert ("libtorch_cuda.so" in loaded) == bool(torch.version.cuda)
    assert not [name for name in loaded if "python" in name]


@needs_cmake
def test_a_quantized_model_runs_through_aotinductor_in_python_and_in_cpp(built, tmp_path, device):
    x = torch.randn(4, 3, 24, 24)
    quantized, x = highway_ext.quantize_model(settled(ResNet(), x), [x]).to(device), x.to(device)
    program = torch.export.export(quantized, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/int8.pt2")
    images = x[:3].clone()
    images[1, 0, 0, 0] = torch.nan
    images.cpu().numpy().tofile(tmp_path / "images")
    printed = run(
        built / "example" / "run_quantized", package, tmp_path / "images", "3", "24", "24"
    )
    in_cpp = torch.tensor([[*map(float, line.split())] for line in printed.splitlines()[-3:]])
    for found in in_cpp.to(device), torch._inductor.aoti_load_package(package)(images):
        torch.testing.assert_close(found, quantized(images), rtol=0, atol=0, equal_nan=True)


def test_the_manuals_examples_are_excerpts_of_what_is_compiled():
    compiled = [*EXAMPLE.glob("*.cpp"), EXAMPLE / "CMakeLists.txt", HERE / "test_api.cpp"]
    text = " ".join("".join(path.read_text() for path in compiled).split())
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", manual, re.S)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in text, block
