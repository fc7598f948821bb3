"""Gives each band of a GeoTIFF the histogram of another's, in a fixed amount of memory.

It reads both files once, window by window, to learn their distributions. Then it matches each
window of the scene by the whole scene's distribution, so there are no seams. Bands of 8 or 16 bits
are counted, and the result is exact. Wider ones are known by a random sample of their pixels.
"""

import argparse
import math
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.windows import Window
from tqdm import tqdm

from highway_ext import PreparedReference, match_histograms, prepare_reference

PIXELS = (1, 2)  # of [bands, height, width]
DTYPES = "uint8", "int8", "uint16", "int16", "int32", "float32", "float64"
CACHE_BYTES = 2**26  # GDAL's own default is a share of the machine's memory.
SIDECARS = ".aux.xml", ".msk", ".ovr"  # GDAL reads these along with the file that they are beside.


class Raster:
    """An open file: the bands that are matched, which are all but alpha, and its windows."""

    def __init__(self, file: DatasetReader, nodata: float | None, side: int) -> None:
        if ColorInterp.palette in file.colorinterp:
            raise ValueError(f"{file.name} holds indices into a palette, but values are expected")
        if len(set(file.dtypes)) != 1 or file.dtypes[0] not in DTYPES:
            raise ValueError(
                f"{file.name} has dtypes {file.dtypes}, but one of {DTYPES} is expected"
            )
        self.file, self.dtype = file, np.dtype(file.dtypes[0])
        self.nodata = nodata if file.nodata is None else file.nodata
        self.alphas = [i for i in file.indexes if file.colorinterp[i - 1] == ColorInterp.alpha]
        self.bands = [i for i in file.indexes if i not in self.alphas]
        # Square windows would decode a file's strips again and again.
        self.is_tiled = file.block_shapes[0][1] < file.width
        self.width = side if self.is_tiled else file.width
        self.height = max(side * side // self.width, 1)

    def windows(self, task: str) -> Iterator[Window]:
        height, width = self.file.shape
        with tqdm(desc=task, total=height * width, unit="pixel", unit_scale=True) as progress:
            for top in range(0, height, self.height):
                for left in range(0, width, self.width):
                    size = min(self.width, width - left), min(self.height, height - top)
                    yield Window(left, top, *size)
                    progress.update(math.prod(size))

    def read(self, window: Window) -> np.ma.MaskedArray:
        pixels = self.file.read(self.bands, window=window, masked=True)
        missing = np.ma.getmaskarray(pixels) | np.isnan(pixels.data)
        if self.nodata is not None:
            missing |= pixels.data == self.nodata
        for alpha in self.alphas:  # GDAL heeds it only in some files.
            missing |= self.file.read(alpha, window=window) == 0
        return np.ma.array(pixels.data, mask=missing)


def moved_off(pixels: np.ma.MaskedArray, nodata: float | None) -> np.ma.MaskedArray:
    """What is nodata in the scene may be data in the reference. There it takes the next value."""
    if nodata is not None and (clashes := (pixels.data == nodata) & ~pixels.mask).any():
        towards = -1 if nodata > 0 else 1
        if pixels.dtype.kind == "f":
            pixels.data[clashes] = np.nextafter(pixels.data[clashes], towards * np.inf)
        else:
            pixels.data[clashes] = nodata + towards
    return pixels


def sample(tiles: Iterable[np.ma.MaskedArray], most: int) -> np.ma.MaskedArray:
    """Returns [bands, 1, n]: all pixels that have data, or a random `most` / 2 to `most`."""
    random, share, count = np.random.default_rng(0), 1.0, 0
    parts: list[np.ma.MaskedArray] = []
    for tile in tiles:
        part = tile[:, ~tile.mask.all(0) & (random.random(tile.shape[1:]) < share)]
        parts.append(part)
        count += part.shape[1]
        while count > most:
            parts = [np.ma.concatenate(parts, 1)[:, random.random(count) < 0.5]]
            share, count = share / 2, parts[0].shape[1]
    blank = np.ma.masked_all((len(parts[0]), 1), parts[0].dtype)  # A reference needs a length.
    return np.ma.concatenate([*parts, blank], 1)[:, None]


def distribution(raster: Raster, nodata: float | None, most: int) -> PreparedReference:
    windows = raster.windows(f"reading {Path(raster.file.name).name}")
    tiles: Iterator[np.ma.MaskedArray] = (moved_off(raster.read(w), nodata) for w in windows)
    if raster.dtype.itemsize > 2:
        tiles = iter([sample(tiles, most)])
    parts = (prepare_reference(tile, dim=PIXELS, nodata=nodata) for tile in tiles)
    return sum(parts, next(parts))


def create(path: Path, scene: Raster, reference: Raster, dtype: str) -> DatasetWriter:
    """The scene gives the grid and the metadata, and the reference what the values mean."""
    file = scene.file
    layout = {"tiled": scene.is_tiled, "compress": "deflate", "bigtiff": "if_safer"}
    grid = {name: file.meta[name] for name in ("width", "height", "count", "crs", "transform")}
    if file.gcps[0]:
        grid |= {"gcps": file.gcps[0], "crs": file.gcps[1], "transform": None}
    made = rasterio.open(
        path, "w", "GTiff", dtype=dtype, nodata=scene.nodata, rpcs=file.rpcs, **grid, **layout
    )
    made.colorinterp, made.descriptions = file.colorinterp, file.descriptions
    made.update_tags(**file.tags())
    for name in "scales", "offsets", "units":
        values = list(getattr(file, name))
        for own, other in zip(scene.bands, reference.bands, strict=True):
            values[own - 1] = getattr(reference.file, name)[other - 1]
        setattr(made, name, values)
    return made


def match(scene: Raster, reference: Raster, path: Path, dtype: str, most: int) -> None:
    if len(scene.bands) != len(reference.bands):
        raise ValueError(
            f"{reference.file.name} has {len(reference.bands)} bands, but the scene's "
            f"{len(scene.bands)} are expected"
        )
    has_mask = scene.file.mask_flag_enums[0] == [MaskFlags.per_dataset]
    with create(path, scene, reference, dtype) as output:
        source, target = (distribution(each, scene.nodata, most) for each in (scene, reference))
        for window in scene.windows("matching"):
            pixels = scene.read(window)
            matched = np.empty(pixels.shape, dtype)
            match_histograms(
                pixels, target, source=source, dim=PIXELS, nodata=scene.nodata, out=matched
            )
            output.write(matched, scene.bands, window=window)
            for alpha in scene.alphas:
                output.write(scene.file.read(alpha, window=window), alpha, window=window)
            if has_mask:
                output.write_mask(scene.file.read_masks(1, window=window), window=window)
    # GDAL only logs a write that fails as the file is closed, as on a full disk.
    with rasterio.open(path) as written:
        for window in scene.windows("checking"):
            written.read(window=window, masked=True)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"it is {text}, but a positive integer is expected")
    return int(text)


