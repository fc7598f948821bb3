"""Runs a drop-in whose inner modules do more than hold parameters.

The kernels read those modules' weights and never call them. So a part that has been replaced, as by
LoRA, or that has hooks, is called as the original library calls it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.models import WEIGHT_HOOKS
from ._stack import State


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks, other than those that compute a weight, or a replaced forward."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    early = module._forward_pre_hooks.values()
    return "forward" in module.__dict__ or not all(isinstance(h, WEIGHT_HOOKS) for h in early)


def must_be_called(module: nn.Module, plain: type[nn.Module]) -> bool:
    """Whether a call of `module` may do something else than that of a `plain` one."""
    return type(module).forward is not plain.forward or has_hooks(module)


def states_at(states: State | None, first: int, count: int) -> State | None:
    if states is None or count == states[0].shape[0]:
        return states
    return states[0][first : first + count], states[1][first : first + count]


def masks_at(masks: Tensor | None, first: int, count: int) -> Tensor | None:
    return None if masks is None else masks[first : first + count]


def joined_states(states: Sequence[State]) -> State:
    if len(states) == 1:
        return states[0]
    return torch.cat([h for h, _ in states]), torch.cat([c for _, c in states])


def run_steps(
    cell: Callable[[Tensor, State], State],
    inputs: PackedSequence,
    state: State | None,
    hidden: int,
    mask: Tensor | None,
    reverse: bool,
) -> tuple[PackedSequence, State]:
    """Calls `cell(tokens, (h, c))` for each step. States are [1, batch, hidden]."""
    order, back = inputs.sorted_indices, inputs.unsorted_indices
    if state is None:
        h = c = inputs.data.new_zeros(int(inputs.batch_sizes[0]), hidden)
    else:
        h, c = (part[0] if order is None else part[0, order] for part in state)
    mask = mask if mask is None or order is None else mask[order]
    steps = list(inputs.data.split(inputs.batch_sizes.tolist()))
    for step in sorted(range(len(steps)), reverse=reverse):
        rows = len(steps[step])
        fed = h[:rows] if mask is None else (h[:rows] * mask[:rows]).to(h.dtype)
        steps[step], memory = cell(steps[step], (fed, c[:rows]))
        h, c = torch.cat([steps[step], h[rows:]]), torch.cat([memory, c[rows:]])
    if back is not None:
        h, c = h[back], c[back]
    return inputs._replace(data=torch.cat(steps)), (h[None], c[None])


def apply_cell(projected: Tensor, recurrent: Tensor, c: Tensor) -> State:
    """The next h and c, from the input's four or six blocks and the state's four or five."""
    hidden = c.shape[1]
    i, f, g, o, *highway = (projected[:, : recurrent.shape[1]] + recurrent).split(hidden, 1)
    c = i.sigmoid() * g.tanh() + f.sigmoid() * c
    h = o.sigmoid() * c.tanh()
    if highway:
        r = highway[0].sigmoid()
        h = r * h + (1 - r) * projected[:, -hidden:]
    return h, c
