"""Small models, and one use of each kind of stored object. It runs on the first release too."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import highway_ext as hx
from highway_ext import faults

IMAGES = (torch.arange(96) ** 2 * 37 % 127 - 63).view(3, 2, 4, 4) / 64


class Halved(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) / 2


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        y = self.first(x).sigmoid()
        y += 1
        return torch.cat([self.second(y), x], 1)


def small_cnn():
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)).eval()


@torch.no_grad()
def use(value):
    """Returns a tensor that depends on what `value` holds."""
    if isinstance(value, (hx.Histogram, hx.PreparedReference)):
        return hx.match_histograms(IMAGES, value)
    if isinstance(value, faults.Fault):
        return hx.conv2d(IMAGES, torch.ones(2, 2, 1, 1), faults=value)
    if isinstance(value, faults.Rate):
        return torch.tensor([value.count, value.total, value.low, value.high])
    if type(value).__name__ == "Mean":  # The first release has no such class.
        return torch.tensor([value.value, value.low, value.high, value.missing])
    if isinstance(value, faults.Rates):
        return torch.cat([use(value.masked), use(value.harmful)])
    if isinstance(value, faults.Row):
        return torch.tensor([value.number, value.image, *value.faults[0].index, len(value.outcome)])
    if isinstance(value, faults.Replay):
        return torch.cat([use(value.row), value.output[0], value.clean_output[0]])
    if isinstance(value, faults.Campaign):
        return torch.cat([use(row) for row in value.run()])
    if "lstm" in type(value).__name__.lower() or isinstance(value, nn.GRU):
        lengths = [None] if "stanza" in type(value).__module__ else []
        return value(pack_sequence(list(IMAGES[0])), *lengths)[0].data
    return value(IMAGES)
