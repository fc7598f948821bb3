"""Faults in any module, which stays on its own kernels.

Its forward is given corrupted copies of its parameters and of its input, and its output is
corrupted afterwards. The input and the output are the first tensor in its arguments and result.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core import torch_private
from .._core.arguments import FLOAT_DTYPES, is_dense
from .._core.models import tensors_in, version_of
from .._sites.forwards import Forward, has_foreign_forward
from .._sites.sites import IN_CHAIN, Kind, Site
from ..conv._instrument import uncalled_layers
from ._hooks import is_hooked
from ._parameters import copy_with, site_of, stored_names, stored_tensor, substituting
from ._places import NO_ROWS, SITE, Places, Source, corrupt, features_first, table_of
from ._recomputation import bits_of
from .targets import module_kind_of
from .targets._conv2d import run_with_table
from .targets._kind import Sums

# The operator lacks these formats, so it is given their bits in another of the same width.
_DISGUISES = {torch.int64: torch.float64, torch.int16: torch.float16}
_FORMATS = {*FLOAT_DTYPES, torch.int8, torch.uint8, torch.int32, *_DISGUISES}
_PLAIN = Tensor, bool, int, float, str, type(None)


def _takes_faults(tensor: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and not nn.parameter.is_lazy(tensor)
        and tensor.dtype in _FORMATS
        and is_dense(tensor)
        and not hasattr(tensor, "__tensor_flatten__")
        and tensor.numel() > 0
    )


def parameter_places(name: str, tensor: Any, images: int | None) -> Places | None:
    """Returns the part of a call that is one parameter, or None if it can take no faults."""
    if not _takes_faults(tensor):
        return None
    site = site_of(name)
    return Places({site: tuple(tensor.shape)}, {site: tensor.dtype}, 0, images, True, name)


def _activation_places(site: Site, tensor: Tensor, dim: int | None, sums: Sums | None) -> Places:
    shape = tuple(size for axis, size in enumerate(tensor.shape) if axis != dim)
    dtypes = {site: tensor.dtype}
    if sums is not None:
        dtypes |= dict.fromkeys(IN_CHAIN, tensor.dtype)
        dtypes[Site.ACCUMULATOR] = torch.promote_types(tensor.dtype, torch.float32)
    images = 1 if dim is None else tensor.shape[dim]
    return Places(dict.fromkeys(dtypes, shape), dtypes, sums.steps if sums else 0, images, True)


def corrupted(tensor: Tensor, dim: int | None, rows: np.ndarray, places: Places) -> Tensor:
    """Returns a copy with the same strides and these faults. `dim` is the batch's."""
    if not len(rows):
        return tensor
    rows = places.drawn(rows)
    batch = tensor[None] if dim is None else tensor.movedim(dim, 0)
    flat = batch.reshape(len(batch), -1, 1, 1)
    if tensor.dtype in _DISGUISES:
        is_value = rows["kind"] == Kind.VALUE
        values = rows["operand"][is_value].view(np.float64).astype(np.int64)
        rows, flat = places.overwritten(rows, is_value, values), flat.view(_DISGUISES[tensor.dtype])
    table = table_of(rows, dict.fromkeys(places.shapes, flat.shape[1:]))
    table[:, SITE] = Site.OUTPUT
    found = corrupt("inject", flat, table)
    found = (found.view(tensor.dtype) if tensor.dtype in _DISGUISES else found).view(batch.shape)
    found = found[0] if dim is None else found.movedim(0, dim)
    found = found if found.stride() == tensor.stride() else torch.empty_like(tensor).copy_(found)
    if tensor.requires_grad and not found.requires_grad:
        # Even with gradients off, matmul picks its kernel by this, and would round otherwise.
        with torch.inference_mode(False):
            return (found.clone() if found.is_inference() else found.detach()).requires_grad_()
    return found


def _first_tensor(structure: Any) -> Tensor | None:
    return next(iter(tensors_in(structure)), None)


