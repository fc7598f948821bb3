"""Campaigns on other layers, inputs and outputs than a CNN's, against `inject` on one image."""

import dataclasses
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from highway_ext import HighwayLSTM, instrument
from highway_ext.compat import allennlp, stanza
from highway_ext.faults import Results, inject

from .campaigns import LABELS, Around, assert_as_by_hand, campaign, images, pattern, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:Campaign", "ignore:instrument")

SITES = "weight", "bias", "input", "output"
BITS = {"bits": [0, 23, 30, 31]}


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten()).eval()


def last_step(layer):
    return Around(lambda layer, x: layer(x)[0][:, -1], layer)


def packed(layer, *others):
    def function(layer, x):
        output = layer(nn.utils.rnn.pack_sequence(list(x)), *others)[0]
        return nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0][:, -1]

    return Around(function, layer)


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    dim = 0 if batch_first else 1
    return Around(lambda layer, x: layer(x.movedim(0, dim)).movedim(dim, 0)[:, 0], layer)


def reading(layers, x):
    return layers[1](F.linear(x[:, 0], layers[0].weight, layers[0].bias))


SEQUENCES = 3, 3, 4
MODELS = {
    "conv1d": (lambda: flat(nn.Conv1d(3, 2, 2), nn.ReLU(), nn.ConvTranspose1d(2, 2, 2)), SEQUENCES),
    "conv3d": (lambda: flat(nn.Conv3d(1, 2, 2)), (3, 1, 2, 3, 3)),
    "lstm": (lambda: last_step(nn.LSTM(4, 3, 2, batch_first=True)), SEQUENCES),
    "ours": (lambda: last_step(HighwayLSTM(4, 3, batch_first=True)), SEQUENCES),
    "cell": (lambda: nn.GRUCell(4, 3).eval(), (3, 4)),
    "encoder": (lambda: encoder(True), SEQUENCES),
    "sequence first": (lambda: encoder(False), SEQUENCES),
    "read": (lambda: Around(reading, nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 3)])), SEQUENCES),
}


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_that_multiplies_by_weights_takes_faults(device, name, shortcuts):
    make, shape = MODELS[name]
    model, inputs = make().to(device), torch.randn(shape, device=device)
    results = campaign(model, inputs, sites=SITES, samples=18, shortcuts=shortcuts, **BITS).run()
    assert all("norm" in name for name in results.left_out)
    assert_as_by_hand(instrument(model), inputs, results)


@pytest.mark.parametrize(
    "make",
    [
        lambda: packed(allennlp.StackedAlternatingLstm(4, 3, 2)),
        lambda: packed(allennlp.AlternatingHighwayLSTM(4, 3, 2)),
        lambda: packed(stanza.HighwayLSTM(4, 3, 1), None),
    ],
)
def test_the_lstm_drop_ins_take_weight_faults(make):
    model, inputs = make(), torch.randn(SEQUENCES)
    results = campaign(model, inputs, sites=SITES[:2], samples=12, **BITS).run()
    assert results.left_out == {}
    assert_as_by_hand(instrument(model), inputs, results)


def test_a_conv1ds_sums_take_faults_and_it_is_swept_without_a_word():
    model, inputs = MODELS["conv1d"][0](), torch.randn(SEQUENCES)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = campaign(model, inputs, sites=["weight", "accumulator"], **BITS).run()
    assert_as_by_hand(instrument(model), inputs, results)


def test_each_weight_of_a_layer_is_in_the_space_and_in_the_table():
    options = {"sites": "weight", "samples": None, "exhaustive": True, "bits": 30}
    results = campaign(
        nn.GRUCell(2, 1).eval(),
        pattern(1, 2),
        class_dim=None,
        **options | {"critical": lambda a, b: (a != b)[:, 0]},
    ).run()
    names = [row.faults[0].parameter for row in results]
    assert sorted(names) == ["weight_hh"] * 3 + ["weight_ih"] * 6
    assert results.to_pandas().parameter.tolist() == names


@pytest.mark.parametrize("shortcuts", [True, False])
def test_layers_takes_classes_and_reaches_any_module(device, shortcuts):
    block = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    model = nn.Sequential(block, nn.Dropout(), nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 5))
    model, inputs = model.to(device).eval(), images().to(device)
    for layers, expected in [
        ([nn.BatchNorm2d, nn.ReLU, "1", nn.LayerNorm], {"0.1", "0.2", "1", "3"}),
        (["0", nn.Linear], {"0.0", "4"}),
    ]:
        made = campaign(
            model, inputs, sites=SITES, samples=24, layers=layers, shortcuts=shortcuts, **BITS
        )
        results = made.run()
        assert {layer for _, layer in results.rates("layer")} == expected
        assert_as_by_hand(instrument(model), inputs, results)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = small_cnn()
        self.eval()

    def forward(self, x, gain):
        return self.model(x * gain[:, None, None, None])


