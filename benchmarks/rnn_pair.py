"""One of our LSTMs or GRUs beside PyTorch's."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from highway_ext import restore_rnns
from tests.rnn import harness

from . import cudnn_rnn, lstm, measure
from .measure import Work


class Pair:
    """One of our layers, PyTorch's with the same weights, an input and the output's gradient."""

    def __init__(
        self, kind: Any, shape: lstm.Shape, device: str, dtype: torch.dtype, **layer: Any
    ) -> None:
        torch.manual_seed(0)
        options: dict[str, Any] = {"device": device, "dtype": dtype}
        self.ours = kind(shape.features, shape.hidden, shape.layers, **options, **layer)
        self.theirs = restore_rnns(copy.deepcopy(self.ours))
        torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)  # As in lstm.py.
        self.theirs.flatten_parameters()
        self.input = torch.randn(shape.steps, shape.batch, shape.features, **options)
        outputs = self.ours.proj_size or shape.hidden
        self.grad = torch.randn(shape.steps, shape.batch, outputs, **options)
        sizes = [shape.features] + [outputs] * (shape.layers - 1)
        peer: Any = type(self.theirs)
        self._singles = [partial(peer, size, shape.hidden, **options, **layer) for size in sizes]

    def work(self, mode: str, module: nn.Module, run: Any = None) -> Work:
        """Returns the output, and in training also the gradients of the input and parameters."""
        call = run or module
        if mode == "inference":
            return torch.no_grad()(lambda: [call(self.input)[0]])
        input = self.input.detach().requires_grad_()
        sources = [input, *module.parameters()]

        def train() -> list[Tensor]:
            output = call(input)[0]
            return [output.detach(), *torch.autograd.grad(output, sources, self.grad)]

        return train

    def graph_ms(self, mode: str) -> tuple[float, float]:
        """Our time, and that of cuDNN at its best."""
        ours, best = (measure.graph_ms(self.work(mode, each)) for each in (self.ours, self.theirs))
        if self.ours.num_layers > 1:
            stack = cudnn_rnn.LayerByLayer(build() for build in self._singles)
            best = min(best, measure.graph_ms(self.work(mode, stack)))
        if self.ours.proj_size:  # cuDNN's persistent kernels take none.
            return ours, best
        grad = self.grad if mode == "training" else None
        return ours, min(best, cudnn_rnn.static_ms(self.theirs, self.input, grad, best))

    def assert_alike(self, found: Any, expected: Any) -> None:
        """Both sides round, so they may differ by twice the tolerance."""
        allowed = 2 * harness.tolerance_for(self.ours, self.input)
        for actual, wanted in zip(found, expected, strict=True):
            harness.assert_near(actual, wanted, allowed, str(self.ours))

    def check(self, mode: str = "training") -> "Pair":
        """PyTorch's layer runs in float32, since its 16-bit gradients are less exact than ours."""
        wide = copy.deepcopy(self.theirs).float()
        expected = self.work(mode, wide, lambda input: [wide(input.float())[0].to(input.dtype)])
        self.assert_alike(self.work(mode, self.ours)(), expected())
        return self