def _replaced(structure: Any, old: Tensor, new: Tensor) -> Any:
    if structure is old:
        return new
    return torch_private.tree_map_only(Tensor, lambda each: new if each is old else each, structure)


class _Call:
    def __init__(self, forward: Forward, args: Any, kwargs: Any, source: Source) -> None:
        self.forward, self.layer, self.source = forward, forward.module, source
        self.kind, self.arguments = module_kind_of(self.layer), (args, kwargs)
        self.input = (
            args[0] if args and isinstance(args[0], Tensor) else _first_tensor(self.arguments)
        )
        self.is_packed = any(isinstance(each, PackedSequence) for each in (*args, *kwargs.values()))
        self.dim: int | None = None
        self.images = 1
        if self.input is not None and self.input.is_nested:
            raise self._refusal("its input is a nested tensor")
        if self.input is not None and not self.is_packed:
            self.dim = self.kind.batch_dim(self.layer, self.input)
            self.images = 1 if self.dim is None else self.input.shape[self.dim]
        self.parameters: dict[str, tuple[Tensor, np.ndarray, Places]] = {}  # that have faults

    def _refusal(self, reason: str) -> ValueError:
        kind = type(self.layer).__name__
        return ValueError(f"inject: a {kind} cannot take these faults, since {reason}")

    def _rows(self, places: Places) -> np.ndarray:
        rows = self.source(places)
        if self.is_packed and (rows["image"] >= 0).any():
            raise self._refusal("they name an image, and its input is a PackedSequence")
        return rows

    def run(self) -> Any:
        given = self.input
        self._find_parameters()
        self._corrupt_input()
        version = None if self.input is None else version_of(self.input)
        lone = self._images_with_their_own_parameters()
        spare = self.input.clone() if lone and self.input is not None else None
        shared = self._parameters_of(None)
        result = self._call(shared, self.arguments)

        output = _first_tensor(result)
        if output is None or not _takes_faults(output):
            if lone:
                raise self._refusal("they name an image, and it returns no tensor")
            return result
        dim = self.dim if self.input is not None else 0
        dim = dim if dim is not None and dim < output.dim() else None
        sums = None if has_foreign_forward(self.layer) else self.kind.sums(self.layer)
        places = _activation_places(Site.OUTPUT, output, dim, sums)
        rows = self._rows(places)
        in_sums = rows[rows["site"] > Site.OUTPUT] if len(rows) else NO_ROWS

        found = self._with_sums(result, shared, in_sums, sums)
        for image in lone:
            assert spare is not None and self.input is not None
            own = self._parameters_of(image)
            again = self._call(own, _replaced(self.arguments, self.input, spare.clone()))
            found = self._with_image(found, self._with_sums(again, own, in_sums, sums), image)
        last = tensors_in(found)[0]
        struck = corrupted(last, dim, rows[rows["site"] == Site.OUTPUT], places)
        is_in_place = output is self.input and (
            version_of(output) != version or getattr(self.layer, "inplace", False) is True
        )
        if is_in_place and given is not None and struck is not given:
            struck = given.copy_(struck)  # The caller may go on with the tensor that it passed.
        return found if struck is last else _replaced(found, last, struck)

    def _find_parameters(self) -> None:
        for name in stored_names(self.layer):
            tensor: Any = stored_tensor(self.layer, name)
            tensor = getattr(self.layer, name) if tensor is None else tensor
            places = parameter_places(name, tensor, self.images)
            if places is not None and len(rows := self._rows(places)):
                self.parameters[name] = tensor, rows, places

    def _corrupt_input(self) -> None:
        if self.input is not None and _takes_faults(self.input):
            places = _activation_places(Site.INPUT, self.input, self.dim, None)
            struck = corrupted(self.input, self.dim, self._rows(places), places)
            if struck is not self.input:
                self.arguments, self.input = _replaced(self.arguments, self.input, struck), struck

    def _images_with_their_own_parameters(self) -> list[int]:
        """The layer runs again for each of these, which must leave no trace."""
        named = {
            int(n) for _, rows, _ in self.parameters.values() for n in np.unique(rows["image"])
        }
        images = sorted(named - {-1}) if self.images > 1 else []
        if images:
            is_stateless = not (
                self.layer.training and next(self.layer.buffers(), None) is not None
            )
            leaves = torch_private.tree_leaves(self.arguments)
            if not is_stateless or not all(isinstance(leaf, _PLAIN) for leaf in leaves):
                raise self._refusal("they name an image, and its call may change a state")
            inner = set(self.layer.modules()) - {self.layer} - uncalled_layers(self.layer)
            if any(map(is_hooked, inner)):  # Their calls would have other numbers the next time.
                raise self._refusal("they name an image, and a module inside it has faults too")
        return images

    def _parameters_of(self, image: int | None) -> dict[str, Tensor]:
        """Returns the corrupted parameters that one image sees, or that all the others do."""
        found = {}
        for name, (tensor, rows, places) in self.parameters.items():
            own = rows[(rows["image"] < 0) | (rows["image"] == image) | (self.images == 1)]
            own["image"] = -1
            found[name] = corrupted(tensor, None, own, places)
        return found

    def _call(self, tensors: dict[str, Tensor], arguments: Any) -> Any:
        layer, (args, kwargs), refresh = self.layer, arguments, self.kind.refresh
        if not tensors:
            return Forward.__call__(self.forward, *args, **kwargs)
        if refresh is None and all(stored_tensor(layer, name) is not None for name in tensors):
            with substituting(layer, tensors.get):
                return Forward.__call__(self.forward, *args, **kwargs)
        if has_foreign_forward(layer):
            raise self._refusal("its forward was replaced on the instance")
        twin = copy_with(layer, tensors)
        if refresh is not None:
            refresh(twin)
        return type(twin).forward(twin, *args, **kwargs)

    def _with_image(self, result: Any, own: Any, image: int) -> Any:
        """Returns `result` with one image's part of each tensor taken from `own`."""
        others = iter(enumerate(tensors_in(own)))

        def joined(tensor: Tensor) -> Tensor:
            number, other = next(others)
            dim = self.kind.later_batch_dim if number else self.dim or 0
            if tensor.shape != other.shape or tensor.shape[dim : dim + 1] != (self.images,):
                raise self._refusal("they name an image, and an output has no row for each")
            tensor = tensor.clone()
            tensor.select(dim, image).copy_(other.select(dim, image))
            return tensor

        return torch_private.tree_map_only(Tensor, joined, result)

    def _with_sums(
        self, output: Any, tensors: dict[str, Tensor], rows: np.ndarray, sums: Sums | None
    ) -> Any:
        """Computes the sums again, with the faults and without, and takes those that differ."""
        if sums is None or self.input is None or not len(rows):
            return output
        weight, bias = (tensors.get(name, getattr(self.layer, name)) for name in ("weight", "bias"))
        call = sums.call(self.input[None] if self.dim is None else self.input, weight, bias)
        features, count = len(call.weight), call.input.shape[-1]
        if sums.has_features_last:
            rows = features_first(rows, features, count)
        table = table_of(rows, dict.fromkeys(IN_CHAIN, (features, 1, count)))
        faulty, clean = (
            (each[:, :, 0].mT if sums.has_features_last else each).reshape(output.shape)
            for each in (run_with_table("inject", call, table), call.run())
        )
        chosen = torch.where(bits_of(faulty.detach()) == bits_of(clean.detach()), output, faulty)
        return torch.empty_like(output).copy_(chosen)


def run_on_own_kernels(forward: Forward, args: Any, kwargs: Any, source: Source) -> Any:
    """Calls the forward that `forward` stands in for, with the faults that `source` gives."""
    return _Call(forward, args, kwargs, source).run()
