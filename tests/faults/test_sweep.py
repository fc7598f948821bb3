"""The sweep's short cuts change no bit of any output."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from highway_ext import Int8Conv2d, instrument, quantize_model
from highway_ext._sites.sites import Kind, Site
from highway_ext.faults import restrict_ranges
from highway_ext.faults._inject_table import injected
from highway_ext.faults._subject import Subject
from highway_ext.faults._survey import lasting_targets, survey
from highway_ext.faults._table import FAULT
from highway_ext.faults.campaign._sweep import Sweep, Unsuited, steps
from highway_ext.faults.campaign._sweep.exits import Exits
from highway_ext.faults.campaign._sweep.versions import united
from tests.quantize.models import Branching, ResNet, UNet, settled

pytestmark = pytest.mark.filterwarnings("ignore:instrument", "ignore:Using padding")


class Awkward(nn.Module):
    """Odd windows, a layer called twice, a gate from a mean, a split, and two outputs."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, (2, 3), padding="same", dilation=(1, 2))
        self.twice = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.sparse = nn.Conv2d(8, 8, 1, stride=3, padding=1)
        self.mirrored = nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect")
        self.gate = nn.Conv2d(8, 8, 1)
        self.scale = nn.Parameter(torch.randn(8, 1, 1))
        self.mix = nn.Linear(8, 5)

    def forward(self, x):
        x = F.leaky_relu(self.first(x * 0.5))
        x = self.twice(F.silu(self.twice(x))) * self.scale + x
        early = F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        x = self.sparse(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()).relu_()
        left, right = x.chunk(2, dim=1)
        x = torch.cat([left, self.mirrored(right)], 1)
        return {"early": early, "late": self.mix(x.flatten(2).transpose(1, 2)).softmax(-1)}


class Shared(nn.Module):
    """A pointwise layer in a loop, a layer on two branches, and a weight in two layers."""

    def __init__(self):
        super().__init__()
        self.first, self.loop = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)
        self.left, self.right = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, stride=2)
        self.right.weight = self.left.weight
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x).relu() + self.first(x.flip(2)).relu()
        for _ in range(3):
            x = self.loop(x).relu()
        return self.mix(self.mix(self.right(self.left(x).relu()).mean((2, 3))).relu())


class Gated(nn.Module):
    """A gate spreads each fault over the image. Then come in-place writes, views and a stride."""

    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)
        self.depthwise, self.norm = nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.BatchNorm2d(8)
        self.last, self.same = nn.Conv2d(8, 4, 1, stride=2), nn.Identity()

    def forward(self, x):
        x = self.first(x)
        x = self.same(x * F.hardsigmoid(self.gate(x.mean((2, 3), keepdim=True))))
        columns = x.transpose(2, 3).contiguous().transpose(2, 3).contiguous()
        y = self.norm(self.depthwise(x)).relu_()
        y += x
        return self.last(y).relu_(), columns.relu_(), x.flatten(1)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 6, 4, 4), nn.Parameter(torch.randn(20, 6))
        self.norm, self.qkv, self.drop = nn.LayerNorm(6), nn.Linear(6, 18), nn.Dropout()
        self.wide, self.narrow = nn.Linear(6, 9), nn.Linear(9, 6)

    def forward(self, x):
        x = self.drop(self.patches(x).flatten(2).transpose(1, 2) + self.places)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x += self.narrow(self.drop(self.wide(x)).relu_())
        return x[:, 1], x


class CopiesASlice(nn.Module):
    """The slice's copy is written to. It would be no copy if the slice were dense."""

    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(19, 8), nn.Linear(8, 40), nn.Linear(20, 3)

    def forward(self, x):
        even = self.wide(self.first(x.flatten(1, 2)).relu())[..., ::2].flatten(1, 1)
        return self.last(even.contiguous().relu_() + even)


def quantized(model, images):
    """On the CPU, since compute-sanitizer would take minutes over the calibration."""
    return quantize_model(model.cpu(), [images.cpu()]).to(images.device)


def with_a_scale_per_call(images):
    conv = Int8Conv2d.from_float(nn.Conv2d(4, 4, 3).to(images.device))
    return nn.Sequential(nn.Conv2d(3, 4, 3).to(images.device), conv, nn.ReLU())


def with_a_transposed_convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2), nn.ReLU())


def ready(model, images):
    return settled(model.to(images.device, images.dtype), images)


