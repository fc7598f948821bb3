"""add_checksums and detected.

A convolution is linear, so at each pixel the sum of its outputs over the channels equals one more
convolution, with the sum of its filters. The two differ only by rounding, which has a bound. One
kernel compares them: see csrc/faults/checksums/args.h.
"""

import functools
import math
import threading
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.arguments import Checks
from ..._core.models import Model
from ..._core.operators import operators
from ..._core.stored import stored_as
from ..._core.torch_private import never_compiled
from ..._sites.forwards import Forward
from ...conv._functions import Call
from ...conv._instrument import instrumented_copy
from ...conv._layer import InstrumentableLayer
from .._recomputation import is_in_backward

_check = Checks("add_checksums")
_RUN = 16  # A sum over channels is cut into runs of at most this many.
_TOLERANCE_KEY = "checksum_tolerance"


@functools.cache
def _run_of(channels: int) -> int:
    return max(run for run in range(1, _RUN + 1) if channels % run == 0)


class _Filters(NamedTuple):
    expected: Tensor  # [input runs, run, R, S]: the sum of the layer's filters
    slack: Tensor  # [input runs, R, S]: the most error for each unit of a run's largest input
    # The sum of the layer's bias, the most error with an input of zeros, and the most for each unit
    # of a 16-bit output.
    constants: Tensor


def _filters_of(call: Call, dtype: torch.dtype, tolerance: float) -> _Filters:
    weight = call.weight.to(dtype).double()
    outputs, inputs, *taps = weight.shape
    bias = weight.new_zeros(outputs) if call.bias is None else call.bias.to(dtype).double()
    wide = torch.promote_types(dtype, torch.float32)
    summed, stored = torch.finfo(wide), torch.finfo(dtype)
    run, output_run = _run_of(inputs * call.groups), _run_of(outputs)
    runs, output_runs = inputs * call.groups // run, outputs // output_run

    def over_outputs(values: Tensor) -> Tensor:
        return values.unflatten(0, (call.groups, -1)).sum(1).reshape(runs, run, *taps)

    # A product is rounded at its own step, at each later one and with the bias, and then `shared`
    # times in the two sums that are compared. `growth` covers the terms of higher order.
    steps = weight[0].numel()
    shared = run * math.prod(taps) + output_run + 2 * (runs + output_runs + 1) + 1
    shared += outputs if wide == torch.float64 else 1
    growth = math.exp((steps + shared) * summed.eps) * (1 + stored.eps) * tolerance
    later = torch.arange(steps + 1, 1, -1, device=weight.device).view(inputs, *taps)
    unit, least = summed.eps / 2 * growth, summed.tiny * summed.eps
    slack = over_outputs(weight.abs() * (later + shared) * unit + least).sum(1)
    underflow = outputs * ((steps + shared) * least + stored.tiny * stored.eps)
    floor = bias.abs().sum() * (1 + shared) * unit + underflow

    constants = torch.stack([bias.sum(), floor, floor.new_full((), stored.eps / 2 * growth)])
    expected = over_outputs(weight).to(wide, memory_format=torch.channels_last)
    return _Filters(expected, slack.to(wide), constants.to(wide))


def _alarms_of(call: Call, output: Tensor, filters: _Filters) -> Tensor:
    """Returns, for each image, whether any pixel is off by more than rounding explains."""
    options = _run_of(output.shape[-3]), call.stride, call.padding, call.dilation
    return operators.checksum_alarms.default(
        call.input.to(output.dtype), output, *filters, *options
    )


@stored_as("Alarms")
class Alarms(threading.local):
    """What one model's checksums found in each thread's latest pass."""

    def __init__(self) -> None:
        self.raised: dict[Checksum, list[Tensor]] = {}
        self.in_pass = self.are_of_a_pass = False

    @never_compiled
    def begin(self) -> None:
        if not is_in_backward():
            self.raised, self.in_pass, self.are_of_a_pass = {}, True, True

    @never_compiled
    def end(self) -> None:
        self.in_pass = False

    def note(self, checksum: "Checksum", flags: Tensor) -> None:
        """Records a call. Outside a pass of the whole model, a layer keeps only its latest one."""
        if self.are_of_a_pass and not self.in_pass:
            self.raised, self.are_of_a_pass = {}, False
        earlier = self.raised.get(checksum, []) if self.in_pass else []
        self.raised[checksum] = [*earlier, flags]

    def __reduce__(self) -> tuple[Any, ...]:
        return Alarms, ()


@stored_as("CheckedForward")
class CheckedForward(Forward):
    """Tells the alarms when a pass of the model begins and ends."""

    _changes_nothing = False

    def __init__(self, model: nn.Module, alarms: Alarms) -> None:
        super().__init__(model, vars(model).get("forward"))
        self.alarms = alarms

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.alarms.in_pass:  # The model calls itself.
            return Forward.__call__(self, *args, **kwargs)
        self.alarms.begin()
        try:
            return Forward.__call__(self, *args, **kwargs)
        finally:
            self.alarms.end()


class _Known(NamedTuple):
    key: Any
    held: list[Tensor]  # the weight and the bias, so that no others come to have their addresses
    filters: _Filters
    written: Any  # on a GPU, the event for which other streams wait


