"""Range restriction and checksums."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from highway_ext import Int8Conv2d, instrument
from highway_ext.faults import Fault, add_checksums, detected, inject, restrict_ranges
from tests.conv.cases import DTYPES, SEEDS, name_of, random_case
from tests.conv.reference import assert_same_bits
from tests.cuda import assert_host_does_not_wait, capture

from .reference import IN_CHAIN, SITES

PROTECTIONS = {"ranges": restrict_ranges, "checksums": lambda model, data: add_checksums(model)}
HUGE = Fault("3", "output", (1, 0, 0), value=1e4, image=2)


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", PROTECTIONS)
def test_a_protected_copy_has_the_same_names_state_modes_and_clean_bits(cnn, images, name):
    cnn[1].train()
    state = copy.deepcopy(cnn.state_dict())
    protected = PROTECTIONS[name](cnn, images)
    modes = [[(n, m.training) for n, m in each.named_modules()] for each in (protected, cnn)]
    assert modes[0] == modes[1]
    for each in protected, cnn:
        found = {key: value for key, value in each.state_dict().items() if ".range_" not in key}
        torch.testing.assert_close(found, state, rtol=0, atol=0)
    assert_same_bits(protected.eval()(images), cnn.eval()(images))
    with inject(cnn, HUGE):
        assert cnn(images).abs().max() > 100


@pytest.mark.parametrize("name", PROTECTIONS)
def test_a_protection_survives_copying_saving_and_moving(cnn, images, name):
    device, original = images.device, PROTECTIONS[name](cnn.cpu(), images.cpu())
    original(images.cpu())
    for model in copy.deepcopy(original), reloaded(original), instrument(original), original:
        with inject(model.to(device, torch.float64), HUGE):
            output = model(images.double())
        if name == "ranges":
            assert output.abs().max() < 10
        else:
            assert detected(model).tolist() == [False, False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", PROTECTIONS)
def test_the_host_does_not_wait(cnn, images, name):
    model = PROTECTIONS[name](cnn, images)
    assert_host_does_not_wait(lambda: (model(images), name == "checksums" and detected(model)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_checksums_serve_other_streams_and_cuda_graphs(cnn, images):
    model, stream = add_checksums(cnn).requires_grad_(False), torch.cuda.Stream()
    add_checksums(cnn)(images)  # Loading a kernel for the first time may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 27)
    model(images)
    with torch.cuda.stream(stream):
        model(images)
        assert not detected(model).any()
    graph, alarms = capture(lambda: (model(images), detected(model))[1])
    model(images)
    images[1] = math.nan
    graph.replay()
    assert alarms.tolist() == [False, True, False, False]


def identity(device="cpu"):
    layer = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("seen", "margin", "expected"),
    [
        ((-2, 4), 0, [-2, -2, 3, 4, 4, 0]),
        ((-2, 4), 0.5, [-3, -3, 3, 6, 6, 0]),
        ((2, 4), 0.25, [1.5, 1.5, 3, 5, 5, 1.5]),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_outputs_are_clamped_to_what_all_batches_gave(device, dtype, seen, margin, expected):
    data = ((torch.tensor([[float(value)]]), "label") for value in seen)
    model = restrict_ranges(identity(device), data, margin=margin).to(dtype)
    input = torch.tensor([-math.inf, -9, 3, 9, math.inf, math.nan], device=device, dtype=dtype)
    assert model(input[:, None]).flatten().tolist() == expected


def test_a_bound_beyond_float16_is_its_largest_value():
    model = restrict_ranges(identity(), torch.tensor([[1e9], [0]])).half()
    assert model(torch.tensor([math.inf]).half()).item() == 65504


def test_layers_are_chosen_by_name_or_class():
    model, data = nn.Sequential(identity(), nn.ReLU(inplace=True)), torch.tensor([[-1.0], [2]])
    for layers in nn.ReLU, "1", ["1", nn.ReLU]:
        protected, input = restrict_ranges(model, data, layers=layers, margin=0), 9 * data
        assert protected[0](input).tolist() == [[-9], [18]]
        assert protected(input).tolist() == [[0], [2]]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_restricted_model_compiles_whole_and_trains():
    model = restrict_ranges(nn.Sequential(identity(), nn.ReLU(True)), torch.tensor([[-1.0], [2]]))
    torch.compile(model, fullgraph=True, backend="eager")(
        torch.tensor([[1.5], [7]])
    ).sum().backward()
    assert model[0].weight.grad.item() == 1.5


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([], {}, ValueError, "calibration_data is empty"),
        (3, {}, TypeError, "calibration_data's type"),
        (torch.tensor([[math.nan]]), {}, ValueError, "a value in calibration_data"),
        (torch.tensor([[3e38]]), {}, ValueError, "the range of '0' on calibration_data"),
        (torch.ones(1, 1), {"margin": -1}, ValueError, "margin is -1"),
        (torch.ones(1, 1), {"margin": math.nan}, ValueError, "margin is nan"),
        (torch.ones(1, 1), {"layers": "fc"}, ValueError, "an entry of layers is 'fc'"),
        (torch.ones(1, 1), {"layers": nn.ReLU}, ValueError, "layers is .* one or more that run"),
    ],
)
def test_restrict_ranges_refuses_what_gives_no_bounds(data, options, error, message):
    model = nn.Sequential(identity())
    nn.init.constant_(model[0].weight, 2)
    with pytest.raises(error, match=f"^restrict_ranges: {message}"):
        restrict_ranges(model, data, **options)


def checked_layer(input, weight, bias, options, **more):
    outputs, inputs, *size = weight.shape
    layer = nn.Conv2d(inputs * options.get("groups", 1), outputs, size, bias=False, **options)
    layer.weight, layer.bias = (t if t is None else nn.Parameter(t) for t in (weight, bias))
    return add_checksums(layer, **more).requires_grad_(False)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_any_convolution_passes_clean_and_fails_with_a_large_fault(device, seed):
    case = random_case(seed)
    input, *others = case.tensors(device)
    layer = checked_layer(input, *others, case.options)
    output = layer(input)
    assert not detected(layer).any()
    last = len(detected(layer)) - 1
    with inject(
        layer, Fault("", "output", [n - 1 for n in output.shape[-3:]], value=6e4, image=last)
    ):
        layer(input)
    assert detected(layer).tolist() == [False] * last + [True]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_no_false_alarm_when_roundings_add_up_or_values_underflow(device, dtype):
    info = torch.finfo(dtype)
    for factor in 0.0013, 0.37 * info.tiny, 0:
        input = torch.tensor([1, 0.7, 1.1, info.tiny, 0.3 * info.tiny, 0], dtype=dtype)
        input = input.view(-1, 1, 1, 1).repeat(1, 512, 3, 3).to(device)
        weight = torch.full((48, 512, 3, 3), factor, dtype=dtype, device=device)
        for bias in None, weight.new_full((48,), 100.1):
            layer = checked_layer(input, weight, bias, {})
            layer(input)
            assert not detected(layer).any()


@pytest.mark.parametrize("value", [50, math.inf, math.nan])
@pytest.mark.parametrize("site", SITES)
def test_a_fault_at_any_site_is_seen_in_its_image_alone(cnn, images, site, value):
    model, index = add_checksums(cnn), {"weight": (1, 1, 1, 1), "bias": 1}.get(site, (1, 1, 1))
    step = 4 if site in IN_CHAIN else None
    with inject(model, Fault("0", site, index, value=value, step=step, image=1)):
        model(images)
    assert detected(model).tolist() == [False, True, False, False]
    model(images[:3])
    assert detected(model).tolist() == [False] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_under_autocast_only_faults_raise_alarms(cnn, images, dtype):
    model = add_checksums(cnn)
    faults = HUGE, Fault("7", "output", 0, value=math.inf, image=0)
    with torch.no_grad():
        model(images)
        with torch.autocast(images.device.type, dtype), inject(model, faults):
            model(images)
    assert detected(model).tolist() == [True, False, True, False]


def test_alarms_near_the_threshold_do_not_depend_on_the_batch(device):
    model, input = add_checksums(nn.Linear(300, 40, device=device)), torch.randn(1, 300).to(device)

    def alarms(values):
        faults = [Fault("", "output", 0, value=v, image=i) for i, v in enumerate(values)]
        with inject(model, faults), torch.no_grad():
            model(input.repeat(len(values), 1))
        return detected(model).tolist()

    low = model(input)[0, 0].item()
    high = low + 1
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if alarms([middle])[0] else (middle, high)
    assert alarms([low, high] * 33) == [False, True] * 33


def test_a_smaller_tolerance_sees_smaller_faults():
    layer, input = nn.Linear(300, 40), torch.randn(1, 300)
    fault = Fault("", "output", 0, value=layer(input)[0, 0].item() + 1e-3)
    for tolerance, expected in (1, False), (0.01, True):
        model = add_checksums(layer, tolerance=tolerance)
        with inject(model, fault):
            model(input)
        assert detected(model).item() is expected


def test_errors_that_cancel_in_one_pixel_are_not_seen():
    layer = nn.Linear(1, 2)
    model, clean = add_checksums(layer), layer(torch.zeros(1)).tolist()
    with inject(model, [Fault("", "output", k, value=clean[1 - k]) for k in (0, 1)]):
        assert model(torch.zeros(1)).tolist() == clean[::-1]
    assert not detected(model).item()


def test_checksums_follow_new_weights_but_not_a_write_to_their_memory(cnn, images):
    model = add_checksums(cnn)

    def alarms():
        with torch.no_grad():
            model(images)
        return detected(model).tolist()

    assert not any(alarms())
    model.load_state_dict({key: 2 * value for key, value in cnn.state_dict().items()})
    assert not any(alarms())
    model(images).sum().backward()
    assert not detected(model).any()
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad
    assert not any(alarms())
    model[0].weight.data[0, 0, 0, 0] = 50
    assert all(alarms())


def test_checksums_work_in_inference_mode(cnn, images):
    with torch.inference_mode():
        model = add_checksums(cnn)
        model(images)
        model[0].weight.mul_(2)
        with inject(model, HUGE):
            model(images)
    assert detected(model).tolist() == [False, False, True, False]


class Centred(nn.Conv2d):
    def forward(self, input):
        return F.conv2d(input, self.weight - self.weight.mean(), padding="same").relu()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shared = Centred(2, 2, 2), nn.Linear(3, 3)

    def forward(self, x):
        x = self.layer(checkpoint(self.layer, x, use_reentrant=False))
        return self.shared(x.flatten(0, 1))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("layer", "output", (0, 0, 0), value=-50, image=1), [False, True]),
        (Fault("layer", "output", (0, 0, 0), value=-50, image=0, call=1), [True, False]),
        (Fault("shared", "output", (0, 0), value=50, image=3), [True, True]),
    ],
    ids=["first call", "second call", "not the batch"],
)
@pytest.mark.filterwarnings("error")
def test_every_call_of_any_layer_counts(fault, expected):
    model, input = add_checksums(add_checksums(Twice())), torch.randn(2, 2, 3, 3)
    for run in (
        model,
        lambda x: model.forward(x),
        lambda x: checkpoint(model, x, use_reentrant=False),
    ):
        with inject(model, fault):
            run(input).sum().backward()
        assert detected(model).tolist() == expected
    model.layer(input[:1])
    assert detected(model).tolist() == [False]


@pytest.mark.usefixtures("fresh_compiler")
def test_forward_and_a_compiled_model_raise_alarms_too():
    model = add_checksums(nn.Sequential(nn.Conv2d(1, 2, 1, padding=1, padding_mode="reflect")))
    input = torch.randn(3, 1, 2, 2)
    input[1] = math.nan
    for run in model.forward, torch.compile(model, backend="eager"):
        for count in 3, 1, 0:
            run(input[:count])
            assert detected(model).tolist() == [False, True, False][:count]


def test_checksums_refuse_what_they_cannot_check():
    layer = nn.Conv2d(1, 1, 1)
    with pytest.raises(ValueError, match="has no checksums"):
        detected(layer)
    with pytest.raises(ValueError, match="has not run yet"):
        detected(add_checksums(layer))
    with pytest.raises(ValueError, match="tolerance is 0"):
        add_checksums(layer, tolerance=0)
    with pytest.raises(ValueError, match="no float Conv2d or Linear"):
        add_checksums(Int8Conv2d.from_float(layer))
    with pytest.raises(TypeError, match="model's type"):
        add_checksums(layer.weight)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 64), (48, 17), (38, 70)])
def test_the_least_error_that_is_seen_depends_on_no_layout_or_device(
    device, dtype, inputs, outputs
):
    layer = nn.Conv2d(inputs, outputs, (3, 2), stride=(1, 2), padding=1, dtype=dtype)
    input = torch.randn(1, inputs, 9, 11, dtype=dtype)
    # Sums of these are exact in any order, so each device derives the same checksum filters.
    layer.requires_grad_(False).weight.copy_(torch.randint(-8, 9, layer.weight.shape) / 64)
    errors = [2 ** (n / 3) for n in range(-150, 30)]

    def alarms(batch):
        model = add_checksums(layer).to(batch.device)
        clean = model(batch[:1])[0, -1, -1, -1].item()
        index = outputs - 1, 8, 5
        faults = [
            Fault("", "output", index, value=clean + e, image=n) for n, e in enumerate(errors)
        ]
        with inject(model, faults):
            model(batch)
        return detected(model).tolist()

    batch = input.repeat(len(errors), 1, 1, 1)
    expected, batch = alarms(batch), batch.to(device)
    assert expected == sorted(expected) and not expected[0] and expected[-1]
    strided = batch.repeat_interleave(2, 3)[..., ::2]
    for each in batch, batch.to(memory_format=torch.channels_last), strided:
        assert alarms(each) == expected
