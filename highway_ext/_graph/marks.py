"""Base classes by which a module says how it is to be traced."""

from torch import nn


class Leaf(nn.Module):
    """A graph calls this module without entering it.

    It must compute each image of a batch by itself, with the same bits in a batch of any size.
    """


class Wrapper(nn.Module):
    """A module that computes what another does, and gives its children the same names."""

    def _traced_body(self) -> nn.Module:
        """Returns the module to trace instead of this one."""
        raise NotImplementedError


def body_of(model: nn.Module) -> nn.Module:
    """Returns the module whose graph stands for `model`."""
    return model._traced_body() if isinstance(model, Wrapper) else model
