"""Faults in a Linear layer, which runs as a 1x1 convolution of [batch, features, 1, tokens].

A Fault's index has the features last, as the layer's tensors do. The convolution has them first.
"""

import numpy as np
from torch import Tensor, nn

from ..._sites.sites import Site
from ...conv._functions import Call
from ...conv._instrument import why_unsuited
from .._places import Places, Source, features_first, table_of
from ._conv2d import known_parameters, places_of, run_with_table
from ._kind import LayerKind


def _foresee(layer: nn.Linear) -> Places | None:
    if (known := known_parameters(layer)) is None:
        return None
    outputs, inputs = known.weight.shape[:2]
    return Places.of_chain(
        known.weight.shape,
        known.has_bias,
        input=(..., inputs),
        output=(..., outputs),
        dtype=known.weight.dtype,
        images=None,
    )


def _run(layer: nn.Linear, call: Call, source: Source) -> Tensor:
    convolution = places_of(call, call.input)
    outputs, inputs = call.weight.shape[:2]
    places = Places.of_chain(
        (outputs, inputs),
        has_bias=call.bias is not None,
        input=(*call.tokens, inputs),
        output=(*call.tokens, outputs),
        dtype=convolution.dtypes[Site.INPUT],
        images=convolution.images,
    )
    rows = source(places)
    if not len(rows):
        return call.run()
    in_activation = rows["site"] > Site.BIAS
    features = np.where(rows["site"][in_activation] == Site.INPUT, inputs, outputs)
    rows = features_first(rows, features, call.input.shape[-1], in_activation)
    return run_with_table("inject", call, table_of(rows, convolution.shapes))


KIND = LayerKind(nn.Linear, _foresee, _run, why_unsuited)
