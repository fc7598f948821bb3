"""Folders for NVBitFI, which injects faults into the instructions of a whole program."""

from ._folder import write_nvbitfi_app

__all__ = ["write_nvbitfi_app"]