@stored_as("Checksum")
class Checksum:
    """Checks each call of one layer. It is the Observer in that layer's `_checksum`."""

    def __init__(self, alarms: Alarms, tolerance: float) -> None:
        self.alarms, self.tolerance = alarms, tolerance
        self._known: _Known | None = None  # Any thread may replace it, so each call reads it once.

    def __call__(self, call: Call, output: Tensor) -> None:
        if is_in_backward() or output.is_meta or not call.weight.numel():
            return
        is_training = torch.is_grad_enabled() and call.weight.requires_grad
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            if is_training:  # Not every optimizer counts its changes to a weight.
                self._known, filters = None, _filters_of(call, output.dtype, self.tolerance)
            else:
                filters = self._remembered_filters(call, output.dtype)
            self.alarms.note(self, _alarms_of(call, output, filters))

    def note_missed(self, layer: nn.Module, reason: str) -> None:
        warnings.warn(f"add_checksums: {layer!r} was not checked, since {reason}", stacklevel=4)

    def _remembered_filters(self, call: Call, dtype: torch.dtype) -> _Filters:
        tensors = [tensor for tensor in (call.weight, call.bias) if tensor is not None]
        if any(tensor.is_inference() for tensor in tensors):  # These have no version.
            return _filters_of(call, dtype, self.tolerance)
        forms = [(t.data_ptr(), t._version, t.shape, t.stride()) for t in tensors]
        key, known = (dtype, call.groups, self.tolerance, forms), self._known
        known = known if known is not None and known.key == key else None
        stream = torch.cuda.current_stream(call.weight.device) if call.weight.is_cuda else None
        if stream is not None and torch.cuda.is_current_stream_capturing():
            # What a CUDA graph computes is there only once it has been replayed.
            return _filters_of(call, dtype, self.tolerance) if known is None else known.filters
        if known is None:
            filters = _filters_of(call, dtype, self.tolerance)
            written = None if stream is None else stream.record_event()
            known = self._known = _Known(key, [t.detach() for t in tensors], filters, written)
        elif stream is not None:
            stream.wait_event(known.written)
        return known.filters

    def __reduce__(self) -> tuple[Any, ...]:
        return Checksum, (self.alarms, self.tolerance)


def _checksums(model: nn.Module) -> list[Checksum]:
    found = (vars(module).get("_checksum") for module in model.modules())
    return [checksum for checksum in found if isinstance(checksum, Checksum)]


def has_checksums(model: nn.Module) -> bool:
    return bool(_checksums(model))


def _checked_tolerance(check: Checks, name: str, value: Any) -> float:
    if not 0 < (tolerance := check.number(name, value)) < math.inf:
        raise ValueError(check.complaint(name, tolerance, "a finite, positive value"))
    return tolerance


@stored_as("save_tolerance")
def _save_tolerance(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Stores the tolerance as metadata, so that the state dict still fits the bare model."""
    if checksums := _checksums(model):
        metadata[_TOLERANCE_KEY] = checksums[0].tolerance


@stored_as("load_tolerance")
def _load_tolerance(
    model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Restores the tolerance, if the state dict carries one."""
    if _TOLERANCE_KEY in metadata:
        name = "the stored tolerance"
        tolerance = _checked_tolerance(Checks("load_state_dict"), name, metadata[_TOLERANCE_KEY])
        for checksum in _checksums(model):
            checksum.tolerance = tolerance


def add_checksums(model: Model, *, tolerance: float = 1.0) -> Model:
    """Returns an instrumented copy that checks each float Conv2d's and Linear's result.

    Its outputs and its state dict are those of `instrument(model)`. `detected` gives the alarms.

    Args:
        model: any `nn.Module`. It is left as it was.
        tolerance: multiplies the threshold, which at 1 is the most that rounding can explain.
            Less sees smaller faults, and may raise false alarms. A state dict carries it along.

    Returns:
        The copy, which is called as `model` is.

    Example:
        >>> checked = add_checksums(torch.nn.Conv2d(3, 8, 3))
        >>> with inject(checked, Fault("", "weight", (0, 1, 2, 2), bits=30, image=1)):
        ...     output = checked(torch.randn(3, 3, 8, 8))
        >>> detected(checked).tolist()
        [False, True, False]
    """
    tolerance = _checked_tolerance(_check, "tolerance", tolerance)
    twin, alarms = instrumented_copy(_check, model), Alarms()
    layers = [module for module in twin.modules() if isinstance(module, InstrumentableLayer)]
    if not layers:
        raise ValueError("add_checksums: the model has no float Conv2d or Linear to check")
    for layer in layers:
        layer._checksum = Checksum(alarms, tolerance)
    vars(twin)["forward"] = CheckedForward(twin, alarms)
    twin.register_state_dict_post_hook(_save_tolerance)
    twin.register_load_state_dict_pre_hook(_load_tolerance)
    return twin


def detected(model: nn.Module) -> Tensor:
    """Tells which images raised an alarm in this thread's latest forward pass.

    An alarm in a layer whose first dimension is not the batch counts for every image.

    Args:
        model: a result of `add_checksums` that has run in this thread.

    Returns:
        A bool tensor of shape [batch], on the model's device.

    Example:
        >>> checked = add_checksums(torch.nn.Conv2d(3, 8, 3))
        >>> output = checked(torch.randn(2, 3, 8, 8))
        >>> detected(checked).tolist()
        [False, False]
    """
    Checks("detected").module("model", model)
    checksums = _checksums(model)
    if not checksums:
        raise ValueError("detected: the model has no checksums, but add_checksums's is expected")
    found = [flags for each in checksums for flags in each.alarms.raised.get(each, ())]
    if not found:
        raise ValueError(
            "detected: the model has not run yet in this thread, but a forward pass is expected"
        )
    first = next(iter(checksums[0].alarms.raised.values()), found)[0]
    alike = [
        flags if flags.shape == first.shape else flags.any().expand(first.shape) for flags in found
    ]
    return torch.stack([flags.to(first.device) for flags in alike]).any(0)
