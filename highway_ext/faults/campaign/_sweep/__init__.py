"""Runs thousands of single faults through a traced model together, each only where it has spread.

Read `versions.py` first, for what flows along the graph, and then `runner.py`.
"""

from .graph import Unsuited
from .runner import Sweep

__all__ = ["Sweep", "Unsuited"]
