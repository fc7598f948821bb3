"""The highway LSTM in plain PyTorch: the tests' reference, and the benchmarks' Python loop."""

import torch
import torch.nn.functional as F


def cell(projected, h, c, weight_hh, bias_hh, mask):
    """One step, from the input's projection. A highway cell has one block more there than gates."""
    hidden, rows = h.shape[-1], weight_hh.shape[0]
    z = projected[:, :rows] + F.linear(h if mask is None else mask * h, weight_hh, bias_hh)
    i, f, g, o, *highway = z.split(hidden, dim=1)
    c = i.sigmoid() * g.tanh() + f.sigmoid() * c
    h = o.sigmoid() * c.tanh()
    if highway:
        r = highway[0].sigmoid()
        h = r * h + (1 - r) * projected[:, rows:]
    return h, c


def layer(input, parameters, h, c, lengths, mask, reverse, cell=cell):
    """One direction over a [steps, batch, features] input. Rows hold their state over padding."""
    weight_ih, weight_hh, bias_ih, bias_hh = parameters
    steps = range(len(input))
    if lengths is not None:
        real = (torch.arange(len(input), device=input.device)[:, None] < lengths)[..., None]
        input = input.where(real, 0)
    projected = F.linear(input, weight_ih, bias_ih).unbind()
    outputs = [None] * len(input)
    for t in reversed(steps) if reverse else steps:
        new_h, new_c = cell(projected[t], h, c, weight_hh, bias_hh, mask)
        if lengths is None:
            outputs[t], h, c = new_h, new_h, new_c
        else:
            outputs[t] = new_h.where(real[t], 0)
            h, c = new_h.where(real[t], h), new_c.where(real[t], c)
    return torch.stack(outputs), h, c


def stack(lstm, input, hx=None, lengths=None, masks=None, cell=cell):
    """What `lstm` computes from time-major input, given its recurrent dropout masks."""
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=input.device)
    zeros = input.new_zeros(input.shape[1], lstm.hidden_size)
    final_h, final_c = [], []
    for n in range(lstm.num_layers):
        passes = {
            "forward": {"": False},
            "backward": {"": True},
            "alternating": {"": n % 2 == 1},
            "bidirectional": {"": False, "_reverse": True},
        }[lstm.direction]
        outputs = []
        for suffix, reverse in passes.items():
            index = len(final_h)
            names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
            parameters = [getattr(lstm, f"{name}_l{n}{suffix}", None) for name in names]
            h, c = (zeros, zeros) if hx is None else (hx[0][index], hx[1][index])
            mask = None if masks is None else masks[index]
            output, h, c = layer(input, parameters, h, c, lengths, mask, reverse, cell)
            outputs.append(output)
            final_h.append(h)
            final_c.append(c)
        input = torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]
    return input, (torch.stack(final_h), torch.stack(final_c))
