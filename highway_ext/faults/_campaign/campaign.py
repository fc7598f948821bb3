"""Campaign."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._arguments import is_integer
from ..._conv.instrument import instrumented_copy
from ..._models import device_of, require_eval
from .._files import PathLike, path_of
from .._inject import takes_faults
from .._protections import has_checksums
from .._runner import Runner
from .._sweep import Sweep, Unsuited
from .._table import FAULT, Target
from .._targets import survey
from . import fingerprints
from .eager import eagerly
from .full_passes import FullPasses, one_pass
from .options import check, plan_of
from .outcomes import Critical, Judge, unwatched
from .plan import WHOLE, Plan, Shard, Trials
from .results import Results
from .rows import Row, row_of
from .shards import checked_shard, shard_path, torchrun_shard
from .store import ROWS_AT_ONCE, Header, Store

_SECONDS_A_BLOCK = 2.0  # about as much work as a kill can undo
_FAULTS_A_BLOCK = 1 << 20
_MOST_IN_A_BATCH = 1 << 16


class Replay(NamedTuple):
    """A trial that has been run alone. Both outputs are those of a batch of one."""

    row: Row
    output: Any
    clean_output: Any


def _runner_for(
    model: nn.Module, plan: Plan, example: Tensor, batch_size: int | None, shortcuts: bool
) -> Runner:
    unsuited = None
    if shortcuts and plan.bit_error_rate is None and not has_checksums(model):
        try:
            return Sweep(model, plan.targets, example, batch_size=batch_size)
        except Unsuited as reason:
            unsuited = f"Campaign: each fault takes a whole pass of the model, since {reason}"
    batch_size = batch_size or (256 if example.is_cuda else 16)
    runner = FullPasses(model, plan.targets, example, batch_size=batch_size)
    if unsuited:
        warnings.warn(unsuited, stacklevel=3)
    return runner


def _first_block(runner: Runner, device: torch.device) -> int:
    """A guess at the trials that fit in a block, before any has been timed."""
    if isinstance(runner, FullPasses):
        return runner.batch_size
    return ROWS_AT_ONCE // 2 if device.type == "cuda" else 64


def _make_contiguous(model: nn.Module) -> None:
    """PyTorch's own layers round differently in different layouts."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.layout == torch.strided and tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.contiguous_format)


def _checked_inputs(inputs: Any) -> Tensor:
    tensor = check.array("inputs", inputs, "one Tensor or array that holds every image").detach()
    if tensor.dim() < 2 or tensor.numel() == 0:
        expected = "[images, ...], with at least one image,"
        raise ValueError(check.complaint("inputs' shape", list(tensor.shape), expected))
    return tensor if isinstance(inputs, Tensor) else tensor.clone()


def _checked_labels(labels: Any, count: int) -> np.ndarray | None:
    if labels is None:
        return None
    try:
        found = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)
    except ValueError:
        problem = "labels has items of different shapes, but a class for each input is expected"
        raise ValueError(f"Campaign: {problem}") from None
    if found.dtype.kind not in "iu":
        raise TypeError(check.complaint("labels' dtype", str(found.dtype), "an integer type"))
    if found.shape != (count,):
        expected = f"[{count}], with a class for each input,"
        raise ValueError(check.complaint("labels' shape", list(found.shape), expected))
    return found.astype(np.int64)


