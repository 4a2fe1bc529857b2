"""The folders that `pinning.py` has written."""

import functools
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.numpy

from .measuring import under

FIXTURES = Path(__file__).parents[1] / "fixtures"
# A pickled Keras layer may hold a class that was built for TensorFlow.
_PACKAGES = {"nnx": ["jax", "flax"], "keras": ["tensorflow", "keras"]}


class Release:
    def __init__(self, folder):
        self.folder, self.name = folder, folder.name
        self.cases = json.loads((folder / "cases.json").read_text())
        self.surface = json.loads((folder / "surface.json").read_text())

    def numbers(self, prefix):
        return under(prefix, self._numbers)

    @functools.cached_property
    def _numbers(self):
        return safetensors.numpy.load_file(self.folder / "numbers.safetensors")

    def specs(self):
        return self._imported(self.name)

    def built(self, backend):
        need(backend)
        return self._imported(f"{self.name}_{backend}")

    def _imported(self, name):
        with mock.patch.object(sys, "path", [str(self.folder), *sys.path]):
            return importlib.import_module(name)


def need(backend):
    for package in _PACKAGES.get(backend, [backend]):
        pytest.importorskip(package)


RELEASES = [Release(folder) for folder in sorted(FIXTURES.glob("release_*"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
