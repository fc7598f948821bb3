"""Two defences against faults, for campaigns to evaluate."""

from ._checksums import add_checksums, detected, has_checksums
from ._ranges import restrict_ranges

__all__ = ["add_checksums", "detected", "has_checksums", "restrict_ranges"]
