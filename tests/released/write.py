"""Wrote the pickles in this folder: `python write.py FOLDER`, with the first release installed.

Each file holds `(value, result)`. Most are named after the private module that they name.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import highway_ext as hx
from highway_ext import faults
from highway_ext.compat import allennlp, stanza
from tests.released.uses import IMAGES, Halved, Residual, small_cnn, use


def campaign(**options):
    options = options or {"sites": "weight", "samples": 20}
    return faults.Campaign(small_cnn(), IMAGES, progress=False, **options)


def quantized(*layers):
    return hx.quantize_model(nn.Sequential(nn.Conv2d(2, 2, 1), *layers).eval(), [IMAGES])


def in_a_block():
    model = hx.instrument(nn.Sequential(nn.Conv2d(2, 2, 1)))
    with faults.inject(model, faults.Fault("0", "output", (0, 0, 0), bits=0)):
        return copy.deepcopy(model)


MAKERS = {
    "_conv.faults": lambda: faults.Fault("0", "output", (1, 2, 3), bits=22),
    "_conv.linear": lambda: hx.InstrumentableLinear(4, 2),
    "_conv.module": lambda: hx.InstrumentableConv2d(2, 2, 3),
    "_conv.subclasses": lambda: hx.instrument(Halved(2, 2, 1)),
    "_histogram.modules": lambda: hx.HistogramMatching((IMAGES[0] * 64).int()),
    "_int8.layers": lambda: quantized(nn.AdaptiveAvgPool2d(2), nn.Conv2d(2, 2, 1)),
    "_int8.module": lambda: hx.Int8Conv2d.from_float(nn.Conv2d(2, 2, 3), IMAGES),
    "_int8.prepared": lambda: quantized(nn.ReLU()),
    "_quantize.in_place": lambda: hx.quantize_model(Residual().eval(), [IMAGES]),
    "_quantize.layers": lambda: quantized(nn.MaxPool2d(2), nn.Conv2d(2, 2, 1)),
    "_quantize.model": quantized,
    "_quantize.plan": lambda: quantized(nn.Tanh()),
    "_quantize.program": lambda: quantized(nn.Flatten()),
    "compat.allennlp": lambda: allennlp.StackedBidirectionalLstm(4, 2, 1),
    "compat.stanza": lambda: stanza.HighwayLSTM(4, 2, rec_dropout=0.5),
    "faults._campaign.campaign": lambda: campaign().replay(3),
    "faults._campaign.rates": lambda: campaign().run().rates()["weight"],
    "faults._campaign.rows": lambda: campaign().run()[3],
    "faults._campaign.statistics": lambda: campaign().run().rates()["weight"].masked,
    "faults._passes": in_a_block,
    "faults._protections.checksums": lambda: faults.add_checksums(small_cnn()),
    "faults._protections.ranges": lambda: faults.restrict_ranges(
        small_cnn(), IMAGES / 4, layers=[nn.Conv2d, nn.ReLU]
    ),
    "lstm._module": lambda: hx.HighwayLSTM(4, 2),
    "Campaign": lambda: campaign(sites=["bias", "accumulator"], margin=0.15, bits=[22, 30]),
    "Campaign_of_whole_passes": lambda: campaign(
        sites=["bias", "output"], samples=20, layers="0", value=9.0, shortcuts=False
    ),
    "Histogram": lambda: hx.histogram(IMAGES, 4),
    "PreparedReference": lambda: hx.prepare_reference((IMAGES * 64).int()),
}
# These are in the format whose tensors are read after every object has been built.
UNZIPPED = "_histogram.modules", "_int8.module", "_quantize.model", "Histogram", "PreparedReference"

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, make in MAKERS.items():
        torch.manual_seed(0)
        value = make()
        value = value.eval() if isinstance(value, nn.Module) else value
        stored = value, use(value)
        torch.save(stored, folder / f"{name}.pt")
        if name in UNZIPPED:
            torch.save(stored, folder / f"{name}.unzipped.pt", _use_new_zipfile_serialization=False)