class Campaign:
    """Faults drawn at random, one trial at a time, and what each does to the model's output.

    A trial's outcome is that of `instrument(model)` on one image under `inject`. The model is
    copied, and runs on its own device. docs/campaigns.md has the details.

    Args:
        model: in eval mode. It may be quantized, instrumented or protected.
        inputs: `[images, ...]`, on any device.
        sites: one or more of a `Fault`'s sites. Each is sampled apart from the others.
        samples: trials a site. By default, as many as `margin` (0.01) and `confidence` call for.
        labels: each input's class, to report accuracy.
        exhaustive: run every possible fault on every input.
        bit_error_rate: give each trial every possible fault with this probability, not just one.
        layers, bits: keep to these modules, with those inside them, and to these bits.
        bits_per_fault: how many distinct bits of its value a fault takes.
        kind, value: as in `Fault`.
        critical: `critical(outputs, clean_outputs)` gives a bool for each row of a batch. By
            default, a trial is critical if its top class changes.
        shard: `(i, n)` runs the i-th of n parts. Under torchrun, the default is the rank's.
        batch_size, shortcuts: these change the speed, and no outcome.

    Example:
        >>> layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 10)
        >>> model, images = torch.nn.Sequential(*layers).eval(), torch.randn(5, 3, 4, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=50, progress=False)
        >>> campaign.run().rates()["weight"].trials
        50
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Tensor,
        *,
        sites: str | Iterable[str],
        samples: int | None = None,
        labels: Tensor | Sequence[int] | np.ndarray | None = None,
        seed: int = 0,
        margin: float | None = None,
        confidence: float = 0.95,
        exhaustive: bool = False,
        bit_error_rate: float | None = None,
        layers: str | Iterable[str] | None = None,
        bits: int | Iterable[int] | None = None,
        bits_per_fault: int = 1,
        kind: str = "flip",
        value: float | None = None,
        critical: Critical | None = None,
        shard: Shard | None = None,
        batch_size: int | None = None,
        shortcuts: bool = True,
        progress: bool = True,
    ) -> None:
        self._inputs = _checked_inputs(inputs)
        self._labels = _checked_labels(labels, len(self._inputs))
        if critical is not None and not callable(critical):
            raise TypeError(check.complaint("critical", critical, "a function or None"))
        if batch_size is not None:
            batch_size = check.count("batch_size", batch_size, _MOST_IN_A_BATCH)
        shortcuts = check.flag("shortcuts", shortcuts)
        self._critical, self._shard = critical, checked_shard(shard)
        self._progress = check.flag("progress", progress)
        require_eval(check, model)
        with torch.inference_mode(False):
            self._model = instrumented_copy(check, model)
            _make_contiguous(self._model)
        self._device = device_of(self._model, self._inputs.device)
        if self._device.type == "meta":
            raise ValueError(check.complaint("the model's device", "meta", "one that holds values"))
        is_cast = torch.is_autocast_enabled(self._device.type)
        self._autocast = torch.get_autocast_dtype(self._device.type) if is_cast else None
        with self._settings():
            self._plan = plan_of(
                self._survey(),
                len(self._inputs),
                sites=sites,
                samples=samples,
                seed=seed,
                margin=margin,
                confidence=confidence,
                exhaustive=exhaustive,
                bit_error_rate=bit_error_rate,
                layers=layers,
                bits=bits,
                bits_per_fault=bits_per_fault,
                kind=kind,
                value=value,
            )
            self._clean = unwatched(self._alone(0, np.zeros(0, FAULT)))
            self._judge = Judge(self._clean, critical, self._labels)
            if value is not None:  # Only the layer knows whether its format can hold the value.
                self._alone(0, np.concatenate([t.one_in_each_layer() for t in self._plan.trials]))
            example = self._images([0])
            self._runner = _runner_for(self._model, self._plan, example, batch_size, shortcuts)

    @property
    def samples(self) -> dict[str, int]:
        """The number of trials of each site, over all shards."""
        return dict(zip(self._plan.sites, self._plan.samples, strict=True))

    def run(
        self,
        path: PathLike | None = None,
        *,
        shard: Shard | None = None,
        progress: bool | None = None,
    ) -> Results:
        """Runs the trials that the file at `path` does not hold yet, and returns them all.

        With no path, the results go to a temporary file. `shard` and `progress` override the
        constructor's. If the shard comes from torchrun, its file is `path` with `.i-of-n` added.
        """
        from tqdm.auto import tqdm

        file = None if path is None else path_of(check, path)
        shard = checked_shard(shard) or self._shard
        shown = self._progress if progress is None else check.flag("progress", progress)
        if shard is None and (shard := torchrun_shard()):
            file, shown = file and shard_path(file, shard), shown and shard[0] == 0
        with self._settings():
            header = self._header(shard or WHOLE)
            with (
                Store.writing("Campaign", file, header) as store,
                tqdm(
                    total=header.total, initial=store.rows, unit="trial", disable=not shown
                ) as bar,
            ):
                done = store.rows
                for trials, span in self._plan.spans(header.shard):
                    for rows in self._blocks(trials, span[done:]):
                        store.append(rows)
                        bar.update(len(rows))
                    done = max(0, done - len(span))
        return Results._of(store)

    def replay(self, row: Row | int) -> Replay:
        """Runs one trial alone, by a whole pass. `row` is a Row of the results, or its number."""
        number: Any = row.number if isinstance(row, Row) else row
        if not is_integer(number):
            raise TypeError(check.complaint("row", row, "a Row or its number"))
        total = sum(self._plan.samples)
        if not 0 <= number < total:
            raise IndexError(check.complaint("row", number, f"a number from 0 to {total - 1}"))
        trials = next(t for t in self._plan.trials if number < t.first_row + t.count)
        span = range(trials.count)[number - trials.first_row :][:1]
        images, faults = trials.images(span), trials.faults(span)
        with self._settings():
            clean, output = self._alone(images[0], faults[:0]), self._alone(images[0], faults)
            only = np.zeros(1, np.int64)
            [stored] = self._judge.rows(clean, images, only, [(only, output)])
        flags = self._labels is not None, has_checksums(self._model)
        again = row_of(self._plan, trials, span[0], images[0], faults, stored, *flags)
        if isinstance(row, Row) and (row.image, row.faults) != (again.image, again.faults):
            raise ValueError(f"Campaign: row {number} is from a campaign with other faults")
        return Replay(again, unwatched(output), unwatched(clean))

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Autocast stays as it was when the campaign was made, since it sets the formats."""
        is_cast = self._autocast is not None
        with (
            torch.inference_mode(False),  # Its tensors would not show changes in place.
            torch.no_grad(),
            torch.autocast(self._device.type, self._autocast, is_cast),
            eagerly(),
        ):
            yield

    def _images(self, numbers: Any) -> Tensor:
        """A copy, which the model may change."""
        chosen = self._inputs[torch.as_tensor(numbers, device="cpu")]
        return chosen.to(self._device).clone(memory_format=torch.contiguous_format)

    def _survey(self) -> list[Target]:
        try:
            has_layers = any(map(takes_faults, self._model.modules()))
            targets = survey(self._model, self._images([0])) if has_layers else []
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            shape = list(self._inputs.shape)
            problem = f"inputs have shape {shape}, and the model refuses inputs[:1]: {error}"
            raise ValueError(f"Campaign: {problem}") from error
        if not targets:
            raise ValueError("Campaign: the model calls no layer that takes faults")
        return targets

    def _alone(self, image: int, faults: np.ndarray) -> Any:
        return one_pass(self._model, self._plan.targets, self._images([image]), faults)

    def _header(self, shard: Shard) -> Header:
        weights, code = fingerprints.of_model(self._model, self._images([0]))
        inputs = fingerprints.digest([self._inputs], self._device)
        labels = critical = None
        if self._labels is not None:
            labels = fingerprints.digest([torch.from_numpy(self._labels)], torch.device("cpu"))
        if self._critical is not None:
            critical = fingerprints.of_critical(self._critical, self._clean, self._device)
        found = {"weights": weights, "inputs": inputs, "code": code}
        found_or_not = {**found, "labels": labels, "critical": critical}
        return Header(found_or_not, has_checksums(self._model), self._plan, shard)

    def _blocks(self, trials: Trials, left: range) -> Iterator[np.ndarray]:
        """The rows of `left`, in blocks as large as can be run in a few seconds."""
        runner, loaded = self._runner, range(0)
        most = min(ROWS_AT_ONCE, max(1, _FAULTS_A_BLOCK // trials.most_faults))
        size = min(most, _first_block(runner, self._device))
        while left:
            began = time.perf_counter()
            slots = trials.slots(left[:size])
            slots = slots[slots < slots[0] + runner.images_at_once]
            block, left = left[: len(slots)], left[len(slots) :]
            if int(slots[-1]) not in loaded:
                loaded = range(slots[0], slots[-1] + 1)
                images = trials.images_in(loaded)
                clean = runner.load(self._images(images))
            owners, faults = slots - loaded.start, trials.faults(block)
            faults["image"] = owners[faults["trial"]]
            rows = self._judge.rows(
                clean, images, owners, runner.run(faults) if len(faults) else ()
            )
            fitting = len(block) * _SECONDS_A_BLOCK / (time.perf_counter() - began)
            # A power of two fills its batches, and a short block says little about a long one.
            size = min(most, 8 * size, 1 << max(0, int(fitting).bit_length() - 1))
            yield rows