def outcomes(results):
    return [(row.image, row.outcome, row.top, row.correct) for row in results]


def test_a_tuple_a_dict_and_a_dataset_give_a_tensors_rows(device, tmp_path):
    x, gain, labels = images(), torch.ones(6), torch.tensor(LABELS)
    expected = outcomes(campaign(small_cnn().to(device), labels=labels, **BITS).run())
    dicts = Subset(
        [
            (dict([("gain", gain[n]), ("x", x[n].numpy())][:: (-1) ** n]), LABELS[n])
            for n in range(6)
        ],
        range(6),
    )
    for number, options in enumerate(
        [
            {"model": Two(), "inputs": (x, gain), "labels": labels},
            {"model": Two(), "inputs": {"gain": gain, "x": x}, "labels": labels},
            {"model": Two(), "inputs": dicts},
            {"model": small_cnn(), "inputs": TensorDataset(x, labels)},
            {"model": small_cnn(), "inputs": TensorDataset(x), "labels": labels},
            {
                "model": small_cnn(),
                "inputs": {"a": x},
                "labels": labels,
                "forward_fn": lambda m, b: m(b["a"]),
            },
        ]
    ):
        options["model"].to(device)
        assert outcomes(campaign(**options, **BITS).run(tmp_path / str(number))) == expected
        assert campaign(**options, **BITS).run(tmp_path / str(number)).complete
    for other, message in (
        (TensorDataset(-x, labels), "inputs"),
        (TensorDataset(x, 4 - labels), "labels"),
    ):
        with pytest.raises(ValueError, match=f"other {message}"):
            campaign(inputs=other, **BITS).run(tmp_path / "3")


class Noisy(TensorDataset):
    def __getitem__(self, number):
        return self.tensors[0][number] + torch.rand(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": DataLoader(images())}, TypeError, "DataLoader's `dataset`"),
        ({"inputs": TensorDataset(images(0))}, ValueError, "no items"),
        ({"inputs": Noisy(images())}, ValueError, "differs each time"),
        ({"inputs": TensorDataset(*[images()] * 3)}, ValueError, r"inputs\[0\]'s length is 3"),
        ({"inputs": Subset(["a.png"], [0])}, TypeError, r"inputs\[0\]'s type is <class 'str'>"),
        ({"inputs": TensorDataset(images(), torch.arange(6))}, ValueError, r"labels\[5\] is 5"),
        (
            {"inputs": TensorDataset(images(), torch.ones(6)), "labels": LABELS},
            ValueError,
            "its own",
        ),
    ],
)
def test_a_dataset_that_cannot_serve_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        campaign(**options)


def test_images_of_different_sizes_take_weight_faults_and_refuse_output_faults():
    model = flat(nn.Conv2d(2, 3, 3), nn.AdaptiveMaxPool2d(1))
    inputs = [torch.randn(2, size, 5) for size in (3, 4, 6)]
    dataset, twin = Subset(inputs, range(3)), instrument(model)
    for row in campaign(model, dataset, sites="weight", bits=[29, 31], samples=15).run():
        with inject(twin, row.faults):
            assert row.top == twin(inputs[row.image][None]).argmax()
    with pytest.raises(ValueError, match=r"has shape \[2, \d, 5\], but its faults were drawn for"):
        campaign(model, dataset, sites="output").run()


@dataclasses.dataclass(frozen=True, slots=True)
class Scores:
    scores: torch.Tensor
    note: str = "logits"


class Loop(dict):
    def __init__(self, scores):
        super().__init__(scores=scores, owner=types.SimpleNamespace(model=small_cnn))
        self["owner"].output = self


@pytest.mark.parametrize(
    "wrap", [Scores, Loop, lambda y: types.SimpleNamespace(y=y), lambda y: y.cpu().numpy()]
)
def test_an_output_may_be_any_object_that_holds_tensors(device, wrap):
    model = Around(lambda model, x: wrap(model(x))).to(device)
    expected = outcomes(campaign(small_cnn().to(device), **BITS).run())
    assert outcomes(campaign(model, **BITS).run()) == expected


