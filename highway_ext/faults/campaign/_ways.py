"""Makes a campaign's runners, and chooses the quickest by the clock. All give the same outcomes."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._structures import copy_of, is_batched, joined, tensors_of
from .._subject import Subject
from ._crashes import may_be_a_crash
from ._full_passes import FullPasses, warn_of_single_images
from ._plan import Plan
from ._runner import Runner
from ._sweep import Sweep, Unsuited

_SECONDS_WORTH_A_RACE = 10.0  # of work that is left; checking whole passes takes a few of them


def _has_rows(subject: Subject, example: Any) -> bool:
    try:
        return is_batched(subject(copy_of(example)), subject(joined([example] * 2)))
    except Exception as error:
        if not may_be_a_crash(error, tensors_of(example)[0].device):
            raise
        return False


class Ways:
    """Starts each site on the sweep, if there is one, and leaves it if whole passes are quicker.

    Attributes:
        runner: the one to use now.
        subject: as it is run. A model on its own kernels has its fixed batch size here.
    """

    def __init__(
        self,
        subject: Subject,
        plan: Plan,
        examples: list[Any],
        *,
        batch_size: int | None,
        shortcuts: bool,
    ) -> None:
        self.subject, self._targets, self._examples = subject, plan.all_targets, examples
        example = examples[0]
        self._batch_size = batch_size or (256 if tensors_of(example)[0].is_cuda else 16)
        self._sweep: Sweep | None = None
        self._full: FullPasses | None = None
        self._sweeps_cost: float | None = None  # seconds for a trial on an image, once it has raced
        if not subject.is_instrumented:
            self._full = self._at_one_size()
        is_plain = subject.forward_fn is None and isinstance(example, Tensor)
        fixed_batch, unsuited = self.subject.fixed_batch, None
        if shortcuts and is_plain and fixed_batch != 1 and not subject.has_checksums:
            try:
                self._sweep = Sweep(
                    subject.model,
                    self._targets,
                    example,
                    batch_size=None if fixed_batch else batch_size,
                    struck=plan.struck,
                    fixed_batch=fixed_batch,
                )
            except Unsuited as reason:
                unsuited = f"Campaign: each fault takes a whole pass of the model, since {reason}"
        if self._sweep is None and self._full is None:
            self._full = self._full_passes()
        if unsuited:
            warnings.warn(unsuited, stacklevel=4)
        self.begin_site()

    def _full_passes(self, is_quiet: bool = False) -> FullPasses:
        size = self._batch_size
        return FullPasses(
            self.subject, self._targets, self._examples, batch_size=size, is_quiet=is_quiet
        )

    def _at_one_size(self) -> FullPasses:
        plain = self.subject
        if self._batch_size > 1 and _has_rows(plain, self._examples[0]):
            self.subject = replace(plain, fixed_batch=self._batch_size)
            if (found := self._full_passes(is_quiet=True)).batch_size > 1:
                return found
        if self._batch_size > 1:
            warn_of_single_images()
        self.subject, self._batch_size = replace(plain, fixed_batch=1), 1
        return self._full_passes()

    def begin_site(self) -> None:
        first = self._sweep or self._full
        assert first is not None
        self.runner: Runner = first
        self._sweeps_cost = None

    def note(self, seconds: float, passes: int, passes_left: int) -> None:
        """Learns how long the runner took for a block. A pass is one trial on one image."""
        if self._sweep is None:
            return
        cost = seconds / passes
        if self._sweeps_cost is not None:
            if self.runner is not self._sweep and cost > self._sweeps_cost:
                self.runner = self._sweep
        elif cost * passes_left > _SECONDS_WORTH_A_RACE:
            self._sweeps_cost = cost
            try:
                self._full = self._full or self._full_passes(is_quiet=True)
                if self._full.seconds_an_image() < cost:
                    self.runner = self._full
            except torch.OutOfMemoryError:  # The sweep splits its work until it fits.
                self._full = None