CLAMPED = nn.Conv2d, nn.MaxPool2d, nn.BatchNorm2d
MODELS = {
    "residual": lambda images: ready(ResNet(8), images),
    "u-net": lambda images: ready(UNet(4), images),
    "awkward": lambda images: ready(Awkward(), images),
    "own kernels": lambda images: ready(with_a_transposed_convolution(), images),
    "shared": lambda images: ready(Shared(), images),
    "gated": lambda images: ready(Gated(), images),
    "tokens": lambda images: ready(Tokens(), images),
    "copies a slice": lambda images: ready(CopiesASlice(), images),
    "restricted": lambda images: restrict_ranges(ready(ResNet(8), images), images, layers=CLAMPED),
    "int8": lambda images: quantized(ready(ResNet(8), images), images),
    "scale per call": lambda images: with_a_scale_per_call(images).eval(),
}


def random_faults(targets, count, images):
    random = np.random.default_rng(0)
    table = np.zeros(count, FAULT)
    for trial in range(count):
        number = random.integers(len(targets))
        target = targets[number]
        site = list(target.shapes)[random.integers(len(target.shapes))]
        has_step = site >= Site.ACCUMULATOR and target.steps
        table[trial] = (
            trial,
            number,
            site,
            random.choice([Kind.FLIP, Kind.FLIP, Kind.STUCK_AT_1, Kind.RANDOM]),
            random.integers(images),
            random.integers(np.prod(target.shapes[site])),
            random.integers(target.steps) if has_step else -1,
            np.left_shift(1, random.integers(target.widths[site])),
            0,
        )
    return table


def sweep_of(model, targets, images, batch_size=None):
    return Sweep(model, targets, images, batch_size=batch_size, struck=range(len(targets)))


def bits(output, row):
    return [
        leaf[row].flatten().contiguous().view(torch.uint8).cpu() for leaf in tree_leaves(output)
    ]


def is_same(first, second):
    return all(map(torch.equal, first, second))


@torch.no_grad()
def assert_sweep_gives_each_fault_alone(model, images, count, batch_size=None, room=None, every=1):
    targets = survey(Subject(model), images)
    targets += [
        t for site in (Site.WEIGHT, Site.BIAS) for t in lasting_targets(model, targets, site)
    ]
    table = random_faults(targets, count, len(images))
    sweep = sweep_of(model, targets, images, batch_size)
    sweep._room = room or sweep._room
    clean = sweep.load(images)
    found = {}
    for trials, output in sweep.run(table):
        assert not found.keys() & set(trials.tolist())
        found |= {trial: bits(output, row) for row, trial in enumerate(trials.tolist())}

    for trial, image in list(enumerate(table["image"].tolist()))[::every]:
        alone = table[trial : trial + 1].copy()
        alone["image"] = 0
        with injected(Subject(model), targets, alone, 1):
            expected = bits(model(images[image : image + 1].clone()), 0)
        assert is_same(found.get(trial, bits(clean, image)), expected), table[trial]
    assert 0 < len(found) < count  # Some were dropped, and some got through.
    return sweep


def prepared(name, device, dtype=torch.float32, size=(22, 19)):
    images = torch.randn(3, 3, *size, device=device, dtype=dtype)
    return instrument(MODELS[name](images)), images


@pytest.mark.parametrize("name", MODELS)
def test_each_output_is_that_of_the_fault_alone(device, name):
    assert_sweep_gives_each_fault_alone(*prepared(name, device), 250)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_that_holds_in_every_dtype(device, dtype):
    assert_sweep_gives_each_fault_alone(*prepared("residual", device, dtype), 100)


@pytest.mark.parametrize("name", ["residual", "awkward", "shared", "gated", "tokens"])
@pytest.mark.parametrize(("batch_size", "room"), [(1, None), (7, None), (None, 1), (None, 50_000)])
def test_neither_the_batch_nor_short_memory_changes_an_output(device, name, batch_size, room):
    assert_sweep_gives_each_fault_alone(*prepared(name, device), 60, batch_size, room)


@pytest.mark.gpu
def test_that_holds_for_thousands_of_faults_in_a_large_model():
    images = torch.randn(4, 3, 224, 224, device="cuda")
    model = instrument(ready(ResNet(64), images))
    assert_sweep_gives_each_fault_alone(model, images, 3000, every=20)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["residual", "tokens", "int8"])
