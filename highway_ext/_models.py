"""What the tools that convert whole models need."""

import copy
from typing import TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model) -> Model:
    # A tensor that a hook has computed from the parameters would refuse to be copied.
    held = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in held if not t.is_leaf})