def run(args: argparse.Namespace) -> None:
    output = args.output
    if not output.parent.is_dir() or output.is_dir():
        raise ValueError(f"output is {output}, but a file in a folder that exists is expected")
    with (
        rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(args.scene) as first,
        rasterio.open(args.reference) as second,
        tempfile.TemporaryDirectory(prefix=".matching-", dir=output.parent) as folder,
    ):
        if output.exists() and any(map(output.samefile, [args.scene, args.reference])):
            raise ValueError(f"output is {output}, but a file other than the inputs is expected")
        scene, reference = (Raster(file, args.nodata, args.window) for file in (first, second))
        draft = Path(folder, output.name)
        match(scene, reference, draft, args.dtype or scene.dtype.name, args.samples)
        for suffix in SIDECARS:
            Path(f"{output}{suffix}").unlink(missing_ok=True)
        for path in list(draft.parent.iterdir()):
            path.replace(output.with_name(path.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="the GeoTIFF to change")
    parser.add_argument("reference", type=Path, help="one of any size, with as many bands")
    parser.add_argument("output", type=Path, help="it appears only when it is complete")
    parser.add_argument("--nodata", type=float, help="for a file that declares none")
    parser.add_argument("--dtype", choices=DTYPES, help="the output's; default: the scene's")
    parser.add_argument("--window", type=positive, default=1024, help="its side, in pixels")
    parser.add_argument(
        "--samples", type=positive, default=2**22, help="the most pixels to keep of wide bands"
    )
    args = parser.parse_args()

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # It then tidies up.
    try:
        run(args)
    except (OSError, RasterioError, TypeError, ValueError) as error:
        sys.exit(f"{args.output} was not written: {error.__cause__ or error}")
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
