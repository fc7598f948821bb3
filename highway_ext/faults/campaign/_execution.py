"""Runs a plan's trials: in blocks that go to the file, or one alone."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...int8._timing import untimed
from .._table import NO_FAULTS
from ._crashes import has_asserted, wait_for
from ._full_passes import FullPasses, lone_pass, one_pass
from ._inputs import Inputs
from ._listed import Listed
from ._outcomes import Apart, Crash, Judge
from ._plan import Plan
from ._row_types import OUTCOMES, WORST_FIRST, Tally, outcomes_of
from ._runner import RAISED, Outputs, Runner
from ._store import ROWS_AT_ONCE, Store
from ._trials import DrawnTrials, ListedTrials, Trials
from ._ways import Ways

_SECONDS_A_BLOCK = 2.0  # about as much work as a kill can undo
_FAULTS_A_BLOCK = 1 << 20
# A block over the data set reads it, and runs it clean, once. These many trials share that cost.
_TRIALS_A_READING = 16
_FAULTS_A_READING = 1 << 22
_PASSES_AT_ONCE = 1 << 18
_ASSERTED_IN_A_TRIAL = (
    "Campaign: a trial failed an assertion on the GPU, which this process cannot use again. Run "
    "the campaign with a path in a new process, and it goes on: that trial will count as crashed. "
    "On the CPU, such a trial needs no new process."
)


class Alone(NamedTuple):
    stored: np.ndarray  # one row
    output: Any
    clean_output: Any


class _Loaded(NamedTuple):
    runner: Runner
    slots: range
    images: np.ndarray
    labels: Any
    clean: Any


class Execution:
    def __init__(
        self,
        plan: Plan,
        ways: Ways,
        inputs: Inputs,
        judge: Judge,
        listed: Listed | None,
        device: torch.device,
    ) -> None:
        self.plan, self.ways, self._inputs, self._judge = plan, ways, inputs, judge
        self._listed, self._device = listed, device
        self._is_held, self._has_metric = plan.per == "dataset", judge.has_metric
        self._loaded: _Loaded | None = None

    @untimed()  # A sweep's batches have a new size at almost every call.
    def fill(self, store: Store, trials: Trials, left: range, done: Callable[[int], Any]) -> None:
        """Stores the rows of `left`, in blocks as large as can be run in a few seconds."""
        self.ways.begin_site()
        self._loaded = None
        least, most = self._block_sizes(trials)
        size = least if self._is_held else min(most, self._first_block(len(left)))
        images = len(self._inputs) if self._is_held else 1
        while left and store.next_is_suspect():
            self._try_suspect(store, trials, left[:1])
            left = left[1:]
            done(1)
        while left:
            began = time.perf_counter()
            rows = (self._on_all if self._is_held else self._on_each)(store, trials, left[:size])
            seconds = time.perf_counter() - began
            store.append(rows)
            done(len(rows))
            left, fitting = left[len(rows) :], len(rows) * _SECONDS_A_BLOCK / seconds
            # A power of two fills its batches, and a short block says little about a long one.
            last, size = (
                size,
                min(most, 8 * size, max(least, 1 << max(0, int(fitting).bit_length() - 1))),
            )
            if size <= last:
                self.ways.note(seconds, len(rows) * images, len(left) * images)
        self._loaded = None

    def alone(self, trials: Trials, span: range, crashes: bool = False) -> Alone:
        """Runs one trial, an image at a time. The outputs are those of its first worst image.

        With `crashes`, it runs no fault, and gives the row of a trial that crashes.
        """
        faults, only = self._faults(trials, span), np.zeros(1, np.int64)
        subject, targets = self.ways.subject, self.plan.all_targets
        tally, worst = Tally(1, self._has_metric), None
        for number in range(len(self._inputs)) if self._is_held else trials.images(span):
            image, labels = self._inputs.read([number], self._device)
            output = Crash() if crashes else lone_pass(subject, targets, image, faults)
            wait_for(self._device)
            clean = one_pass(subject, targets, image, NO_FAULTS)
            row = self._judge.rows(Apart([clean]), only + number, labels, only, [(only, output)])
            tally.add(row)
            rank = WORST_FIRST.index(OUTCOMES[outcomes_of(row).item()])
            if worst is None or rank < worst[0]:
                worst = rank, Alone(row, output, clean)
        assert worst is not None
        return worst[1]._replace(stored=tally.rows()) if self._is_held else worst[1]

    def _first_block(self, trials: int) -> int:
        """Guesses how many trials fit in a block, before any has been timed."""
        if isinstance(self.ways.runner, FullPasses):
            return self.ways.runner.batch_size
        if self._device.type != "cuda":
            return 64
        # Even a few trials cost the host a whole walk, so this takes those of a short last block.
        rest = trials % ROWS_AT_ONCE
        return rest if ROWS_AT_ONCE // 2 < rest < ROWS_AT_ONCE * 3 // 4 else ROWS_AT_ONCE // 2

    def _block_sizes(self, trials: Trials) -> tuple[int, int]:
        faults = trials.most_faults if self._listed is None else self._listed.most_rows
        if not self._is_held:
            return 1, min(ROWS_AT_ONCE, max(1, _FAULTS_A_BLOCK // faults))
        at_once = min(len(self._inputs), self.ways.runner.images_at_once)
        most = max(1, min(ROWS_AT_ONCE, _FAULTS_A_READING // faults, _PASSES_AT_ONCE // at_once))
        return min(_TRIALS_A_READING, most), most

    def _faults(self, trials: Trials, span: range) -> np.ndarray:
        if isinstance(trials, DrawnTrials):
            return trials.faults(span)
        assert isinstance(trials, ListedTrials) and self._listed is not None
        return self._listed.rows(trials.entries(span).tolist())

    def _load(self, slots: range, images: np.ndarray) -> _Loaded:
        runner, loaded = self.ways.runner, self._loaded
        if loaded is None or loaded.runner is not runner or slots[-1] not in loaded.slots:
            self._loaded = loaded = None  # Its memory is needed.
            batch, labels = self._inputs.read(images, self._device)
            loaded = self._loaded = _Loaded(runner, slots, images, labels, runner.load(batch))
        return loaded

    def _on_each(self, store: Store, trials: Trials, span: range) -> np.ndarray:
        """Runs the first trials of `span`, each on its image: as many as the runner can hold."""
        slots = trials.slots(span)
        slots = slots[slots < slots[0] + self.ways.runner.images_at_once]
        wanted = range(slots[0], slots[-1] + 1)
        loaded = self._load(wanted, trials.images_in(wanted))
        owners, faults = slots - loaded.slots.start, self._faults(trials, span[: len(slots)])
        faults["image"] = owners[faults["trial"]]
        with self._noting_an_assertion(functools.partial(store.suspect, len(slots))):
            outputs = loaded.runner.run(faults) if len(faults) else iter(())
            return self._judged(loaded, owners, faults, outputs, 1)

    def _on_all(self, store: Store, trials: Trials, span: range) -> np.ndarray:
        """Runs the trials on every input, a piece of the data set at a time."""
        faults, tally = self._faults(trials, span), Tally(len(span), self._has_metric)
        every, step = range(len(self._inputs)), self.ways.runner.images_at_once
        for first in every[::step]:
            piece = every[first : first + step]
            loaded = self._load(piece, np.array(piece))
            owners = np.tile(np.arange(len(piece)), len(span))
            with self._noting_an_assertion(functools.partial(store.suspect, len(span))):
                outputs = loaded.runner.run_on_all(faults) if len(faults) else iter(())
                tally.add(self._judged(loaded, owners, faults, outputs, len(piece)))
        return tally.rows()

    def _judged(
        self, loaded: _Loaded, owners: np.ndarray, faults: np.ndarray, outputs: Outputs, each: int
    ) -> np.ndarray:
        """`owners` has the loaded image of every pass, and each trial has `each` passes."""

        def settled() -> Outputs:
            for passes, output in outputs:
                if output is RAISED:
                    own = faults[faults["trial"] == passes[0] // each]
                    own["image"] = -1
                    image = self._inputs.read(loaded.images[owners[passes]], self._device).images
                    output = lone_pass(self.ways.subject, self.plan.all_targets, image, own)
                yield passes, output

        return self._judge.rows(loaded.clean, loaded.images, loaded.labels, owners, settled())

    def _try_suspect(self, store: Store, trials: Trials, span: range) -> None:
        """Runs a trial alone, so that an assertion on the GPU is known to be this trial's."""
        crashed = self.alone(trials, span, crashes=True).stored  # The GPU may not last.
        with self._noting_an_assertion(functools.partial(store.append, crashed)):
            found = self.alone(trials, span).stored
        store.append(found)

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
