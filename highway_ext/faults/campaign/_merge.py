"""merge."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ..._core.arguments import Checks
from .._files import PathLike, path_of
from ._header import Header
from ._plan import WHOLE
from ._results import Results
from ._shards import shard_paths
from ._store import Store

_check = Checks("merge")


class _Part(NamedTuple):
    """One site's trials in one shard."""

    start: int  # its first row in the whole campaign
    shard: Any
    rows: range  # in the shard


def _store_of(shard: Any) -> Store:
    if isinstance(shard, Results):
        return shard._store
    return Store.reading("merge", path_of(_check, shard, "an item of shards"))


def _listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, os.PathLike)):
        path = path_of(_check, shards, "shards")
        return shard_paths(path) or [path]
    if isinstance(shards, Results):
        return [shards]
    if not isinstance(shards, Iterable):
        raise TypeError(_check.complaint("shards", shards, "a list of paths or of Results"))
    return list(shards)


def _in_order(shards: list[Any]) -> tuple[Header, list[Any]]:
    """Checks that the shards make one whole campaign. It holds few files open at a time."""
    if not shards:
        raise ValueError(_check.complaint("shards", shards, "at least one"))
    first = _store_of(shards[0])
    count = first.header.shard[1]
    known = {first.header.version: first.header}  # the first header of each version
    indices: list[int] = []
    for store in map(_store_of, shards):
        header, name = store.header, store.path or f"shards[{len(indices)}]"
        alike = known.setdefault(header.version, header)
        difference = header.difference(first.header) or header.difference(alike)
        if difference is None and header.shard[1] != count:
            difference = f"{header.shard[1]} shards, not {count}"
        if difference:
            raise ValueError(f"merge: unlike the first, {name!r} has {difference}")
        if store.rows < header.total:
            raise ValueError(
                f"merge: {name!r} holds {store.rows} of its {header.total} trials. Run shard "
                f"{header.shard} again to finish it."
            )
        indices.append(header.shard[0])
    repeated = sorted(index for index, times in Counter(indices).items() if times > 1)
    missing = sorted(set(range(count)).difference(indices))
    problems = {"repeated": repeated, "missing": missing}
    if repeated or missing:
        found = " and ".join(f"{own} are {what}" for what, own in problems.items() if own)
        raise ValueError(f"merge: of {count} shards, {found}")
    by_index = dict(zip(indices, shards, strict=True))
    return known[min(known)], [by_index[index] for index in range(count)]


def merge(shards: PathLike | Iterable[PathLike | Results], path: PathLike | None = None) -> Results:
    """Joins every shard of a campaign into the results that one process would have given.

    Args:
        shards: their files or `Results`, in any order, or the path that `Campaign.run` was given
            under torchrun.
        path: the file for the joined results. By default it is temporary.

    Returns:
        The `Results` of the whole campaign.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> merge([campaign.run(shard=(index, 2)) for index in range(2)])
        <Results of 20 trials>
    """
    file = None if path is None else path_of(_check, path)
    header, ordered = _in_order(_listed(shards))
    parts = []
    for index, shard in enumerate(ordered):
        first = 0
        for trials, span in header.plan.spans((index, len(ordered))):
            rows = range(first, first + len(span))
            parts.append(_Part(start=trials.first_row + span.start, shard=shard, rows=rows))
            first += len(span)
    with Store.writing("merge", file, replace(header, shard=WHOLE)) as merged:
        for start, shard, rows in sorted(parts, key=lambda part: part.start):
            for gap in merged.missing():  # An earlier merge may have written some.
                if left := rows[max(gap.start - start, 0) : max(gap.stop - start, 0)]:
                    for piece in _store_of(shard).read(left):
                        merged.append(piece)
    return Results._of(merged)
