"""The frameworks, for tests that must also be collected where one of them is missing.

`from installed import torch` gives the module, or a stand-in that skips the test that touches it.
"""

import importlib
import importlib.util
import os
from importlib.machinery import PathFinder

import pytest

_MODULES = {
    "eqx": "equinox",
    "jax": "jax",
    "jnp": "jax.numpy",
    "nn": "torch.nn",
    "onnxruntime": "onnxruntime",
    "optax": "optax",
    "tf": "tensorflow",
    "torch": "torch",
}
FRAMEWORKS = ["torch", "jax", "tensorflow"]
OPTIONAL = (*FRAMEWORKS, "keras", "flax", "equinox", "optax", "onnxruntime")
# TEST_WITHOUT="jax tensorflow" hides those from the tests, as if they were not installed.
if _HIDDEN := os.environ.get("TEST_WITHOUT", "").split():

    def _find_unless_hidden(name, *details, real=PathFinder.find_spec):
        return None if name in _HIDDEN else real(name, *details)

    PathFinder.find_spec = staticmethod(_find_unless_hidden)

MISSING = {package for package in OPTIONAL if importlib.util.find_spec(package) is None}


def needs(*packages):
    for package in MISSING.intersection(packages):
        pytest.skip(f"{package} is not installed")


def needs_a_framework():
    if MISSING.issuperset(FRAMEWORKS):
        pytest.skip("no framework is installed")


class _Missing:
    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest and pickle look for their own marks
            raise AttributeError(name)
        needs(self._package)


def __getattr__(name):
    if name not in _MODULES:
        raise AttributeError(name)
    package = _MODULES[name].partition(".")[0]
    return _Missing(package) if package in MISSING else importlib.import_module(_MODULES[name])
