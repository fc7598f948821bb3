"""Campaign."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import migrations, models
from ..._core.arguments import is_integer
from ..._core.stored import RestoredFromValues, require_version
from ..._sites.fault import SITES, Fault
from ..._sites.sites import Site
from ...conv._instrument import instrumented_copy, unfuse
from .._files import PathLike, path_of
from .._inject_table import fault_of
from .._structures import copy_of, joined
from .._subject import ForwardFn, Subject
from .._survey import default_layers, lasting_targets, survey
from .._table import Target
from ..protections import has_checksums
from ..targets import stays_on_own_kernels
from . import _fingerprints
from ._crashes import has_asserted, may_be_a_crash
from ._eager import eagerly
from ._entries import Entry
from ._execution import Execution
from ._full_passes import WITNESSES
from ._header import Header
from ._inputs import Inputs
from ._layers import Choice, aliases_in
from ._listed import Listed, checked_entries
from ._options import at_most_one, check, items_of, lasting_copy, plan_of
from ._outcomes import Crash, Critical, Judge, Metric, unwatched
from ._plan import WHOLE, Plan, Shard
from ._recording import Reads, Recording
from ._results import Results
from ._rows import Row, rows_of
from ._scope import scope_of
from ._shards import checked_shard, shard_path, torchrun_shard
from ._statistics import open_fraction
from ._store import Store
from ._trials import DrawnTrials
from ._ways import Ways

_PICKLE_VERSION = 2
_MOST_IN_A_BATCH = 1 << 16
# These are among the fingerprints.
_MODEL, _CRITICAL, _METRIC = "model_definition", "critical_definition", "metric_definition"
_ASSERTED_IN_A_CHECK = (
    "Campaign: an assertion failed on the GPU while batches were being checked beside NaN and huge "
    "values. Pass batch_size=1, in a new process, or run on the CPU."
)


class Replay(NamedTuple):
    """A trial that `Campaign.replay` has run alone.

    With `per="dataset"`, the outputs are for the first input that had the row's outcome.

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


def _draws(plan: Plan, row: Row) -> bool:
    """Whether the row is one of the plan's trials."""
    if row.number >= sum(plan.samples):
        return False
    trials, span = plan.trial_of(row.number)
    image = trials.images(span)[0] if plan.per == "image" else None
    return (image, *trials.described(span)) == (row.image, row.faults)


def _require_no_drawing(options: dict[str, Any]) -> None:
    defaults = Campaign.__init__.__kwdefaults__ or {}
    for name, value in options.items():
        is_default = type(value) is type(defaults[name]) and value == defaults[name]
        at_most_one(faults=True, **{name: name != "confidence" and not is_default})


def _require_no_sums(sites: Any, entries: list[Entry] | None) -> None:
    for site in [f.site for e in entries for f in e] if entries else items_of("sites", sites):
        if check.choice("a site in sites", site, SITES) in SITES[Site.ACCUMULATOR :]:
            expected = f"True, since the site {site!r} lies inside a sum,"
            raise ValueError(check.complaint("instrumented", False, expected))


def _require_fitting_value(plan: Plan) -> None:
    for trials in plan.trials if plan.value is not None else ():
        assert isinstance(trials, DrawnTrials)
        for row in trials.one_in_each_layer():
            places: Any = plan.all_targets[row["target"]].places
            places.check("Campaign", fault_of(plan.all_targets, row))


