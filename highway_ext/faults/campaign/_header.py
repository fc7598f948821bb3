"""What a results file says about its campaign."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core import migrations
from ._plan import Plan, Shard
from ._records import VERSION
from ._row_types import row_type
from ._scope import Scope
from ._trials import Trials

_DIFFERENCES = {
    "weights": "another model, with other weights",
    "code": "another model, with other code or precision",
    "targets": "another model, with other layers",
    "inputs": "other inputs",
    "labels": "other labels",
    "critical": "another critical function",
    "layers": "other layers",
    "listed": "another list of faults",
    "metric_definition": "another metric, or other values that it reads",
    "lasting": "weight or bias faults that last for other calls",
    "model_definition": "another model, with other code, or other values that its code reads",
    "critical_definition": "another critical function, or other values that it reads",
}


@dataclass(frozen=True)
class Header:
    """All that decides a campaign's trials and their outcomes."""

    fingerprints: dict[str, str | None]  # by the names in _DIFFERENCES
    has_checksums: bool
    plan: Plan
    shard: Shard
    class_dim: int | None  # as in Judge
    scope: Scope | None = None  # None if the file does not say
    version: int = VERSION  # of the format in which the campaign was begun
    has_accuracy: bool = False
    fixed_batch: int | None = None  # as in Subject

    def to_json(self) -> dict[str, Any]:
        scope = self.scope and vars(self.scope)
        return vars(self) | {"plan": self.plan.to_json(), "shard": list(self.shard), "scope": scope}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Header":
        found = dict(stored)
        found.update(plan=Plan.from_json(stored["plan"]), shard=tuple(stored["shard"]))
        if stored.get("scope"):
            found["scope"] = Scope(**stored["scope"])
        return cls(**found)

    @property
    def has_metric(self) -> bool:
        return self.fingerprints["metric_definition"] is not None

    @property
    def row_type(self) -> np.dtype:
        return row_type(self.plan.per, self.has_metric)

    @property
    def images_a_trial(self) -> int:
        return self.plan.images if self.plan.per == "dataset" else 1

    @property
    def total(self) -> int:
        return sum(len(span) for _, span in self.plan.spans(self.shard))

    def spans_of(self, rows: range) -> Iterator[tuple[Trials, range, range]]:
        """Cuts some of the shard's rows by site, and gives each part's trials and its rows."""
        first = 0
        for trials, span in self.plan.spans(self.shard):
            if own := range(max(first, rows.start), min(first + len(span), rows.stop)):
                yield trials, span[own.start - first : own.stop - first], own
            first += len(span)

    def difference(self, wanted: "Header") -> str | None:
        """Names the first way in which this campaign is not the wanted one, or returns None.

        It compares only what both have stored, and ignores the shards.
        """
        headers = self.to_json(), wanted.to_json()
        own, other = (
            {
                "instrumented": h["fixed_batch"] is None,
                "batch_size": h["fixed_batch"],
                **{name: h["plan"][name] for name in ("per", "listed")},  # They decide the rest.
                **h["fingerprints"],
                **h["plan"],
                "class_dim": h["class_dim"],
            }
            for h in headers
        )
        for name in migrations.campaign_harmless_differences(*headers):
            del own[name]
        # A definition differs whenever anything else does, and says the least.
        for name in sorted(other, key=lambda name: name.endswith("definition")):
            if name in own and own[name] != other[name]:
                values = [own[name], other[name]]
                if name == "value":
                    values = [value and float.fromhex(value) for value in values]
                return _DIFFERENCES.get(name, f"{name}={values[0]!r}, not {values[1]!r}")
        return None
