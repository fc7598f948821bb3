"""The highway LSTM in plain PyTorch: the tests' reference, and the benchmarks' Python loop."""

import torch
import torch.nn.functional as F


def cell(projected, h, c, weight_hh, bias_hh, mask):
    """One step, from the input's projection. A highway cell has one block more there than gates."""
    hidden, rows = c.shape[-1], weight_hh.shape[0]
    z = projected[:, :rows] + F.linear(h if mask is None else mask * h, weight_hh, bias_hh)
    i, f, g, o, *highway = z.split(hidden, dim=1)
    c = i.sigmoid() * g.tanh() + f.sigmoid() * c
    h = o.sigmoid() * c.tanh()
    if highway:
        r = highway[0].sigmoid()
        h = r * h + (1 - r) * projected[:, rows:]
    return h, c


def gru_cell(projected, h, c, weight_hh, bias_hh, mask):
    r, z, n = projected.chunk(3, 1)
    h_r, h_z, h_n = F.linear(h if mask is None else mask * h, weight_hh, bias_hh).chunk(3, 1)
    z = (z + h_z).sigmoid()
    return (1 - z) * (n + (r + h_r).sigmoid() * h_n).tanh() + z * h, c


def layer(input, parameters, h, c, lengths, mask, reverse, cell=cell, resets=None):
    """One direction over a [steps, batch, features] input. Rows hold their state over padding."""
    weight_ih, weight_hh, bias_ih, bias_hh, *weight_hr = parameters
    steps = range(len(input))
    if lengths is not None:
        real = (torch.arange(len(input), device=input.device)[:, None] < lengths)[..., None]
        input = input.where(real, 0)
        resets = None if resets is None else resets & real[..., 0]
    projected = F.linear(input, weight_ih, bias_ih).unbind()
    outputs = [None] * len(input)
    for t in reversed(steps) if reverse else steps:
        if resets is not None and t + reverse < len(input):
            h, c = (part.masked_fill(resets[t + reverse, :, None], 0) for part in (h, c))
        new_h, new_c = cell(projected[t], h, c, weight_hh, bias_hh, mask)
        new_h = F.linear(new_h, *weight_hr) if weight_hr else new_h
        if lengths is None:
            outputs[t], h, c = new_h, new_h, new_c
        else:
            outputs[t] = new_h.where(real[t], 0)
            h, c = new_h.where(real[t], h), new_c.where(real[t], c)
    return torch.stack(outputs), h, c


def stack(lstm, input, hx=None, lengths=None, masks=None, cell=cell, resets=None, between=()):
    """What `lstm` computes from time-major input, given its dropout masks."""
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=input.device)
    zeros = input.new_zeros(input.shape[1], lstm.hidden_size)
    final_h, final_c, proj_size = [], [], getattr(lstm, "proj_size", 0)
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
            parameters += [getattr(lstm, f"weight_hr_l{n}{suffix}")] if proj_size else []
            h = zeros[:, : proj_size or None] if hx is None else hx[0][index]
            c = zeros if hx is None else hx[1][index]
            mask = None if masks is None else masks[index]
            output, h, c = layer(input, parameters, h, c, lengths, mask, reverse, cell, resets)
            if lstm.mask_output and mask is not None:
                output = output * mask
            outputs.append(output)
            final_h.append(h)
            final_c.append(c)
        input = torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]
        input = input * between[n] if n < len(between) else input
    return input, (torch.stack(final_h), torch.stack(final_c))


def allennlp(layers, input, hx, lengths, masks=None, layer_masks=None):
    """AllenNLP's stacks. `layers` lists each layer's one or two AugmentedLstm modules."""
    final = []
    for n, directions in enumerate(layers):
        if n and layer_masks is not None:
            input = input * layer_masks[n - 1]
        zeros = input.new_zeros(input.shape[1], directions[0].hidden_size)
        h, c = (zeros, zeros) if hx is None else (hx[0][n], hx[1][n])
        outputs = []
        for one in directions:
            ih, hh = one.input_linearity, one.state_linearity
            mask = None if masks is None else masks[len(final)]
            parameters = ih.weight, hh.weight, ih.bias, hh.bias
            output, *state = layer(input, parameters, h, c, lengths, mask, not one.go_forward)
            outputs.append(output)
            final.append(state)
        input = torch.cat(outputs, dim=2)
    return input, tuple(map(torch.stack, zip(*final, strict=True)))


def flat_alternating(lstm, input, lengths, masks=None):
    """AllenNLP's AlternatingHighwayLSTM, whose masks multiply h' itself."""
    hidden, start = lstm.hidden_size, 0
    zeros = input.new_zeros(input.shape[1], hidden)
    for n, bias in enumerate(lstm.bias.view(-1, 5 * hidden)):
        weights = []
        for rows, columns in (input.shape[2], 6 * hidden), (hidden, 5 * hidden):
            weights.append(lstm.weight[start : start + rows * columns].view(rows, columns).T)
            start += rows * columns

        def masked_cell(*arguments, n=n):
            h, c = cell(*arguments)
            return h if masks is None else masks[n] * h, c

        parameters = *weights, None, bias
        input, *_ = layer(input, parameters, zeros, zeros, lengths, None, n % 2 == 1, masked_cell)
    return input


def stanza(lstm, input, hx, lengths, masks=None):
    """Stanza's HighwayLSTM, without its dropout between layers."""
    stored = dict(lstm.named_parameters())
    real = (torch.arange(len(input), device=input.device)[:, None] < lengths)[..., None]
    zeros = input.new_zeros(input.shape[1], lstm.hidden_size)
    final = []
    for n in range(lstm.num_layers):
        outputs = []
        for d, suffix in enumerate(["_l0", "_l0_reverse"][: lstm.num_directions]):
            index, at = len(final), f"lstm.{n}.lstm"
            parameters = [
                stored.get(f"{at}.{name}{suffix}", stored.get(f"{at}.cells.{d}.{name}"))
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            ]
            h, c = (zeros, zeros) if hx is None else (hx[0][index], hx[1][index])
            mask = None if masks is None else masks[index]
            output, *state = layer(input, parameters, h, c, lengths, mask, d == 1)
            outputs.append(output)
            final.append(state)
        carried = (lstm.highway_func or torch.clone)(lstm.highway[n](input))
        input = (torch.cat(outputs, dim=2) + lstm.gate[n](input).sigmoid() * carried).where(real, 0)
    return input, tuple(map(torch.stack, zip(*final, strict=True)))