def _make_contiguous(model: nn.Module) -> None:
    """Fixes the layout, since PyTorch's own layers round differently in different layouts."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.layout == torch.strided and tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.contiguous_format)


class Campaign(RestoredFromValues):
    """Faults drawn at random or taken from a list, and what each does to the model's output.

    A trial's outcome is that of `instrument(model)` on one image under `inject`. The model is
    copied, and runs on its own device.

    Args:
        model: in eval mode. It may be quantized, instrumented or protected.
        inputs: a tensor `[images, ...]` on any device, a tuple or dict of those, or a `Dataset` of
            inputs or of `(input, label)` pairs.
        sites: one or more of a `Fault`'s sites. Each is sampled apart from the others.
        faults: the trials to run, in place of drawn ones. Each is a `Fault`, or a list of some that
            strike together, and meets every input.
        samples: trials a site. By default, as many as `margin` (0.01) and `confidence` call for.
        per: "image" runs each trial on one input, and "dataset" holds its faults across them all.
        labels: each input's class, to report accuracy, or whatever `metric` takes.
        seed: decides which faults are drawn, on any device and at any batch size.
        margin: how far a rate may lie from the truth. It sets the number of trials.
        confidence: that of the margin, and of the rates' intervals.
        exhaustive: run every possible fault on every input.
        bit_error_rate: give each trial every possible fault with this probability, not just one.
        layers: names or classes of the modules to strike. By default, every layer that multiplies
            by weights. A module that holds such layers stands for them.
        bits: strike only these bits, counted from the least significant, 0.
        bits_per_fault: how many distinct bits of its value a fault takes.
        adjacent: those bits are neighbours.
        kind: "flip", "stuck_at_0", "stuck_at_1", "random" or "value", as in `Fault`.
        value: what replaces the struck value, in place of a change to its bits.
        forward_fn: `forward_fn(model, batch)` gives the output. The default is `model(batch)`, with
            a tuple or a dict unpacked.
        critical: `critical(outputs, clean_outputs)` gives a bool for each row of a batch. By
            default, a trial is critical if its top class changes, or any item of an integer output.
        metric: `metric(outputs, labels)` gives a number for each row of a batch.
        class_dim: the output's dimension of scores. The default is 1, but a float output of three
            dimensions needs it said.
        instrumented: with False, the model keeps its own kernels, and every pass is padded to
            `batch_size`, which can then change an outcome. No site inside a sum is allowed.
        shard: `(i, n)` runs the i-th of n parts. Under torchrun, the default is the rank's.
        batch_size: the most trials to run together. It changes the speed, and no outcome.
        shortcuts: compute again only what a fault has reached, where that is quicker. With False,
            each trial takes a whole pass of the model. The outcomes are the same.
        progress: show a progress bar.

    Example:
        >>> layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 10)
        >>> model, images = torch.nn.Sequential(*layers).eval(), torch.randn(5, 3, 4, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=50, progress=False)
        >>> campaign.run().rates()["weight"].trials
        50
    """

    _plan: Plan
    _earlier: migrations.EarlierCampaign

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        sites: str | Iterable[str] | None = None,
        faults: Iterable[Fault | Iterable[Fault]] | None = None,
        samples: int | None = None,
        per: str = "image",
        labels: Any = None,
        seed: int = 0,
        margin: float | None = None,
        confidence: float = 0.95,
        exhaustive: bool = False,
        bit_error_rate: float | None = None,
        layers: str | type | Iterable[str | type] | None = None,
        bits: int | Iterable[int] | None = None,
        bits_per_fault: int = 1,
        adjacent: bool = False,
        kind: str = "flip",
        value: float | None = None,
        forward_fn: ForwardFn | None = None,
        critical: Critical | None = None,
        metric: Metric | None = None,
        class_dim: int | None = None,
        instrumented: bool = True,
        shard: Shard | None = None,
        batch_size: int | None = None,
        shortcuts: bool = True,
        progress: bool = True,
    ) -> None:
        functions = {"forward_fn": forward_fn, "critical": critical, "metric": metric}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(check.complaint(name, function, "a function or None"))
        drawing: dict[str, Any] = {
            "sites": lasting_copy(sites),
            "samples": samples,
            "seed": seed,
            "margin": margin,
            "confidence": confidence,
            "exhaustive": exhaustive,
            "bit_error_rate": bit_error_rate,
            "bits": lasting_copy(bits),
            "bits_per_fault": bits_per_fault,
            "adjacent": adjacent,
            "kind": kind,
            "value": value,
        }
        if batch_size is not None:
            batch_size = check.count("batch_size", batch_size, _MOST_IN_A_BATCH)
        self._options: dict[str, Any] = {
            **drawing,
            **functions,
            "faults": None if faults is None else checked_entries(faults),
            "per": check.choice("per", per, ("image", "dataset")),
            "layers": lasting_copy(layers),
            "class_dim": class_dim,
            "instrumented": check.flag("instrumented", instrumented),
            "shard": checked_shard(shard),
            "batch_size": batch_size,
            "shortcuts": check.flag("shortcuts", shortcuts),
            "progress": check.flag("progress", progress),
        }
        if faults is not None:
            _require_no_drawing(drawing | {"layers": layers})
        elif sites is None:
            raise TypeError(check.complaint("sites", None, f"one or more of {SITES}, or faults=,"))
        if not instrumented:
            _require_no_sums(self._options["sites"], self._options["faults"])
        models.require_eval(check, model)
        self._inputs = Inputs(inputs, labels, any_labels=metric is not None)
        with torch.inference_mode(False):
            if instrumented:
                self._model = instrumented_copy(check, model, stays_on_own_kernels)
            else:
                self._model = models.copy_of(model)
                unfuse(self._model)
            _make_contiguous(self._model)
        self._subject = Subject(self._model, forward_fn, bool(instrumented))
        self._device = models.device_of(self._model, self._inputs.device)
        if self._device.type == "meta":
            raise ValueError(check.complaint("the model's device", "meta", "one that holds values"))
        is_cast = torch.is_autocast_enabled(self._device.type)
        self._autocast = torch.get_autocast_dtype(self._device.type) if is_cast else None
        with self._settings():
            self._make_plan(drawing)
            self._make_judge(needs_accuracy=labels is not None and metric is None)
            self._definitions = self._definitions_to_check()
            self._make_execution(self._plan)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments, from which the campaign is made again."""
        data = {"inputs": self._inputs.given, "labels": self._inputs.given_labels}
        arguments = self._options | data | {"model": self._model}
        return {"version": _PICKLE_VERSION, "arguments": arguments, "autocast": self._autocast}

    def _restore(self, state: dict[str, Any]) -> None:
        state = migrations.campaign_pickle(state)
        require_version("Campaign", state.get("version"), _PICKLE_VERSION)
        arguments, autocast = state["arguments"], state["autocast"]
        device = models.device_of(arguments["model"], torch.device("cpu"))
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
        shard = checked_shard(shard) or self._options["shard"]
        shown = self._options["progress"] if progress is None else check.flag("progress", progress)
        if shard is None and (shard := torchrun_shard()):
            file, shown = file and shard_path(file, shard), shown and shard[0] == 0
        with self._settings(), contextlib.ExitStack() as stack:
            header = self._header(shard or WHOLE)
            for definition in self._definitions.values():
                stack.callback(definition.forgive_changes)
            in_version_of = functools.partial(self._earlier.header, header)
            store = stack.enter_context(Store.writing("Campaign", file, header, in_version_of))
            # A file of an earlier version has faults of its own.
            self._latest_plan = plan = in_version_of(store.header).plan
            # A traced graph holds the globals of its time.
            is_stale = header.fingerprints[_MODEL] != self._made_for
            if store.missing() and (is_stale or self._execution.plan != plan):
                self._make_execution(plan)
            total = store.header.total
            with tqdm(total=total, initial=store.rows, unit="trial", disable=not shown) as bar:
                for gap in store.missing():
                    for trials, span, _ in store.header.spans_of(gap):
                        self._execution.fill(store, trials, span, bar.update)
        return Results._of(store)

    def replay(self, row: Row | int) -> Replay:
        """Runs one trial alone, by a whole pass for each of its inputs.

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
            plan = self._plan
            with contextlib.suppress(ValueError):  # These options may be new.
                plan = plan if _draws(plan, row) else self._earlier.plan()
        if not 0 <= number < (total := sum(plan.samples)):
            raise IndexError(check.complaint("row", number, f"a number from 0 to {total - 1}"))
        if isinstance(row, Row) and not _draws(plan, row):
            raise ValueError(f"Campaign: row {number} is from a campaign with other faults")
        trials, span = plan.trial_of(number)
        with self._settings():
            stored, output, clean = self._execution_of(plan, self._execution.ways).alone(
                trials, span
            )
        flags = self._judge.has_accuracy, has_checksums(self._model)
        [again] = rows_of(plan, trials, span, stored, *flags)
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

    def _image(self, number: int = 0) -> Any:
        return self._inputs.read([number], self._device).images

    def _survey(self, named: set[nn.Module]) -> tuple[list[Target], list[Target]]:
        """Lists the layers' calls that any input makes, and those that the first makes."""
        try:
            targets = first = survey(self._subject, self._image(), named=named)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            problem = f"have shape {self._inputs.shapes}, and the model refuses inputs[:1]: {error}"
            raise ValueError(f"Campaign: inputs {problem}") from error
        with Reads() as reads:
            self._clean = self._subject(self._image())
        if reads.has_seen_values and Recording(self._subject, self._image()).reads_values:
            # Other inputs may take other branches.
            others = map(self._image, range(1, len(self._inputs)))
            targets = survey(self._subject, self._image(), others, named)
        if not targets:
            raise ValueError("Campaign: the model calls no layer that takes faults")
        return targets, first

    def _make_plan(self, drawing: dict[str, Any]) -> None:
        model, options = self._model, self._options
        size: dict[str, Any] = {"images": len(self._inputs), "per": options["per"]}
        self._listed = options["faults"] and Listed(model, options["faults"])
        choice = Choice(model, options["layers"], default_layers(self._subject))
        targets, first = self._survey(self._listed.layers if self._listed else choice.others)
        confidence = open_fraction(check, "confidence", options["confidence"])
        listed = self._listed and self._listed.plan(targets, confidence=confidence, **size)

        def plan_for(calls: list[Target], **others: Any) -> Plan:
            return listed or plan_of(calls, choose=choice.of, **size, **drawing, **others)

        lasting_of = functools.partial(lasting_targets, model)
        plan = plan_for(targets, aliases=aliases_in(model), lasting_of=lasting_of)
        _require_fitting_value(plan)
        self._plan = self._latest_plan = plan
        self._earlier = migrations.EarlierCampaign(model, first, plan_for, self._fingerprints_of)

    def _gives_a_list_of_images(self) -> bool:
        """Whether the output has an item for each image, as a detector's has."""
        if not isinstance(self._clean, list) or len(self._clean) != 1:
            return False
        try:
            return len(self._subject(joined([self._image()] * 2))) == 2
        except Exception as error:
            if not may_be_a_crash(error, self._device):
                raise
            return False

    def _make_judge(self, needs_accuracy: bool) -> None:
        self._judge = Judge(
            self._clean,
            self._device,
            **{name: self._options[name] for name in ("critical", "metric", "class_dim")},
            is_a_list_of_images=self._gives_a_list_of_images(),
            extreme_labels=self._inputs.extreme_labels,
            needs_accuracy=needs_accuracy,
        )
        if self._judge.has_metric:
            self._measure_first()

    def _measure_first(self) -> None:
        self._judge.measured(self._clean, self._inputs.read([0], self._device).labels, [0])

    def _definitions_to_check(self) -> dict[str, _fingerprints.Definition]:
        clean, image, caller = self._clean, self._image(), self._subject.forward_fn
        define = functools.partial(_fingerprints.Definition, device=self._device, is_a_copy=False)
        subject, critical, metric = (
            self._subject,
            self._options["critical"],
            self._options["metric"],
        )
        found = {
            _MODEL: define(
                self._model,
                lambda: subject(copy_of(image)),
                is_a_copy=caller is None,
                caller=caller,
            )
        }
        if critical is not None:
            found[_CRITICAL] = define(critical, lambda: critical(copy_of(clean), copy_of(clean)))
        if metric is not None:
            found[_METRIC] = define(metric, self._measure_first)
        return found

    def _execution_of(self, plan: Plan, ways: Ways) -> Execution:
        return Execution(plan, ways, self._inputs, self._judge, self._listed, self._device)

    def _make_execution(self, plan: Plan) -> None:
        is_single = self._listed.has_single_values if self._listed else plan.bit_error_rate is None
        can_batch = self._inputs.has_one_shape
        try:
            ways = Ways(
                self._subject,
                plan,
                list(map(self._image, range(min(len(self._inputs), WITNESSES)))),
                batch_size=self._options["batch_size"] if can_batch else 1,
                shortcuts=self._options["shortcuts"] and is_single and can_batch,
            )
        except Exception as error:
            if has_asserted(self._device):
                raise RuntimeError(_ASSERTED_IN_A_CHECK) from error
            raise
        self._execution = self._execution_of(plan, ways)
        self._made_for = self._definitions[_MODEL].digest()

    def _fingerprints_of(self, model: nn.Module) -> dict[str, str]:
        return _fingerprints.of_model(replace(self._subject, model=model), self._image())

    def _header(self, shard: Shard) -> Header:
        found: dict[str, str | None] = {"labels": None, "critical": None}
        found |= self._fingerprints_of(self._model)
        found |= self._inputs.fingerprints(self._device) | {_METRIC: None}
        if (critical := self._options["critical"]) is not None:
            found["critical"] = _fingerprints.of_critical(critical, self._clean, self._device)
        found |= {name: definition.digest() for name, definition in self._definitions.items()}
        return Header(
            found,
            has_checksums(self._model),
            self._plan,
            shard,
            self._judge.class_dim,
            scope_of(self._model, self._plan),
            has_accuracy=self._judge.has_accuracy,
            fixed_batch=self._execution.ways.subject.fixed_batch,
        )
