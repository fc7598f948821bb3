"""Which shard a process runs, and where torchrun's shards keep their files."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..._core.arguments import is_integer
from ._options import check
from ._plan import Shard

MOST_SHARDS = 2**16


def checked_shard(shard: Any) -> Shard | None:
    if shard is None:
        return None
    pair = shard.tolist() if isinstance(shard, Tensor) else shard
    if not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:
        raise TypeError(check.complaint("shard", shard, "a pair (i, n)"))
    if not all(map(is_integer, pair)):
        raise TypeError(check.complaint("shard", shard, "a pair of integers"))
    if not 0 <= pair[0] < pair[1] <= MOST_SHARDS:
        expected = f"(i, n) with 0 <= i < n <= {MOST_SHARDS}"
        raise ValueError(check.complaint("shard", shard, expected))
    return int(pair[0]), int(pair[1])


def torchrun_shard() -> Shard | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    return checked_shard((int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))


def shard_path(path: str, shard: Shard) -> str:
    return f"{path}.{shard[0]}-of-{shard[1]}"


def shard_paths(path: str) -> list[str]:
    found = glob.glob(glob.escape(path) + ".*-of-*")
    return sorted(each for each in found if re.fullmatch(r"\.\d+-of-\d+", each[len(path) :]))
