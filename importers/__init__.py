"""Turns other code into a spec. It needs PyTorch; the spec that it gives does not."""

from isolayer.importers.importer import Importer, from_torch

__all__ = ["Importer", "from_torch"]
