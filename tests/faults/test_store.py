"""The results file: resuming, damage, refusals and shards."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import instrument, quantize_model
from highway_ext.faults import Results, add_checksums, merge, restrict_ranges
from highway_ext.faults._subject import Subject
from highway_ext.faults.campaign import _execution, _fingerprints
from highway_ext.faults.campaign._store import MAGIC, Store

from .campaigns import LABELS, Around, assert_as_by_hand, campaign, images, small_cnn, twice

pytestmark = pytest.mark.filterwarnings("ignore:.*damaged or cut short")

RECORD = 25  # bytes, besides its rows
HERE = Path(__file__).parent
VERSION_1 = {
    "single": {"sites": ["weight", "accumulator"], "samples": 20, "labels": LABELS},
    "pairs": {"sites": "output", "samples": 20, "bits_per_fault": 2, "bits": range(24, 32)},
    "rate": {"sites": "input", "samples": 20, "bit_error_rate": 0.002},
    "twice": {"model": twice(), "samples": 20, "bits": range(27, 32)},
    "protected": {"model": add_checksums(restrict_ranges(small_cnn(), images())), "samples": 20},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's a $(file) [1]"


@pytest.fixture
def appended(monkeypatch):
    """The number of rows in each record that is written."""
    counts, append = [], Store.append
    monkeypatch.setattr(
        Store, "append", lambda s, rows: (counts.append(len(rows)), append(s, rows))
    )
    return counts


def python(program, *arguments):
    opening = "import sys; from tests.faults.campaigns import campaign\n"
    return [sys.executable, "-c", opening + program, *map(str, arguments)]


def test_a_file_cut_at_any_byte_resumes_with_nothing_lost_or_run_twice(path, appended):
    made = campaign(samples=5, batch_size=2, shortcuts=False)
    expected = list(made.run(path))
    whole, records = path.read_bytes(), len(appended)
    first = len(whole) - 10 * 9 - records * RECORD
    kept = set()
    for length in 0, 10, len(MAGIC) + 6, first - 1, *range(first, len(whole) + 1, 4), len(whole):
        path.write_bytes(whole[:length])
        held = len(Results(path)) if length >= first else 0
        appended.clear()
        assert list(made.run(path)) == expected == list(Results(path))
        assert sum(appended) == 10 - held
        kept.add(held)
    assert len(kept) == records + 1 > 3


def test_a_killed_process_leaves_results_that_another_batch_size_finishes(path):
    program = """
import os, signal
from highway_ext.faults.campaign._store import Store
append = Store.append
def die_later(store, rows):
    append(store, rows)
    if store.rows > 60:
        os.kill(os.getpid(), signal.SIGKILL)
