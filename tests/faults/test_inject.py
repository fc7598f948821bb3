"""inject: which call it strikes, and what it leaves behind."""

import copy
import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from highway_ext import conv2d, instrument
from highway_ext._sites.sites import Kind, Site
from highway_ext.faults import Fault, inject
from highway_ext.faults._inject_table import call_with_faults, fault_of, injected
from highway_ext.faults._subject import Subject
from highway_ext.faults._survey import survey
from highway_ext.faults._table import FAULT
from tests.conv.reference import assert_same_bits
from tests.cuda import assert_host_does_not_wait

pytestmark = pytest.mark.filterwarnings("error:inject")

LOGIT = Fault("7", "output", 2, value=99, image=1)


def anatomy(model):
    """Each module's class and attributes, with tables such as the hooks' by their size."""
    return [
        (type(m), {k: len(v) if isinstance(v, dict) else id(v) for k, v in vars(m).items()})
        for m in model.modules()
    ]


def with_logit(clean):
    expected = clean.clone()
    expected[1, 2] = 99
    return expected


def test_without_faults_the_bits_are_the_clean_runs(cnn, images):
    clean, before = cnn(images), anatomy(cnn)
    with inject(cnn, []):
        assert anatomy(cnn) == before
        assert_same_bits(cnn(images), clean)


def test_faults_in_several_layers_strike_in_every_pass(cnn, images):
    faults = [
        Fault("0", "weight", (1, 2, 0, 1), value=4, image=0),
        Fault("3", "accumulator", (2, 1, 1), value=30, step=70, image=3),
    ]
    middle = cnn[1:3](conv2d(images, cnn[0].weight, cnn[0].bias, 1, 1, faults=faults[0]))
    expected = with_logit(cnn[4:](conv2d(middle, cnn[3].weight, cnn[3].bias, 2, faults=faults[1])))
    assert (expected != cnn(images)).any(1).tolist() == [True, True, False, True]
    with inject(cnn, (fault for fault in [*faults, LOGIT])):
        for run in cnn, cnn, cnn.forward:
            assert_same_bits(run(images), expected)


@pytest.mark.parametrize("ending", ["return", "in the block", "in the model", "on entering"])
def test_the_model_is_as_it_was_afterwards(cnn, images, ending):
    cnn[3].forward = cnn[3].forward  # as libraries that wrap a module do
    clean, before, state = cnn(images), anatomy(cnn), copy.deepcopy(cnn.state_dict())
    faults = [LOGIT, Fault("3", "weight", (0, 0, 0, 3 * (ending == "on entering")), bits=30)]
    outcome = nullcontext() if ending == "return" else pytest.raises(Exception, match="shape")
    with outcome, inject(cnn, faults):
        cnn(images[:, :2] if ending == "in the model" else images)
        if ending == "in the block":
            raise RuntimeError("out of shape")
    assert anatomy(cnn) == before
    torch.testing.assert_close(cnn.state_dict(), state, rtol=0, atol=0)
    assert_same_bits(cnn(images), clean)


def test_a_model_trains_with_faults(cnn, images):
    optimizer, losses = torch.optim.SGD(cnn.train().parameters(), 0.1), []
    labels = torch.tensor([0, 1, 3, 4], device=images.device)
    with inject(cnn, [Fault("7", "output", 2, value=-3), Fault("0", "weight", [0] * 4, bits=31)]):
        for _ in range(10):
            optimizer.zero_grad()
            output = cnn(images)
            losses.append(nn.functional.cross_entropy(output, labels))
            losses[-1].backward()
            optimizer.step()
            assert (output[:, 2] == -3).all()
    assert losses[-1] < losses[0]


def test_an_enclosing_blocks_faults_come_first(cnn, images):
    clean = cnn(images)
    with inject(cnn, LOGIT):
        with inject(cnn[7], Fault("", "output", 2, bits=31, image=1)):
            assert cnn(images)[1, 2] == -99
        assert_same_bits(cnn(images), with_logit(clean))
    assert_same_bits(cnn(images), clean)


