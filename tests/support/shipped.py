"""The demo's classifier and a spline flow, with weights that are far from the identity."""

import numpy as np
from models import classifier

from isolayer.backends import load, lower, state
from isolayer.layers import SplineFlow

RNG = np.random.default_rng(0)
# A spec, the method to ship, and its input.
SHIPPED = {
    "Classifier": (classifier, "forward", RNG.random((7, 64), np.float32)),
    "Flow": (SplineFlow(2), "log_prob", 2 * RNG.standard_normal((7, 2), np.float32)),
}


def values_of(name):
    rng, found = np.random.default_rng(0), state(lower(SHIPPED[name][0], "numpy"))
    floats = {k: x + rng.normal(0, 0.02, x.shape) for k, x in found.items() if x.dtype.kind == "f"}
    return found | {path: np.float32(x) for path, x in floats.items()}


def model_of(name, backend):
    return load(lower(SHIPPED[name][0], backend), values_of(name))


def expected_of(name):
    _, method, x = SHIPPED[name]
    return getattr(model_of(name, "numpy"), method)(x)
