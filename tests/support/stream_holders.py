"""Hand-written models that hold random streams, and draw nothing from them."""

import functools

import numpy as np
from frameworks import stored

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import modules


@functools.cache
def _holder_class(backend):
    iso = find_backend(backend).runtime

    class Holder(iso.Module):
        def __init__(self, setup, depth):
            if backend == "numpy":
                self._manifest = setup.adopt(self)
            else:
                super().__init__(setup)
            self._stream = setup.stream()
            if depth:
                self.inner = Holder(setup.at("inner"), depth - 1)

    return Holder


def stream_holder(backend, seed=0, random="portable", depth=1):
    """It has a stream at "", at "inner", at "inner.inner" and so on."""
    iso = find_backend(backend).runtime
    setup = (iso._Setup if backend == "numpy" else iso.Setup)(seed, "float32", "auto", random)
    return _holder_class(backend)(setup, depth)


def positions(model):
    return {
        path: stored(module, "_stream").astype(np.int64).tolist()
        for path, module in modules(model).items()
    }