def test_blocks_may_end_in_any_order(cnn, images):
    before, first, second = anatomy(cnn), inject(cnn, LOGIT), inject(cnn, LOGIT)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert cnn(images)[1, 2] == 99
    second.__exit__(None, None, None)
    assert anatomy(cnn) == before


def test_a_copy_or_a_pickle_made_in_the_block_has_no_faults(cnn, images):
    clean, file = cnn(images), io.BytesIO()
    with inject(cnn, LOGIT):
        twin = copy.deepcopy(cnn)
        torch.save(cnn, file)
        file.seek(0)
        for each in twin, torch.load(file, weights_only=False):
            assert_same_bits(each(images), clean)
    nn.init.zeros_(cnn[7].weight)
    with inject(twin, LOGIT):
        assert_same_bits(twin(images), with_logit(clean))


class Thrice(nn.Module):
    """Calls one layer, which has two names, three times. `wrap` makes each call."""

    def __init__(self, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.layer = nn.Conv2d(2, 2, 1, dtype=torch.float64)
        self.block, self.unused, self.wrap = nn.Sequential(self.layer), nn.Linear(1, 1), wrap

    def forward(self, x):
        for layer in self.layer, self.block, self.layer:
            x = self.wrap(lambda x, layer=layer: layer(x).sin(), x)
        return x


def thrice(device="cpu", **options):
    torch.manual_seed(0)
    input = torch.randn(2, 2, 3, 3, dtype=torch.float64).to(device).requires_grad_()
    return instrument(Thrice(**options)).to(device), input


def on_call(call, name="layer"):
    return Fault(name, "weight", (0, 1, 0, 0), value=3 + call, call=call)


def by_hand(model, x, faults):
    for call in range(3):
        own = [fault for fault in faults if fault.call in (None, call)]
        x = conv2d(x, model.layer.weight, model.layer.bias, faults=own).sin()
    return x


@pytest.mark.parametrize("name", ["layer", "block.0"])
@pytest.mark.parametrize("call", range(3))
def test_a_fault_says_which_call_under_either_name(name, call):
    model, input = thrice()
    with inject(model, on_call(call, name)):
        for run in model, model.forward, model:
            assert_same_bits(run(input), by_hand(model, input, [on_call(call)]))


@pytest.mark.parametrize(
    "lasting",
    [
        Fault("layer", "weight", (0, 1, 0, 0), bits=63),
        Fault("block.0", "bias", 1, value=2, image=1),
        Fault("layer", "output", (1, 2, 0), value=2, call=None),
        Fault("layer", "accumulator", (1, 2, 0), bits=63, step=0, call=None),
    ],
    ids=lambda fault: fault.site,
)
def test_a_fault_without_a_call_strikes_at_each_and_keeps_its_order(lasting):
    model, input = thrice()
    for faults in [lasting], [lasting, on_call(1)], [on_call(1), lasting]:
        with inject(model, faults):
            assert_same_bits(model(input), by_hand(model, input, faults))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lasting_fault_needs_no_calls_told_apart_under_checkpointing(device, reentrant):
    (model, input), (edited, same) = thrice(device), thrice(device)
    model.wrap = lambda function, x: x + checkpoint(function, input, use_reentrant=reentrant)
    edited.wrap = lambda function, x: x + function(same)
    edited.layer.weight.data[0, 1] = 3
    edited(same).square().sum().backward()
    with inject(model, Fault("layer", "weight", (0, 1, 0, 0), value=3)):
        model(input).square().sum().backward()
    torch.testing.assert_close(input.grad, same.grad)
    torch.testing.assert_close(model.layer.weight.grad, edited.layer.weight.grad)


@pytest.mark.parametrize(("site", "index"), [("weight", (1, 2)), ("bias", (1,))])
@pytest.mark.parametrize("name", "02")
def test_a_fault_in_a_tied_parameter_is_in_each_layer_that_holds_it(site, index, name):
    model, input = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(2, 3)
    setattr(model[2], site, getattr(model[0], site))
    model, edited = instrument(model), instrument(model)
    getattr(edited[0], site).data[index] = 5
    with inject(model, Fault(name, site, index, value=5)):
        assert_same_bits(model(input), edited(input))
    with inject(model, Fault(name, site, index, value=5)):  # Either layer is enough.
        assert_same_bits(model[0](input), edited[0](input))
    expected = edited[2](model[:2](input))
    with inject(model, Fault("2", site, index, value=5, call=0)):
        assert_same_bits(model(input), expected)


def test_a_tied_embedding_takes_the_fault_and_a_holder_that_cannot_is_named():
    model = instrument(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)))
    model[1].weight, fault = model[0].weight, Fault("1", "weight", (0, 0), value=9)
    model.register_parameter("bias_table", model[0].weight)
    with pytest.warns(UserWarning, match="tied to Sequential") as caught, inject(model, fault):
        assert model[0](torch.arange(2))[0, 0] == 9
    assert caught[0].filename == __file__