def test_numbers_and_text_in_an_output_count_and_an_opaque_object_is_refused():
    model = Around(lambda model, x: [f"class {top}" for top in model(x).argmax(1).tolist()])
    results = campaign(model, critical=lambda a, b: [a != b], bits=[0, 29]).run()
    plain = campaign(bits=[0, 29]).run()
    assert [r.outcome for r in results] == [r.outcome.replace("tolerable", "masked") for r in plain]
    with pytest.raises(TypeError, match="a type in the output is <class 'object'>"):
        campaign(Around(lambda model, x: (model(x), object())))


def detect(model, x):
    return [{"boxes": scores[scores > 0][:, None].expand(-1, 4)} for scores in model(x)]


def count_changed(found, clean):
    return [len(a["boxes"]) != len(b["boxes"]) for a, b in zip(found, clean, strict=True)]


def test_a_detectors_lists_may_have_any_number_of_boxes(device):
    model, inputs = Around(detect).to(device), images().to(device)
    targets = [{"boxes": torch.ones(count, 4)} for count in range(6)]

    def surplus(found, labels):
        return [len(a["boxes"]) - len(b["boxes"]) for a, b in zip(found, labels, strict=True)]

    options = {"critical": count_changed, "metric": surplus, "bits": [0, 29, 31]}
    dataset = Subset(list(zip(inputs, targets, strict=True)), range(6))
    results, twin = campaign(model, dataset, **options).run(), instrument(model)
    assert {row.outcome for row in results} == {"masked", "tolerable", "critical"}
    for row in results:
        [clean] = twin(inputs[[row.image]])
        with inject(twin, row.faults):
            [found] = twin(inputs[[row.image]])
        assert (row.outcome == "critical") == count_changed([found], [clean])[0]
        assert (row.outcome == "masked") == found["boxes"].equal(clean["boxes"])
        assert row.metric == len(found["boxes"]) - row.image
    assert list(campaign(model, inputs, labels=targets, **options).run()) == list(results)


def test_a_single_box_is_not_taken_for_scores():
    with pytest.raises(ValueError, match="no top class"):
        campaign(Around(lambda model, x: [{"boxes": y[None, :4]} for y in model(x)]))


@pytest.fixture
def gpt2(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 20, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    ids = torch.randint(1, 20, (3, 4), device=device)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.parametrize("layers", [None, [nn.Embedding, nn.LayerNorm]])
@torch.no_grad()
def test_a_language_model_takes_a_dict_and_gives_its_own_class(gpt2, layers):
    model, inputs = gpt2
    made = campaign(model, inputs, class_dim=-1, samples=20, layers=layers, bits=[0, 26, 31])
    results, twin = made.run(), instrument(model)
    assert {"critical", "tolerable"} <= {row.outcome for row in results}
    for row in results:
        image = {name: tensor[[row.image]] for name, tensor in inputs.items()}
        clean = twin(**image).logits
        with inject(twin, row.faults):
            found = twin(**image).logits
        assert (row.outcome == "critical") != found.argmax(2).equal(clean.argmax(2))
        assert found.equal(clean) or row.outcome != "masked"
    assert made.replay(row).output.logits.equal(found)


def generate(model, batch):
    return model.generate(
        **batch, max_new_tokens=3, do_sample=False, pad_token_id=0, eos_token_id=None
    )


def test_each_step_of_generate_takes_faults_of_its_own(gpt2, tmp_path):
    model, inputs = gpt2
    options = {"samples": 15, "bits": [26, 31], "forward_fn": generate}
    campaign(model, inputs, **options).run(tmp_path / "results")
    results, twin = Results(tmp_path / "results"), instrument(model)
    steps = {(row.site, row.faults[0].forward) for row in results}
    assert steps == {("weight", None), ("output", 0), ("output", 1), ("output", 2)}
    assert {row.outcome for row in results} == {"masked", "critical"}
    assert results.to_pandas().forward.max() == 2
    for row in results:
        image = {name: tensor[[row.image]] for name, tensor in inputs.items()}
        clean = generate(twin, image)
        with inject(twin, row.faults):
            assert (row.outcome == "masked") == generate(twin, image).equal(clean)


def test_another_forward_fn_is_refused(tmp_path):
    def capped(cap):
        return lambda model, x: y if (y := model(x)).max().item() < cap else -y

    campaign(forward_fn=capped(1e9), samples=2).run(tmp_path / "results")
    with pytest.raises(ValueError, match="other values that its code reads"):
        campaign(forward_fn=capped(1e8), samples=2).run(tmp_path / "results")