Store.append = die_later
campaign(batch_size=4, shortcuts=False).run(sys.argv[1])
"""
    assert subprocess.run(python(program, path), cwd=HERE.parents[1]).returncode == -signal.SIGKILL
    partial = Results(path)
    assert 60 < len(partial) < 120 and not partial.complete and "of 120" in str(partial)
    assert list(campaign(batch_size=9).run(path)) == list(campaign().run())
    assert list(partial) == list(Results(path))[: len(partial)]


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, [16, 4, 4]), (1e-6, [16, 128, 1024])])
def test_blocks_shrink_or_grow_to_a_few_seconds_of_work(monkeypatch, appended, seconds, expected):
    made = campaign(sites="weight", samples=sum(expected), shortcuts=False)
    ticks = itertools.chain.from_iterable((0, count * seconds) for count in expected)
    clock = types.SimpleNamespace(perf_counter=lambda: next(ticks))
    monkeypatch.setattr(_execution, "time", clock)
    made.run()
    assert appended == expected


def test_damage_to_any_byte_of_a_record_costs_that_record_alone(path, appended):
    made = campaign(samples=3, batch_size=1, shortcuts=False)
    expected, whole = list(made.run(path)), path.read_bytes()
    assert appended == [1] * 6
    first = len(whole) - 6 * (RECORD + 9)
    for place in range(first, len(whole), 5):
        lost, other = (place - first) // (RECORD + 9), bytes([whole[place] ^ 0x40])
        for replacement in other, b"" if place % 2 else bytes([whole[place] ^ 1]) * 3:
            path.write_bytes(whole[:place] + replacement + whole[place + 1 :])
            with pytest.warns(UserWarning, match="damaged or cut short"):
                rest = Results(path)
            assert (
                list(rest)
                == [rest[n] for n in range(5)]
                == [r for r in expected if r.number != lost]
            )
            assert rest.to_pandas().row.tolist() == [row.number for row in rest]
        appended.clear()
        assert list(made.run(path)) == expected == list(Results(path)) and appended == [1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tail", [b"\n", bytes(100_000), b"\xff" * 40], ids=len)
def test_what_lies_after_the_last_record_costs_nothing(path, appended, tail):
    made = campaign()
    expected = list(made.run(path))
    path.write_bytes(path.read_bytes() + tail)
    appended.clear()
    assert list(Results(path)) == expected == list(made.run(path)) and not appended


def test_a_merge_mends_its_own_file(path):
    shards = [campaign().run(shard=(index, 3)) for index in range(3)]
    expected, data = list(merge(shards, path)), path.read_bytes()
    path.write_bytes(data[:-900] + bytes(400) + data[-500:])
    assert 0 < len(Results(path)) < 120 and list(merge(shards, path)) == expected


@pytest.mark.parametrize(("start", "damage"), [(0, bytes(512)), (99, b"?")], ids=["zeros", "byte"])
def test_only_its_own_campaign_mends_a_header(path, appended, start, damage):
    expected, whole = list(campaign().run(path)), path.read_bytes()
    path.write_bytes(damaged := whole[:start] + damage + whole[start + len(damage) :])
    for use in Results, campaign(seed=1).run:
        with pytest.raises(ValueError, match="damaged"):
            use(path)
    assert path.read_bytes() == damaged
    appended.clear()
    assert list(campaign().run(path)) == expected and not appended


def test_records_and_the_files_name_reach_the_disk_while_the_campaign_goes_on(path, monkeypatch):
    append, synced, is_finished = Store.append, [], threading.Event()

    def slow_fsync(file):
        assert is_finished.wait(60)
        status = os.fstat(file)
        synced.append(status.st_ino if stat.S_ISDIR(status.st_mode) else status.st_size)

    def finishing(store, rows):
        append(store, rows)
        if not store.missing():
            is_finished.set()

    monkeypatch.setattr(os, "fsync", slow_fsync)
    monkeypatch.setattr(Store, "append", finishing)
    campaign().run(path)
    assert synced[0] == path.parent.stat().st_ino and synced[-1] == path.stat().st_size


def test_a_disk_that_fails_is_an_error(path, monkeypatch):
    def failing(file):
        raise OSError(errno.EIO, "The disk has failed")

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(OSError, match="disk has failed"):
        campaign().run(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"layer,bit\n", "not a campaign's results file"),
        (lambda data: bytes(20), "not a campaign's results file"),
        (lambda data: b"an archive" + data, "not a campaign's results file"),
        (lambda data: data.replace(MAGIC + b"\3", MAGIC + b"\4"), "version 4, but only 1 to 3"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(path, change, message):
    campaign().run(path)
    path.write_bytes(data := change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        campaign().run(path)
    assert path.read_bytes() == data


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for use in Results, campaign().run:
        for path in tmp_path, tmp_path / "pipe", tmp_path / "absent" / "file":
            with pytest.raises((OSError, ValueError), match=path.name):
                use(path)
        with pytest.raises(TypeError, match="path is 3"):
            use(3)


def nudged(tensor):
    tensor.view(-1).view(torch.int32)[-1] ^= 1
    return tensor


def with_a_nudged_weight():
    model = small_cnn()
    nudged(model.second.weight)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": with_a_nudged_weight()}, "another model, with other weights"),
        ({"model": small_cnn(activation=nn.Tanh)}, "another model, with other code"),
        ({"inputs": nudged(images())}, "other inputs"),
        ({"inputs": images().flip(0)}, "other inputs"),
        ({"labels": LABELS}, "other labels"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"sites": "weight"}, r"sites=\['weight', 'output'\], not \['weight'\]"),
        ({"samples": 61}, r"samples=\[60, 60\], not \[61, 61\]"),
        ({"kind": "stuck_at_0"}, "kind='flip', not 'stuck_at_0'"),
        ({"layers": "first"}, "other layers"),
        ({"bits": 30}, "bits="),
        ({"bit_error_rate": 0.01}, "bit_error_rate=None, not 0.01"),
        ({"critical": lambda a, b: a[:, 0] > b[:, 0]}, "another critical function"),
        ({"shard": (0, 2)}, r"shard=\(0, 1\), not \(0, 2\)"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_another_campaign_is_refused_by_name(path, options, message):
    campaign().run(path)
    path.write_bytes(torn := path.read_bytes()[:-3])
    with pytest.raises(ValueError, match=message):
        campaign(**options).run(path)
    assert path.read_bytes() == torn


@pytest.mark.parametrize(
    "options_for",
    [
        lambda n: {"model": Around(lambda model, x: model(x) * n)},
        lambda n: {"model": Around(lambda model, x, t=torch.full([5], n): model(x) * t)},  # noqa: B008
        lambda n: {"model": Around(lambda model, x: [x, y := model(x), y + 1][n - 1])},
        lambda n: {"model": Around(lambda model, x: torch.vmap(lambda y: y * n)(model(x)))},
        lambda n: {"model": small_cnn(activation=lambda: nn.LeakyReLU(n / 10))},
        lambda n: {"critical": lambda a, b: (a - b).abs().amax(1) > n},
        lambda n: {"value": n},
    ],
    ids=["number", "tensor", "wiring", "vmap", "attribute", "threshold", "value"],
)
@pytest.mark.filterwarnings("ignore:Campaign. each fault takes a whole pass")
def test_a_number_that_no_state_dict_holds_is_noticed(path, options_for):
    campaign(samples=2, **options_for(2)).run(path)
    assert campaign(samples=2, **options_for(2)).run(path).complete
    with pytest.raises(ValueError, match=r"other code|critical function|value=2\.0, not 3\.0"):
        campaign(samples=2, **options_for(3)).run(path)


def test_another_class_dim_is_refused(path):
    model = small_cnn().first
    campaign(model, samples=2, shortcuts=False).run(path)
    assert campaign(model, samples=2, shortcuts=False, class_dim=-3).run(path).complete
    with pytest.raises(ValueError, match="class_dim=1, not 3"):
        campaign(model, samples=2, shortcuts=False, class_dim=-1).run(path)


def test_a_digest_sees_any_byte_any_order_and_no_layout(monkeypatch, device):
    def digest(*tensors):
        return _fingerprints.digest(tensors, torch.device(device))

    monkeypatch.setattr(_fingerprints, "_SLAB", 64)
    x, odd = torch.randn(3, 5, 8), torch.arange(5, dtype=torch.uint8)
    variants = [x, -x, x.flip(0), x.flip(2), x.view(5, 3, 8), x.view(torch.int32)]
    for places in [*([n] for n in range(120)), [1, 3]]:
        variants.append(x.clone())
        variants[-1].view(-1)[places] *= -1
    assert len({digest(odd, variant) for variant in variants}) == len(variants)
    strided = x.mT.contiguous().mT.to(device)
    assert digest(odd, strided) == _fingerprints.digest([odd, x], torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("quantized", [False, True])
def test_the_gpu_finishes_what_the_cpu_began(path, quantized):
    model = quantize_model(small_cnn(), [images()]) if quantized else small_cnn()
    expected = list(campaign(model).run(path))
    path.write_bytes(path.read_bytes()[:-3])
    assert list(campaign(model.cuda(), images().cuda()).run(path)) == expected


def test_a_quantized_models_digest_does_not_depend_on_how_a_device_packs_its_weights():
    model = quantize_model(small_cnn(), [images()])
    before = _fingerprints.of_model(Subject(model), images(1))
    model.first.prepared[-1] ^= 1
    assert _fingerprints.of_model(Subject(model), images(1)) == before


def test_two_campaigns_cannot_write_one_file(path, monkeypatch):
    append, refusals = Store.append, []

    def intrude(store, rows):
        with pytest.raises(ValueError, match="being written by another campaign"):
            campaign().run(path)
        refusals.append(len(Results(path)))  # Reading is allowed.
        append(store, rows)

    monkeypatch.setattr(Store, "append", intrude)
    results = campaign().run(path)
    monkeypatch.undo()
    assert refusals[0] == 0 < refusals[1] and list(campaign().run(path)) == list(results)


@pytest.mark.parametrize("name", VERSION_1)
def test_a_file_of_version_1_opens_with_its_own_faults_and_resumes(name, path):
    """The file holds no faults, so its outcomes are right only if they are drawn as they were."""
    shutil.copyfile(HERE / f"results_v1_{name}.bin", path)
    stored = list(Results(path))
    options = VERSION_1[name]
    assert_as_by_hand(instrument(options.get("model", small_cnn())), images(), stored)
    assert Results(path).parameter_share is None
    assert ("lasts for one call" in str(Results(path))) == (name == "twice")
    made, whole = campaign(**options), path.read_bytes()
    assert made.replay(stored[3]).row == stored[3]
    assert list(made.run(path)) == stored and path.read_bytes() == whole
    assert made.replay(3).row == stored[3]
    path.write_bytes(whole[:-3])
    with pytest.raises(ValueError, match="seed=0, not 1"):
        campaign(**options, seed=1).run(path)
    assert list(made.run(path)) == stored == list(Results(path))


def test_a_file_of_version_1_goes_on_without_the_layers_that_it_could_not_strike(path):
    model = nn.Sequential(nn.ConvTranspose2d(2, 2, 1), small_cnn()).eval()
    made = campaign(model, samples=20, bits=[0, 30])
    with made._settings():
        header = made._earlier.header(made._header((0, 1)), types.SimpleNamespace(version=1))
    with Store.writing("test", str(path), header):
        pass
    results = made.run(path)
    assert {layer[0] for _, layer in results.rates("layer")} == {"1"}
    with pytest.warns(UserWarning, match="ConvTranspose2d"):
        assert_as_by_hand(instrument(model), images(), results)
    assert made.replay(results[3]).row == results[3]
    assert ("output", "0") in made.run().rates("layer")


def test_a_damaged_frame_of_version_1_costs_only_its_rows(path):
    data = bytearray((HERE / "results_v1_twice.bin").read_bytes())
    expected = list(Results(HERE / "results_v1_twice.bin"))
    data[-20 * 9 - 100] ^= 1  # among the weights' rows
    path.write_bytes(data)
    assert list(Results(path))[-20:] == expected[-20:] and not Results(path).complete
    assert list(campaign(**VERSION_1["twice"]).run(path)) == expected == list(Results(path))


def test_a_shard_of_version_1_merges_with_a_new_one_that_draws_as_it_did():
    made = campaign(samples=20)
    merged = merge([made.run(shard=(1, 2)), HERE / "results_v1_shard.bin"])
    assert [row.outcome for row in merged] == [row.outcome for row in made.run()]
    assert_as_by_hand(instrument(small_cnn()), images(), merged)


def test_a_file_of_version_2_opens_and_resumes(path):
    """It lost a record in its middle, which was run again, and it has a note of suspects."""
    shutil.copyfile(HERE / "results_v2.bin", path)
    stored = Results(path)
    assert stored.complete and stored.left_out == {"first.weight": 54, "first.bias": 3}
    assert_as_by_hand(instrument(small_cnn()), images(), stored)
    expected = list(stored)
    path.write_bytes(path.read_bytes()[:-3])
    made = campaign(samples=20, labels=LABELS, layers=["second", "last"])
    assert list(made.run(path)) == expected


@pytest.mark.parametrize(("samples", "count"), [(20, 3), (1, 4)])
def test_shards_merge_to_the_results_of_one_process(tmp_path, samples, count):
    made = campaign(samples=samples, labels=LABELS)
    paths = [tmp_path / str(index) for index in range(count)]
    shards = [made.run(path, shard=(index, count)) for index, path in enumerate(paths)]
    assert list(shards[1]) == list(campaign(samples=samples, labels=LABELS, shard=[1, count]).run())
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    expected = list(made.run())
    assert sorted(itertools.chain(*shards), key=lambda row: row.number) == expected
    assert list(merge(shards[::-1])) == expected
    for _ in range(2):
        assert list(merge(paths, tmp_path / "all")) == expected
    assert list(made.run(tmp_path / "all")) == expected


def test_merging_names_what_is_missing_repeated_unfinished_or_foreign(tmp_path, path):
    made = campaign(samples=9)
    a, b, c = (made.run(shard=(index, 3)) for index in range(3))
    made.run(path, shard=(2, 3))
    path.write_bytes(path.read_bytes()[:-1])
    for shards, message in [
        ([], "at least one"),
        ([a, c], r"of 3 shards, \[1\] are missing"),
        ([a, b, c, b], r"\[1\] are repeated"),
        ([a, b, path], r"holds 3 of its 6 trials. Run shard \(2, 3\) again"),
        ([a, made.run(shard=(1, 2))], "2 shards, not 3"),
        ([a, b, campaign(samples=9, seed=4).run(shard=(2, 3))], "seed=4, not 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            merge(shards, tmp_path / "all")
    assert not (tmp_path / "all").exists()
    with pytest.raises(ValueError, match=r"shard=\(2, 3\), not \(0, 1\)"):
        merge([a, b, c], path)


def test_torchrun_gives_each_rank_a_shard_and_a_file(path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    program = "import os; campaign().run(os.environ['RESULTS'])"
    environment = os.environ | {"RESULTS": str(path)}
    subprocess.run(launch + python(program), cwd=HERE.parents[1], env=environment, check=True)
    assert [Results(f"{path}.{rank}-of-2").shard for rank in range(2)] == [(0, 2), (1, 2)]
    assert list(merge(path, path)) == list(campaign().run())