def test_a_call_of_a_submodule_is_a_pass_of_its_own():
    model, input = thrice()
    expected = conv2d(input, model.layer.weight, model.layer.bias, faults=on_call(0))
    with inject(model, on_call(0)):
        for run in model.block, model.block.forward, model.layer, model.layer.forward:
            assert_same_bits(run(input), expected)


def test_a_pass_that_failed_does_not_shift_the_next():
    model, input = thrice()
    with inject(model, on_call(1)):
        with pytest.raises(ValueError, match="channels"):
            model(input[:, :1])
        assert_same_bits(model(input), by_hand(model, input, [on_call(1)]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_checkpointing_recomputes_each_call_with_its_own_faults(device, reentrant, whole):
    def saving(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    def gradients(run, model, input):
        (run(input).sum() + run(2 * input).square().sum()).backward()
        return input.grad, model.layer.weight.grad

    faults = [on_call(0), on_call(1)]
    plain, input = thrice(device)
    expected = gradients(lambda x: by_hand(plain, x, faults), plain, input)
    model, input = thrice(device) if whole else thrice(device, wrap=saving)
    with inject(model, faults):
        found = gradients((lambda x: saving(model, x)) if whole else model, model, input)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_a_recomputation_never_has_other_faults_than_its_forward_pass(device, reentrant, whole):
    def saving(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    model, input = thrice(device) if whole else thrice(device, wrap=saving)
    run = (lambda x: saving(model, x)) if whole else model
    [expected] = torch.autograd.grad(by_hand(model, input, []).sum(), input)
    clean = run(input).sum()
    with inject(model, on_call(0)):
        clean.backward()
        losses = [run(input).sum() for _ in range(2)]
    torch.testing.assert_close(input.grad, expected)
    for loss in losses:
        with pytest.raises(RuntimeError, match="Call backward inside the block"):
            loss.backward()


def test_without_checkpointing_the_backward_pass_may_follow_the_block():
    model, input = thrice()
    with inject(model, on_call(1)), torch.autograd.graph.save_on_cpu():
        output = model(input)
    outputs = output, by_hand(model, input, [on_call(1)])
    assert_same_bits(*(torch.autograd.grad(each.sum(), input)[0] for each in outputs))


def test_checkpointed_calls_that_cannot_be_told_apart_are_an_error():
    model, input = thrice()
    model.wrap = lambda function, x: x + checkpoint(function, input, use_reentrant=False)
    with inject(model, on_call(1)), pytest.raises(RuntimeError, match=r"calls \[0, 1, 2\]"):
        model(input).sum().backward()


def test_a_call_past_the_last_is_an_error_when_the_pass_ends():
    model, input = thrice()
    with inject(model, on_call(3)), pytest.raises(IndexError, match=r"call is 3, .* are 0 to 2"):
        model(input)


def test_a_layer_that_never_runs_is_an_error_when_the_block_ends():
    model, input = thrice()
    fault, outputs = Fault("unused", "bias", 0, bits=0), []
    with pytest.raises(ValueError, match=r"Fault\('unused'.* never struck"), inject(model, fault):
        outputs.append(model(input))
    with inject(model, fault):  # It is enough that it runs once.
        outputs += model(input), model.unused(torch.ones(1))
    assert len(outputs) == 3


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (Fault("9", "bias", 0, bits=0), ValueError, "layer is '9', but a name .* such as '0'"),
        (Fault(None, "bias", 0, bits=0), ValueError, "layer is None"),
        (Fault("module.3", "bias", 0, bits=0), ValueError, "such as '3',"),
        (Fault("2", "bias", 0, bits=0), ValueError, "own parameters are"),
        (Fault("3", "weight", (5, 8, 0, 0), bits=0), IndexError, r"\[6, 8, 3, 3\]"),
        (Fault("3", "bias", 6, bits=0), IndexError, r"shape \[6\]"),
        (Fault("3", "input", (8, 0, 0), bits=0), IndexError, r"\[8, \?, \?\]"),
        (Fault("3", "output", (0, 0), bits=0), IndexError, r"\[6, \?, \?\]"),
        (Fault("3", "output", (0, 0, 0), bits=32), ValueError, "bits 0 to 31"),
        (Fault("3", "accumulator", (0, 0, 0), bits=0, step=72), IndexError, "0 to 71"),
        (Fault("7", "output", 5, bits=0), IndexError, r"\[..., 5\]"),
        (Fault("7", "output", (), bits=0), IndexError, r"\[..., 5\]"),
        (Fault("7", "weight", (0, 0, 0, 0), bits=0), IndexError, r"\[5, 6\]"),
        ("7", TypeError, "faults's type"),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu"])
def test_what_needs_no_forward_pass_is_refused_on_entering(cnn, fault, error, message):
    with pytest.raises(error, match=f"^inject: .*{message}"):
        inject(cnn, fault).__enter__()


def test_a_position_past_the_end_is_an_error_with_the_layers_shape(cnn, images):
    with inject(cnn, Fault("3", "output", (0, 3, 0), bits=0)):
        with pytest.raises(IndexError, match=r"output has shape \[6, 3, 3\].* in Fault\('3'"):
            cnn(images)
        assert cnn(images.repeat(1, 1, 2, 1)[:, :, :9]).shape == (4, 5)


def test_a_wrapped_model_has_longer_names(cnn, images):
    wrapped = nn.DataParallel(cnn, [0])
    with pytest.raises(ValueError, match=r"such as 'module\.7',"):
        inject(wrapped, LOGIT).__enter__()
    with inject(wrapped, Fault("module.7", "output", 2, value=99, image=1)):
        assert wrapped(images)[1, 2] == 99


def test_layers_that_cannot_take_faults_say_why():
    model = nn.Sequential(nn.MultiheadAttention(4, 1), nn.Linear(2, 2, dtype=torch.cfloat))
    for name, reason in ("0.out_proj", "never calls it"), ("1", "complex64"):
        with pytest.raises(ValueError, match=reason):
            inject(model, Fault(name, "output", 0, bits=0)).__enter__()
    layer = instrument(nn.Linear(2, 2))
    with (
        pytest.raises(ValueError, match="not a dense"),
        inject(layer, Fault("", "bias", 0, bits=0)),
    ):
        layer(torch.eye(2).to_sparse())


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Conv2d(2, 3, 1), lambda: parametrizations.weight_norm(nn.Conv2d(2, 3, 1))],
    ids=["plain", "parametrized"],
)
def test_a_model_that_was_not_instrumented_is_so_for_the_block(make):
    model, input = nn.Sequential(nn.Conv2d(2, 2, 1), make()), torch.randn(1, 2, 2, 2)
    before, fault = anatomy(model), Fault("1", "accumulator", (2, 0, 1), bits=31, step=0)
    expected = conv2d(model[0](input), model[1].weight, model[1].bias, faults=fault)
    with pytest.warns(UserWarning, match=r"\['1'\] run on our") as caught, inject(model, fault):
        assert type(model[0]) is nn.Conv2d
        assert_same_bits(model(input), expected)
    assert anatomy(model) == before and caught[0].filename == __file__


def test_a_lazy_layer_that_was_not_instrumented_ends_as_torchs():
    layer = nn.LazyLinear(3)
    with (
        pytest.warns(UserWarning, match="only inside"),
        inject(layer, Fault("", "output", 1, value=5)),
    ):
        assert layer(torch.ones(4))[1] == 5
    assert type(layer) is nn.Linear


@pytest.mark.parametrize("through", ["the model", "the wrapper", "in place"])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_model_that_is_already_compiled_takes_faults_and_loses_them(through):
    model, input = thrice()
    clean, expected = model(input), by_hand(model, input, [on_call(1)])
    if through == "in place":
        model.compile(backend="eager")
    compiled = model if through == "in place" else torch.compile(model, backend="eager")
    assert_same_bits(compiled(input), clean)
    aim = (
        (compiled, on_call(1, "_orig_mod.layer"))
        if through == "the wrapper"
        else (model, on_call(1))
    )
    with inject(*aim):
        for _ in range(2):
            assert_same_bits(compiled(input), expected)
    assert_same_bits(compiled(input), clean)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_host_does_not_wait(cnn, images):
    with inject(cnn, [LOGIT, Fault("3", "accumulator", (0, 0, 0), bits=3, step=5)]):
        assert_host_does_not_wait(lambda: cnn(images))


def test_a_survey_lists_each_call_in_order():
    model, input = thrice()
    targets = survey(Subject(model), input)
    assert [(target.layer, target.call) for target in targets] == [("layer", n) for n in range(3)]
    assert (targets[0].shapes[Site.INPUT], targets[0].steps) == ((2, 3, 3), 2)
    assert set(targets[0].widths.values()) == {64}


def test_a_survey_keeps_only_the_parameters_of_a_layer_that_does_not_see_the_batch():
    model = instrument(nn.Sequential(nn.Linear(4, 4), nn.Flatten(0, 1), nn.Linear(4, 4)))
    with pytest.warns(UserWarning, match=r"\['2'\] take only weight and bias faults"):
        found = [(t.layer, t.parameter) for t in survey(Subject(model), torch.ones(2, 3, 4))]
    assert found == [("0", None), ("2", "weight"), ("2", "bias")]


def test_rows_strike_as_the_faults_that_they_stand_for(cnn, images):
    targets, rng = survey(Subject(cnn), images), np.random.default_rng(0)
    table = np.zeros(60, FAULT)
    for row in table:
        row["target"], row["site"], row["kind"] = rng.integers([3, len(Site), len(Kind)])
        target, site = targets[row["target"]], Site(int(row["site"]))
        row["image"], row["place"] = rng.integers(-1, 4), rng.integers(np.prod(target.shapes[site]))
        row["step"] = rng.integers(target.steps) if site >= Site.ACCUMULATOR else -1
        is_value = row["kind"] == Kind.VALUE
        row["operand"] = np.float64(rng.normal()).view(np.int64) if is_value else 5 << 21
    with inject(cnn, [fault_of(targets, row) for row in table]):
        expected, first = cnn(images), cnn[0](images)
    with injected(Subject(cnn), targets, table, 4):
        assert_same_bits(cnn(images), expected)
    with injected(Subject(cnn), targets, table[:0], 4):
        assert not torch.equal(cnn(images), expected)
    own = table[table["target"] == 0]
    assert_same_bits(call_with_faults(cnn[0], targets[0], own, images), first)
    with pytest.raises(ValueError, match=r"shape \[3, 7, 8\], but .* drawn for \[3, 8, 8\]"):
        call_with_faults(cnn[0], targets[0], own, images[:, :, 1:])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_input_fault_reaches_the_border_that_the_layer_adds(is_compiled):
    layer = instrument(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"))
    input = torch.randn(1, 1, 4, 4)
    changed = input.clone()
    changed[0, 0, 1, 1] = 9
    expected = layer(changed)
    run = torch.compile(lambda x: layer(x), backend="eager") if is_compiled else layer
    with inject(layer, Fault("", "input", (0, 1, 1), value=9)):
        assert_same_bits(run(input), expected)
