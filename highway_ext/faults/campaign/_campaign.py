"""Campaign."""

import contextlib
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._core import migrations
from ..._core.arguments import is_integer
from ..._core.models import device_of, require_eval
from ..._core.stored import RestoredFromValues, require_version
from ...conv._instrument import instrumented_copy
from .._files import PathLike, path_of
from .._inject_table import fault_of, require_valid
from .._survey import lasting_targets, survey
from .._table import Target
from ..protections import has_checksums
from ..targets import takes_faults
from . import _fingerprints
from ._crashes import has_asserted, wait_for
from ._eager import eagerly
from ._full_passes import FullPasses, lone_pass, one_pass
from ._header import Header
from ._options import aliases_in, check, checked_inputs, checked_labels, lasting_copy, plan_of
from ._outcomes import Crash, Critical, Judge, copies, unwatched
from ._plan import WHOLE, Plan, Shard, Trials
from ._recording import Reads, Recording
from ._results import Results
from ._rows import Row, row_of
from ._runner import RAISED, Runner
from ._scope import scope_of
from ._shards import checked_shard, shard_path, torchrun_shard
from ._store import ROWS_AT_ONCE, Store
from ._sweep import Sweep, Unsuited

_PICKLE_VERSION = 2
_SECONDS_A_BLOCK = 2.0  # about as much work as a kill can undo
_FAULTS_A_BLOCK = 1 << 20
_MOST_IN_A_BATCH = 1 << 16
_MODEL, _CRITICAL = "model_definition", "critical_definition"  # among the fingerprints
_ASSERTED_IN_A_CHECK = (
    "Campaign: an assertion failed on the GPU while batches were being checked beside NaN and huge "
    "values. Pass batch_size=1, in a new process, or run on the CPU."
)
_ASSERTED_IN_A_TRIAL = (
    "Campaign: a trial failed an assertion on the GPU, which this process cannot use again. Run "
    "the campaign with a path in a new process, and it goes on: that trial will count as crashed. "
    "On the CPU, such a trial needs no new process."
)


