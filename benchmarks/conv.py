"""Times the instrumentable convolution beside its peers: `python -m benchmarks.conv`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from highway_ext import conv2d, conv_backward_input, conv_backward_weight, instrument
from tests.conv.reference import assert_close_to_float64

from .layers import DEPTHWISE, FIELDS, RESNET_LAYERS, Layer, Layers
from .measure import cpu_ms, gpu_ms, graph_ms, in_turns, print_comparison, run_suites

LAYERS = RESNET_LAYERS | {"stem": Layer(64, 3, 224, 64, 7, 2)}
_REPEATS = 5


def use_cudnn_at_its_best(tf32: bool) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = tf32


def tensors(layer: Layer, device: str) -> tuple[Tensor, Tensor]:
    input = torch.randn(layer.batch, layer.inputs, layer.size, layer.size, device=device)
    return input, torch.randn(layer.weight_shape, device=device)


def checked(layer: Layer, input: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    """Our convolution, with its last image checked."""
    work = partial(conv2d, input, weight, None, *layer.window)
    options = dict(zip(("stride", "padding", "dilation", "groups"), layer.window, strict=True))
    assert_close_to_float64(work()[-1:], input[-1:], weight, **options)
    return work


def against_cudnn(layer: Layer, input: Tensor, weight: Tensor) -> dict[str, float]:
    use_cudnn_at_its_best(tf32=False)
    works = checked(layer, input, weight), partial(F.conv2d, input, weight, None, *layer.window)
    ours, peer = in_turns(partial(graph_ms, repeats=_REPEATS), *works)
    return {"ours": 1000 * ours, "cuDNN": 1000 * peer}


def forward(layers: Layers) -> None:
    times = {name: against_cudnn(layer, *tensors(layer, "cuda")) for name, layer in layers.items()}
    print_comparison("float32, NCHW, TF32 off", "µs", times)


def variations(_: Layers) -> None:
    usual = RESNET_LAYERS["3x3-28"]
    changes: dict[str, tuple[Layer, Callable[[Tensor], Tensor]]] = {
        "channels-last": (usual, lambda t: t.contiguous(memory_format=torch.channels_last)),
        "float16": (usual, Tensor.half),
        "float64": (usual, Tensor.double),
        "batch 1": (usual._replace(batch=1), Tensor.float),
        "batch 256": (usual._replace(batch=256), Tensor.float),
        "32 groups": (usual._replace(groups=32), Tensor.float),
        "depthwise": (DEPTHWISE, Tensor.float),
    }
    times = {
        name: against_cudnn(layer, *map(change, tensors(layer, "cuda")))
        for name, (layer, change) in changes.items()
    }
    print_comparison("3x3-28 with one thing changed, and a depthwise layer", "µs", times)


def gradients(layers: Layers) -> None:
    use_cudnn_at_its_best(tf32=True)
    times: dict[str, dict[str, dict[str, float]]] = {"weight": {}, "input": {}}
    for name, layer in layers.items():
        input, weight = tensors(layer, "cuda")
        grad = torch.randn_like(F.conv2d(input, weight, None, *layer.window))
        of_weight = input, weight.shape, grad, *layer.window
        of_input = input.shape, weight, grad, *layer.window
        pairs: dict[str, list[Callable[[], Tensor]]] = {
            "weight": [
                partial(conv_backward_weight, *of_weight),
                partial(conv2d_weight, *of_weight),
            ],
            "input": [partial(conv_backward_input, *of_input), partial(conv2d_input, *of_input)],
        }
        for of, works in pairs.items():
            found, expected = (work() for work in works)
            # The same engine may add in another order.
            assert (found - expected).norm() <= 1e-4 * expected.norm()
            ours, peer = in_turns(gpu_ms, *works)
            times[of][name] = {"ours": 1000 * ours, "torch.nn.grad": 1000 * peer}
    for of, figures in times.items():
        print_comparison(f"The {of}'s gradient, without graphs", "µs", figures)


def model(_: Layers) -> None:
    import timm  # It is slow to import, and only this suite needs it.

    plain = timm.create_model("resnet50").cuda().eval()
    ours, images = instrument(plain), torch.randn(64, 3, 224, 224, device="cuda")

    def train(network: torch.nn.Module) -> None:
        network(images).sum().backward()

    def time(network: torch.nn.Module, tf32: bool) -> tuple[float, float]:
        use_cudnn_at_its_best(tf32)
        with torch.no_grad():
            inference = gpu_ms(partial(network.eval(), images))
        return inference, gpu_ms(partial(train, network.train()))

    use_cudnn_at_its_best(tf32=False)
    with torch.no_grad():
        expected = plain(images)
        assert (ours(images) - expected).norm() <= 1e-4 * expected.norm()
    columns = {
        "ours": time(ours, False),
        "cuDNN": time(plain, False),
        "with TF32": time(plain, True),
    }
    times = {
        name: {title: pair[i] for title, pair in columns.items()}
        for i, name in enumerate(["inference", "forward and backward"])
    }
    print_comparison("ResNet-50, batch 64, float32, TF32 off", "ms", times)


def on_cpu(layers: Layers) -> None:
    times = {}
    for name, layer in layers.items():
        input, weight = tensors(layer._replace(batch=4), "cpu")
        peer = partial(F.conv2d, input, weight, None, *layer.window)
        times[name] = {
            "ours": cpu_ms(checked(layer, input, weight), 9),
            "F.conv2d": cpu_ms(peer, 9),
        }
    print_comparison(f"CPU, batch 4, {torch.get_num_threads()} threads", "ms", times)


SUITES = {
    "layers": forward,
    "variations": variations,
    "gradients": gradients,
    "model": model,
    "cpu": on_cpu,
}


def main() -> None:
    run_suites(__doc__, SUITES, LAYERS, FIELDS, Layer)


if __name__ == "__main__":
    main()
