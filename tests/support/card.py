"""The GPU that `make gpu` tests. In a rehearsal the CPU stands for it."""

import functools

from isolayer.conformance.workers.drivers import find_driver

MODE = None  # "real" or "rehearsal", from --gpu


def torch_device():
    return "cuda" if MODE == "real" else "cpu"


@functools.cache
def prepare(backend):
    """Turns TF32 off, and makes sure that no test passes on the CPU by mistake."""
    gpus = find_driver(backend).prepare()
    assert bool(gpus) == (MODE == "real"), f"{backend} sees these GPUs: {gpus}"
