"""examples/match_rasters.py, on files that are written here."""

import resource
import runpy
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from highway_ext import match_histograms

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

EXAMPLE = Path(__file__).parents[2] / "examples" / "match_rasters.py"
GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
TILED = {"tiled": True, "blockxsize": 32, "blockysize": 32}


def create(name, pixels, **options):
    count, height, width = pixels.shape
    file = rasterio.open(name, "w", "GTiff", width, height, count, dtype=pixels.dtype, **options)
    file.write(pixels)
    return file


def write(name, pixels, **options):
    create(name, pixels, **GRID | options).close()


def read():
    with rasterio.open("out.tif") as file:
        return file.read()


def sloping(dtype, *shape):
    """Each window has another histogram."""
    noise = np.random.default_rng(shape).uniform(1, 100, shape)
    return (noise + np.linspace(0, 150, shape[-1])).astype(dtype)


def whole(scene, reference, **options):
    return match_histograms(scene, reference, dim=(1, 2), **options).numpy()


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, output="out.tif", window=64):
        arguments = "scene.tif", "reference.tif", output, "--window", window, *options
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    return run


@pytest.mark.parametrize("layout", [TILED, {}], ids=["tiles", "strips"])
@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("uint8", 0), ("uint16", None), ("int16", -9999), ("float32", np.nan), ("int32", 0)],
)
def test_windows_give_the_result_of_the_whole(run, capsys, layout, dtype, nodata):
    scene, reference = sloping(dtype, 2, 150, 201), sloping(dtype, 2, 90, 70) // 2 + 1
    if nodata is not None:
        scene[:, :70], scene[1, 100], reference[0, :9] = nodata, nodata, nodata
    write("scene.tif", scene, nodata=nodata, **layout)
    write("reference.tif", reference, nodata=nodata)
    run()
    with rasterio.open("out.tif") as file:
        np.testing.assert_array_equal(
            file.read(), whole(scene, reference, nodata=nodata), strict=True
        )
        np.testing.assert_equal(file.nodata, nodata)
        assert (file.crs, file.transform) == (GRID["crs"], GRID["transform"])
    assert "matching: 100%" in capsys.readouterr().err
    assert files() == ["out.tif", "reference.tif", "scene.tif"]


def test_a_sample_of_wide_bands_gives_nearly_the_same_quantiles_despite_an_outlier(run):
    scene = sloping("float32", 1, 400, 400)
    scene[0, 0, 0] = -3e38
    reference = np.linspace(0, 1, 10_000, dtype="float32").reshape(1, 100, 100)
    write("scene.tif", scene, **TILED)
    write("reference.tif", reference)
    run("--samples", 40_000)
    assert 0 < np.abs(read() - whole(scene, reference)).max() < 2 / 20_000**0.5


def test_each_file_has_its_own_nodata_and_no_pixel_is_lost(run):
    scene, reference = sloping("uint8", 1, 80, 80), sloping("uint16", 1, 50, 50) // 20
    scene[0, :5], reference[0, :25] = 0, 60_000
    write("scene.tif", scene)
    write("reference.tif", reference, nodata=60_000)
    run("--nodata", 0)
    assert np.array_equal(read() == 0, scene == 0) and read().max() == reference[0, 25:].max()


def test_alpha_and_masks_leave_pixels_out_and_are_kept(run):
    scene, reference = sloping("uint8", 4, 80, 90), sloping("uint8", 3, 50, 50) // 2
    shown = scene[0] > 60
    scene[3] = 255 * shown
    expected = whole(scene[:3], reference, mask=shown)
    write("reference.tif", reference)
    write("scene.tif", scene, photometric="RGB", alpha="YES")
    run()
    assert np.array_equal(read(), [*expected, scene[3]])
    with create("scene.tif", scene[:3], **GRID) as file:
        file.write_mask(shown)
    run()
    with rasterio.open("out.tif") as file:
        assert np.array_equal(file.read(), expected) and np.array_equal(
            file.read_masks(1), scene[3]
        )


def test_control_points_and_metadata_are_kept(run):
    points = [rasterio.control.GroundControlPoint(i, i * i, 10 + i, 50 - i) for i in range(3)]
    with create("scene.tif", sloping("uint8", 1, 9, 9), gcps=points, crs="EPSG:4326") as file:
        file.update_tags(SENSOR="toy")
        file.descriptions = ["red"]
    with create("reference.tif", sloping("uint16", 1, 9, 9) * 100) as file:
        file.scales = [1e-4]
    run("--dtype", "uint16")
    with rasterio.open("out.tif") as file:
        assert [(point.col, point.x) for point in file.gcps[0]] == [(0, 10), (1, 11), (4, 12)]
        assert (file.gcps[1], file.tags()["SENSOR"]) == ("EPSG:4326", "toy")
        assert (file.descriptions, file.scales, file.dtypes) == (("red",), (1e-4,), ("uint16",))


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_the_arrays_in_hand_do_not_grow_with_the_scene(run, dtype):
    write("reference.tif", sloping(dtype, 1, 50, 50))
    peaks = []
    for side in 256, 256, 1024:  # The first run imports.
        write("scene.tif", sloping(dtype, 1, side, side), **TILED)
        tracemalloc.start()
        run("--samples", 20_000, window=128)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1024**2 / 2


def cut_short():
    Path("scene.tif").write_bytes(Path("scene.tif").read_bytes()[:9000])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "scene.tif"),
        (lambda: Path("reference.tif").write_text("text"), "not recognized"),
        (lambda: write("reference.tif", sloping("uint8", 3, 9, 9)), "3 bands, but the scene's 2"),
        (lambda: write("reference.tif", sloping("uint16", 2, 9, 9) * 99), "would flatten"),
        (lambda: write("reference.tif", np.zeros((2, 9, 9), "uint8"), nodata=0), "every sample"),
        (lambda: write("scene.tif", sloping("complex64", 2, 9, 9)), "complex64"),
    ],
)
def test_a_failure_leaves_the_folder_as_it_was(run, spoil, message):
    for name in "scene.tif", "reference.tif":
        write(name, sloping("uint8", 2, 100, 100))
    Path("out.tif").write_text("earlier")
    spoil()
    with pytest.raises(SystemExit, match=f"out.tif was not written: .*{message}"):
        run()
    assert files() == ["out.tif", "reference.tif", "scene.tif"]
    assert Path("out.tif").read_text() == "earlier"


@pytest.mark.parametrize("share", [0.1, 0.9, 0.999])
def test_a_write_that_fails_leaves_no_file(run, capsys, share):
    for name in "scene.tif", "reference.tif":
        write(name, sloping("uint8", 2, 300, 300), **TILED)
    run()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (int(share * Path("out.tif").stat().st_size), limits[1])
    )
    try:
        with pytest.raises(SystemExit, match="was not written"):
            run(output="second.tif")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == ["out.tif", "reference.tif", "scene.tif"]


@pytest.mark.parametrize("output", ["scene.tif", "absent/out.tif", "."])
def test_a_bad_output_is_refused(run, output):
    for name in "scene.tif", "reference.tif":
        write(name, sloping("uint8", 1, 9, 9))
    with pytest.raises(SystemExit, match=f"output is {output}, but a file"):
        run(output=output)