class Replay(NamedTuple):
    """A trial that `Campaign.replay` has run alone.

    Attributes:
        row: the trial, with the outcome that it had this time.
        output: the model's output under the faults, for a batch of one. If the trial crashed, it
            is the exception.
        clean_output: the output for the same image without faults.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> row, output, clean_output = campaign.replay(7)
        >>> row.number, output.shape
        (7, torch.Size([1, 3]))
    """

    row: Row
    output: Any
    clean_output: Any

    def __getstate__(self) -> dict[str, int]:
        return {"version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, int]) -> None:
        require_version("Replay", state.get("version"), _PICKLE_VERSION)


def _runner_for(
    model: nn.Module, plan: Plan, example: Tensor, batch_size: int | None, shortcuts: bool
) -> Runner:
    unsuited = None
    if shortcuts and plan.bit_error_rate is None and not has_checksums(model):
        try:
            return Sweep(model, plan.all_targets, example, batch_size=batch_size)
        except Unsuited as reason:
            unsuited = f"Campaign: each fault takes a whole pass of the model, since {reason}"
    batch_size = batch_size or (256 if example.is_cuda else 16)
    runner = FullPasses(model, plan.all_targets, example, batch_size=batch_size)
    if unsuited:
        warnings.warn(unsuited, stacklevel=4)
    return runner


def _first_block(runner: Runner, device: torch.device) -> int:
    """Guesses how many trials fit in a block, before any has been timed."""
    if isinstance(runner, FullPasses):
        return runner.batch_size
    return ROWS_AT_ONCE // 2 if device.type == "cuda" else 64


def _draws(plan: Plan, row: Row) -> bool:
    """Whether the row is one of the plan's trials."""
    if row.number >= sum(plan.samples):
        return False
    trials, span = plan.trial_of(row.number)
    faults = tuple(fault_of(plan.all_targets, fault) for fault in trials.faults(span))
    return (trials.images(span)[0], faults) == (row.image, row.faults)


def _make_contiguous(model: nn.Module) -> None:
    """Fixes the layout, since PyTorch's own layers round differently in different layouts."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.layout == torch.strided and tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.contiguous_format)


class Campaign(RestoredFromValues):
    """Faults drawn at random, one trial at a time, and what each does to the model's output.

    A trial's outcome is that of `instrument(model)` on one image under `inject`. The model is
    copied, and runs on its own device.

    Args:
        model: in eval mode. It may be quantized, instrumented or protected.
        inputs: `[images, ...]`, on any device.
        sites: one or more of a `Fault`'s sites. Each is sampled apart from the others.
        samples: trials a site. By default, as many as `margin` (0.01) and `confidence` call for.
        labels: each input's class, to report accuracy.
        seed: decides which faults are drawn, on any device and at any batch size.
        margin: how far a rate may lie from the truth. It sets the number of trials.
        confidence: that of the margin, and of the rates' intervals.
        exhaustive: run every possible fault on every input.
        bit_error_rate: give each trial every possible fault with this probability, not just one.
        layers: strike only these modules, and those inside them.
        bits: strike only these bits, counted from the least significant, 0.
        bits_per_fault: how many distinct bits of its value a fault takes.
        kind: "flip", "stuck_at_0", "stuck_at_1" or "value", as in `Fault`.
        value: what replaces the struck value, in place of a change to its bits.
        critical: `critical(outputs, clean_outputs)` gives a bool for each row of a batch. By
            default, a trial is critical if its top class changes, or any item of an integer output.
        class_dim: the output's dimension of scores. The default is 1, but a float output of three
            dimensions needs it said.
        shard: `(i, n)` runs the i-th of n parts. Under torchrun, the default is the rank's.
        batch_size: the most trials to run together. It changes the speed, and no outcome.
        shortcuts: compute again only what a fault has reached. With False, each trial takes a
            whole pass of the model. The outcomes are the same.
        progress: show a progress bar.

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
        class_dim: int | None = None,
        shard: Shard | None = None,
        batch_size: int | None = None,
        shortcuts: bool = True,
        progress: bool = True,
    ) -> None:
        self._inputs = checked_inputs(inputs)
        self._labels = checked_labels(labels, len(self._inputs))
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
            targets = first_inputs_targets = self._survey()
            example = self._images([0])
            with Reads() as reads:
                self._clean = self._model(example.clone())
            if reads.has_seen_values and Recording(self._model, example.clone()).reads_values:
                # Other inputs may take other branches.
                others = (self._images([number]) for number in range(1, len(self._inputs)))
                targets = survey(self._model, example, others)
            if not targets:
                raise ValueError("Campaign: the model calls no layer that takes faults")
            drawing: dict[str, Any] = {
                "sites": lasting_copy(sites),
                "samples": samples,
                "seed": seed,
                "margin": margin,
                "confidence": confidence,
                "exhaustive": exhaustive,
                "bit_error_rate": bit_error_rate,
                "layers": lasting_copy(layers),
                "bits": lasting_copy(bits),
                "bits_per_fault": bits_per_fault,
                "kind": kind,
                "value": value,
            }
            self._options = drawing | {"class_dim": class_dim}
            plan_for: Callable[..., Plan] = functools.partial(
                plan_of, images=len(self._inputs), **drawing
            )
            lasting_of = functools.partial(lasting_targets, self._model)
            self._plan = plan_for(targets, aliases=aliases_in(self._model), lasting_of=lasting_of)
            self._latest_plan = self._plan
            fingerprints_of = functools.partial(_fingerprints.of_model, example=self._images([0]))
            self._earlier = migrations.EarlierCampaign(
                self._model, first_inputs_targets, plan_for, fingerprints_of
            )
            self._judge = Judge(self._clean, critical, self._labels, class_dim)
            if value is not None:  # Only the layer knows whether its format can hold the value.
                self._require_valid_value()
            self._batch_size, self._shortcuts = batch_size, shortcuts
            self._definitions = self._definitions_to_check()
            self._make_runner()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments, from which the campaign is made again."""
        arguments = self._options | {
            "model": self._model,
            "inputs": self._inputs,
            "labels": None if self._labels is None else self._labels.tolist(),
            "critical": self._critical,
            "shard": self._shard,
            "batch_size": self._batch_size,
            "shortcuts": self._shortcuts,
            "progress": self._progress,
        }
        return {"version": _PICKLE_VERSION, "arguments": arguments, "autocast": self._autocast}

    def _restore(self, state: dict[str, Any]) -> None:
        state = migrations.campaign_pickle(state)
        require_version("Campaign", state.get("version"), _PICKLE_VERSION)
        arguments, autocast = state["arguments"], state["autocast"]
        device = device_of(arguments["model"], arguments["inputs"].device)
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            Campaign.__init__(self, **arguments)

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

        Args:
            path: the results file, which is created or resumed. By default it is temporary. If
                the shard comes from torchrun, its file is `path` with `.i-of-n` added.
            shard: overrides the constructor's.
            progress: overrides the constructor's.

        Returns:
            The `Results` of this shard.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> campaign.run()
            <Results of 20 trials>
        """
        from tqdm.auto import tqdm

        file = None if path is None else path_of(check, path)
        shard = checked_shard(shard) or self._shard
        shown = self._progress if progress is None else check.flag("progress", progress)
        if shard is None and (shard := torchrun_shard()):
            file, shown = file and shard_path(file, shard), shown and shard[0] == 0
        with self._settings(), contextlib.ExitStack() as stack:
            header = self._header(shard or WHOLE)
            for definition in self._definitions.values():
                stack.callback(definition.forgive_changes)
            in_version_of = functools.partial(self._earlier.header, header)
            store = stack.enter_context(Store.writing("Campaign", file, header, in_version_of))
            self._latest_plan = store.header.plan
            if header.fingerprints[_MODEL] != self._made_for and store.missing():
                self._make_runner()  # A traced graph holds the globals of its time.
            total = store.header.total
            with tqdm(total=total, initial=store.rows, unit="trial", disable=not shown) as bar:
                for gap in store.missing():
                    for trials, span, _ in store.header.spans_of(gap):
                        self._fill(store, trials, span, bar.update)
        return Results._of(store)

    def replay(self, row: Row | int) -> Replay:
        """Runs one trial alone, by a whole pass.

        Args:
            row: a `Row` of the results, or its number in those of the latest `run`.

        Returns:
            A `Replay`, with the faulty output and the clean one.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> row = campaign.run()[7]
            >>> campaign.replay(row).row == row
            True
        """
        number: Any = row.number if isinstance(row, Row) else row
        if not is_integer(number):
            raise TypeError(check.complaint("row", row, "a Row or its number"))
        plan = self._latest_plan
        if isinstance(row, Row):
            plan = self._plan if _draws(self._plan, row) else self._earlier.plan()
        if not 0 <= number < (total := sum(plan.samples)):
            raise IndexError(check.complaint("row", number, f"a number from 0 to {total - 1}"))
        trials, span = plan.trial_of(number)
        images, faults = trials.images(span), trials.faults(span)
        if isinstance(row, Row) and not _draws(plan, row):
            raise ValueError(f"Campaign: row {number} is from a campaign with other faults")
        with self._settings():
            clean, output = self._alone(images[0], faults[:0]), self._trial(images[0], faults)
            [stored] = self._judged_alone(images, clean, output)
        flags = self._labels is not None, has_checksums(self._model)
        again = row_of(plan, trials, span[0], images[0], faults, stored, *flags)
        output = output.error if isinstance(output, Crash) else unwatched(output)
        return Replay(again, output, unwatched(clean))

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
        """Returns a copy of these inputs on the model's device, which the model may change."""
        chosen = self._inputs[torch.as_tensor(numbers, device="cpu")]
        return chosen.to(self._device).clone(memory_format=torch.contiguous_format)

    def _survey(self) -> list[Target]:
        """Lists the layers' calls that the first input makes."""
        try:
            has_layers = any(map(takes_faults, self._model.modules()))
            return survey(self._model, self._images([0])) if has_layers else []
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            shape = list(self._inputs.shape)
            problem = f"inputs have shape {shape}, and the model refuses inputs[:1]: {error}"
            raise ValueError(f"Campaign: {problem}") from error

    def _require_valid_value(self) -> None:
        faults = np.concatenate([trials.one_in_each_layer() for trials in self._plan.trials])
        require_valid(self._model, self._plan.all_targets, self._images([0]), faults)

    def _definitions_to_check(self) -> dict[str, _fingerprints.Definition]:
        model, critical, clean, image = self._model, self._critical, self._clean, self._images([0])
        define = functools.partial(_fingerprints.Definition, device=self._device)
        found = {_MODEL: define(model, lambda: model(image.clone()), is_a_copy=True)}
        if critical is not None:
            found[_CRITICAL] = define(
                critical, lambda: critical(*copies(clean, clean)), is_a_copy=False
            )
        return found

    def _make_runner(self) -> None:
        try:
            example = self._images([0])
            self._runner = _runner_for(
                self._model, self._plan, example, self._batch_size, self._shortcuts
            )
        except Exception as error:
            if has_asserted(self._device):
                raise RuntimeError(_ASSERTED_IN_A_CHECK) from error
            raise
        self._made_for = self._definitions[_MODEL].digest()

    def _alone(self, image: int, faults: np.ndarray) -> Any:
        return one_pass(self._model, self._plan.all_targets, self._images([image]), faults)

    def _trial(self, image: int, faults: np.ndarray) -> Any:
        return lone_pass(self._model, self._plan.all_targets, self._images([image]), faults)

    def _judged_alone(self, images: np.ndarray, clean: Any, output: Any) -> np.ndarray:
        only = np.zeros(1, np.int64)
        return self._judge.rows(clean, images, only, [(only, output)])

    def _header(self, shard: Shard) -> Header:
        found: dict[str, str | None] = {"labels": None, "critical": None}
        found |= _fingerprints.of_model(self._model, self._images([0]))
        found["inputs"] = _fingerprints.digest([self._inputs], self._device)
        if self._labels is not None:
            labels = torch.from_numpy(self._labels)
            found["labels"] = _fingerprints.digest([labels], labels.device)
        if self._critical is not None:
            found["critical"] = _fingerprints.of_critical(self._critical, self._clean, self._device)
        found |= {name: definition.digest() for name, definition in self._definitions.items()}
        scope, class_dim = scope_of(self._model, self._plan), self._judge.class_dim
        return Header(found, has_checksums(self._model), self._plan, shard, class_dim, scope)

    def _fill(self, store: Store, trials: Trials, left: range, done: Callable[[int], Any]) -> None:
        """Stores the rows of `left`, in blocks as large as can be run in a few seconds."""
        runner, loaded = self._runner, range(0)
        most = min(ROWS_AT_ONCE, max(1, _FAULTS_A_BLOCK // trials.most_faults))
        size = min(most, _first_block(runner, self._device))
        while left and store.next_is_suspect():
            self._try_suspect(store, trials, left[:1])
            left = left[1:]
            done(1)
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
            with self._noting_an_assertion(functools.partial(store.suspect, len(block))):
                rows = self._judge.rows(clean, images, owners, self._outputs(images, faults))
            fitting = len(block) * _SECONDS_A_BLOCK / (time.perf_counter() - began)
            # A power of two fills its batches, and a short block says little about a long one.
            size = min(most, 8 * size, 1 << max(0, int(fitting).bit_length() - 1))
            store.append(rows)
            done(len(rows))

    def _outputs(self, images: np.ndarray, faults: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        for trials, output in self._runner.run(faults) if len(faults) else ():
            if output is RAISED:
                own = faults[faults["trial"] == trials[0]]
                image, own["image"] = images[own["image"][0]], -1
                output = self._trial(image, own)
            yield trials, output

    def _try_suspect(self, store: Store, trials: Trials, span: range) -> None:
        """Runs a trial alone, so that an assertion on the GPU is known to be this trial's."""
        images, faults = trials.images(span), trials.faults(span)
        clean = self._alone(images[0], faults[:0])
        crashed = self._judged_alone(images, clean, Crash())  # The GPU may not last.
        with self._noting_an_assertion(functools.partial(store.append, crashed)):
            output = self._trial(images[0], faults)
            wait_for(self._device)
        store.append(self._judged_alone(images, clean, output))

    @contextlib.contextmanager
    def _noting_an_assertion(self, note: Callable[[], None]) -> Iterator[None]:
        """Calls `note` if a kernel's assertion fails.

        That ends the CUDA context. Without a note in the file, the next process would fail too.
        """
        try:
            yield
        except Exception as error:
            if not has_asserted(self._device):
                raise
            note()
            raise RuntimeError(_ASSERTED_IN_A_TRIAL) from error
