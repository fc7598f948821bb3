"""The activations, as the sequences of rounded float32 operations that the kernels run."""

import torch
import torch.nn.functional as F


def fma(a, b, c):
    """A product of two float32 values is exact in float64."""
    a, b, c = (torch.as_tensor(x, dtype=torch.float32).double() for x in (a, b, c))
    return (a * b + c).float()


def polynomial(x, *coefficients):
    result = coefficients[0]
    for coefficient in coefficients[1:]:
        result = fma(x, result, coefficient)
    return result


def ramp(x, slope):
    return fma(x, slope, 0.5).clamp(0, 1)


def exp_plus(x, rate, addend):
    place = ramp(x, torch.tensor(rate) * torch.tensor(1.44269504) / 128).double() * 128 - 64
    whole = (place + 1).round() - 1  # A tie goes to the odd number.
    power = polynomial(place - whole, 0.00958285574, 0.0559064671, 0.240240991, 0.693124175, 1)
    return fma(power, torch.exp2(whole), addend)


def sigmoid(x, rate=1.0):
    return 1 / exp_plus(x, -rate, 1)


def mish(x):
    power = exp_plus(x.clamp(max=16), 1.0, 0)
    n = power * (power + 2)
    return x * (n * (1 / (n + 2)))


def gelu(x):
    coefficients = 2.23818994e-06, -6.11624363e-05, -2.49721249e-04, 7.29375791e-02, 1.59565627
    return x * sigmoid(x * polynomial(x * x, *coefficients))


# By name, the kernels' formula and PyTorch's function. The two with a slope are exact.
CURVES = {
    "hardsigmoid": (lambda x: ramp(x, 1 / 6), F.hardsigmoid),
    "hardswish": (lambda x: x * ramp(x, 1 / 6), F.hardswish),
    "sigmoid": (sigmoid, torch.sigmoid),
    "tanh": (lambda x: fma(sigmoid(x, 2.0), 2, -1), torch.tanh),
    "silu": (lambda x: x * sigmoid(x), F.silu),
    "mish": (mish, F.mish),
    "gelu": (gelu, F.gelu),
    "gelu_tanh": (
        lambda x: x * sigmoid(x * fma(x * x, 0.044715, 1), 1.59576912),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
}
NAMES = "leaky_relu", "prelu", *CURVES


def curve(name, x, slope):
    if name in ("relu", "relu6"):
        return x.clamp(0, 6 if name == "relu6" else None)
    return CURVES[name][0](x) if name in CURVES else torch.where(x < 0, x * slope, x)