def test_a_small_sweep_touches_only_its_own_memory(name):
    assert_sweep_gives_each_fault_alone(*prepared(name, "cuda"), 30)


@pytest.mark.parametrize("name", ["residual", "u-net", "gated", "tokens", "copies a slice", "int8"])
def test_faults_that_leave_by_any_exit_keep_their_outputs(device, name, monkeypatch):
    taken = set()

    def some(self, number, versions, *_):
        taken.add(number)
        return united([each.faults for each in versions])[::3]

    monkeypatch.setattr(Exits, "leaving", some)
    sweep = assert_sweep_gives_each_fault_alone(*prepared(name, device), 120)
    assert taken and taken == set(sweep._exits.live)


def test_spread_faults_leave_after_a_residual_sum_and_are_compared_no_more(device):
    model, images = prepared("tokens", device)
    targets = survey(Subject(model), images)
    sweep = sweep_of(model, targets, images)
    sweep.load(images)
    table = np.zeros(5, FAULT)
    table["trial"], table["target"], table["site"], table["step"] = range(5), 1, Site.OUTPUT, -1
    table["place"], table["operand"] = range(5), 1 << 24
    first = next(n for n, step in enumerate(sweep.steps) if step.node.name == "wide")
    for step in sweep.steps[first:]:
        step.run = lambda call: pytest.fail("the faults were followed into the last two layers")
    [(trials, _)] = sweep.run(table)
    assert trials.tolist() == list(range(5))


@pytest.mark.parametrize("name", ["residual", "restricted"])
def test_a_residual_network_is_swept_in_patches_up_to_its_head(device, name):
    model, images = prepared(name, device, size=(32, 32))
    sweep = sweep_of(model, survey(Subject(model), images), images)
    whole = [step.node.name for step in sweep.steps if isinstance(step, steps.Whole)]
    assert whole == ["average", "view", "fc"]


@pytest.mark.parametrize("name", ["gated", "int8"])
def test_faults_that_have_spread_go_through_a_layer_as_one_plain_batch(device, name):
    model, images = prepared(name, device)
    targets = survey(Subject(model), images)
    sweep = sweep_of(model, targets, images)
    sweep.load(images)
    layer, shapes = model.get_submodule(targets[2].layer), []
    table = np.zeros(5, FAULT)
    table["trial"], table["site"], table["step"] = range(5), Site.OUTPUT, -1
    table["place"], table["operand"] = range(5), 1 << targets[0].widths[Site.OUTPUT] - 2
    layer.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    [(trials, _)] = sweep.run(table)
    [shape] = shapes
    assert len(trials) <= shape[0] <= 5 and shape[1:] == targets[2].shapes[Site.INPUT]


class StepsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = self.first(x).transpose(0, 1)
        return x.transpose(0, 1), (x @ self.weight).transpose(0, 1)


def test_a_view_takes_a_fixed_batch_if_a_library_computes_what_it_shows(device):
    model, tokens = instrument(StepsFirst()).to(device), torch.randn(2, 5, 4, device=device)
    sweep = sweep_of(model, survey(Subject(model), tokens), tokens)
    assert [step.pads for step in sweep.steps] == [False, False, True]


def test_a_masked_fault_goes_no_further_than_the_activation_that_masks_it(device):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.Conv2d(2, 2, 3))
    nn.init.constant_(model[0].bias, -100)
    model, images = instrument(model).to(device), torch.randn(1, 1, 8, 8, device=device)
    targets = survey(Subject(model), images)
    sweep = sweep_of(model, targets, images)
    sweep.load(images)
    sweep.steps[-1].run = lambda call: pytest.fail("the last layer ran")
    assert (
        list(sweep.run(np.array([(0, 0, Site.OUTPUT, Kind.FLIP, 0, 9, -1, 1 << 20, 0)], FAULT)))
        == []
    )


class ChangesAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = self.conv(x)
        x[:, :2].clamp_(max=1000)  # It changes nothing until a fault comes.
        return x


@pytest.mark.parametrize(
    ("model", "reason"), [(Branching, "cannot trace"), (ChangesAView, "through another name")]
)
def test_a_model_that_a_graph_would_get_wrong_is_refused(model, reason):
    model, images = instrument(model().eval()), torch.randn(2, 8, 6, 6)
    with pytest.raises(Unsuited, match=reason):
        sweep_of(model, survey(Subject(model), images), images)
