"""The base class by which a module says how it is to be traced."""

from torch import nn


class Leaf(nn.Module):
    """A graph calls this module without entering it.

    It must compute each image of a batch by itself, with the same bits in a batch of any size.
    """
