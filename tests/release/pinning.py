"""Writes the fixtures that pin a release, with whichever isolayer is imported.

    python -m tests.release.pinning tests/fixtures/release_0_2

It needs every framework. The folder must hold only the release's specs, in a file of the folder's
own name: start from a copy of the last release's, and add to `CASES` whatever is new. The tests
find the folder by themselves, and say which names its specs fail to reach.
"""

import argparse
import importlib
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import isolayer.cli
import isolayer.layers
from isolayer.backends import lower, native, wrap
from isolayer.spec import init, ops
from isolayer.spec.errors import Line

from . import measuring, surface
from .measuring import FRAMEWORKS, MODES, prefixed


def _case(name, shape, modes=("evaluation",), dtype="float32", needs_float64=False, kernel=None):
    return {
        "spec": f"{name}_net",
        "class": f"{name.title().replace('_', '')}Net",
        "shape": shape,
        "modes": modes,
        "dtype": dtype,
        "needs_float64": needs_float64,
        "kernel": kernel,
    }


def _kernel_case(name, shape, kernels="require", passes=("forward", "backward")):
    return _case(name, shape, kernel={"name": name, "kernels": kernels, "passes": passes})


CASES = [
    _case("stateful", (4, 3), modes=tuple(MODES)),
    _case("windowed", (1, 4, 4, 2)),
    _case("ordered", (3, 5)),
    _case("assorted", (2, 3, 4)),
    _case("drawn", (4, 3), modes=tuple(MODES)),
    _case("narrow", (2, 4), dtype="float16"),
    _case("precise", (3,), needs_float64=True),
    # The first's gradient is a mask that its forward pass gives, and the second gives indices.
    _kernel_case("keep_top_k", (2, 5), passes=("forward",)),
    _kernel_case("nearest_indices", (5, 3), passes=("forward",)),
    _kernel_case("top_k_product", (2, 16)),
    _kernel_case("spline", (3, 9)),
    _kernel_case("masked_product", (2, 3), kernels="interpret"),
]
# What each wrapper is made from, when it is made from a built class.
_BELOW = {"nnx": "jax", "keras": "tensorflow"}


class _RelativePickler(pickle.Pickler):
    """Writes what `pickle.dump` does, but names source files as from an entry of `sys.path`."""

    def reducer_override(self, value):
        if not isinstance(value, Line):
            return NotImplemented
        file = Path(value.file)
        root = Path(isolayer.layers.__file__).parents[2]
        name = file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name
        return Line(name, value.number).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _dump(value, path):
    with path.open("wb") as file:
        _RelativePickler(file).dump(value)


def _input(shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def _agreed(results, dtype="float32"):
    """The first of them. A number on which the backends disagree is not worth pinning."""
    first, *others = results
    for other in others:
        measuring.assert_same(other, first, dtype)
    return first


def _case_numbers(case, specs, built):
    x = _input(case["shape"], case["dtype"])
    numbers = {"x": x}
    for mode in case["modes"]:
        results = []
        for backend in FRAMEWORKS:
            with measuring.with_float64(backend, case):
                model = measuring.built_model(built[backend], case, "off")
                results.append(measuring.step(backend, model, x, MODES[mode]))
        found = _agreed(results, case["dtype"])
        reference = lower(getattr(specs, case["spec"]), "numpy", seed=1, random="portable")
        outputs = dict(enumerate(measuring.as_tuple(reference(x, training=MODES[mode]))))
        own = {int(at): y for at, y in measuring.under("output", found).items()}
        measuring.assert_same(own, outputs, case["dtype"])
        numbers |= prefixed(mode, found)
    return prefixed(case["class"], numbers)


def _stateful_models(backend, specs, built):
    """The same model, made in each way."""
    options = {"seed": 2, "random": "portable"}
    models = {
        "lower": lower(specs.stateful_net, backend, **options),
        "native": native(specs.Stateful, backend)(specs.stateful_net.n, **options),
    }
    if backend != "numpy":
        model = built[_BELOW.get(backend, backend)].StatefulNet(**options)
        models["built"] = wrap(model, backend) if backend in _BELOW else model
    return models


def _trained(backend, model, x):
    """One call moves its buffers and its stream away from where a new model has them."""
    return measuring.called(backend, model, 2 * x + 1, training=True)[1]


def _write_stored_models(folder, specs, built):
    import tensorflow as tf
    import torch

    x, results = _input((4, 3)), []
    pickles = folder / "pickles"
    pickles.mkdir()
    for backend in ("numpy", *FRAMEWORKS, *_BELOW):
        for way, new in _stateful_models(backend, specs, built).items():
            model = _trained(backend, new, x)
            _dump(model, pickles / f"{backend}_{way}.pickle")
            if (backend, way) == ("torch", "lower"):
                torch.save(model.state_dict(), folder / "state_dict.pt")
            if (backend, way) == ("tensorflow", "lower"):
                tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
            results.append(measuring.behaviour(backend, model, x))
    # With the framework's own generator a model holds other things, or nothing, as its stream.
    for backend in FRAMEWORKS:
        _dump(lower(specs.stateful_net, backend), pickles / f"{backend}_defaults.pickle")
    _dump(specs.stateful_net, pickles / "spec.pickle")
    _dump(_referable(), pickles / "references.pickle")
    new = measuring.behaviour("numpy", lower(specs.stateful_net, "numpy", random="portable"), x)
    return {"stored/x": x, **prefixed("trained", _agreed(results)), **prefixed("new", new)}


def _referable():
    """What any other pickled spec may name. A pickle finds these by their defining modules."""
    return {
        module.__name__: {
            name: thing for name in module.__all__ if callable(thing := getattr(module, name))
        }
        for module in (isolayer.layers, ops, ops.random, init)
    }


def _write_json(value, path):
    path.write_text(json.dumps(value, indent=1) + "\n")


def pin(folder):
    spec_file = folder / f"{folder.name}.py"
    if [path for path in folder.glob("*") if path.name != "__pycache__"] != [spec_file]:
        sys.exit(f"{folder} must hold {spec_file.name} alone. A release is pinned only once.")
    if status := isolayer.cli.main(["build", str(spec_file)]):
        sys.exit(status)
    sys.path.insert(0, str(folder))
    specs = importlib.import_module(folder.name)
    built = {name: importlib.import_module(f"{folder.name}_{name}") for name in FRAMEWORKS}
    numbers = _write_stored_models(folder, specs, built)
    for case in CASES:
        numbers |= _case_numbers(case, specs, built)
    dense = {name: np.array(array, order="C") for name, array in numbers.items()}
    safetensors.numpy.save_file(dense, folder / "numbers.safetensors")
    _write_json(CASES, folder / "cases.json")
    names = {module: surface.names_of(module) for module in surface.MODULES}
    _write_json({**names, "commands": surface.commands()}, folder / "surface.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    print(f"pinning the isolayer in {Path(isolayer.cli.__file__).resolve().parents[1]}")
    pin(parser.parse_args().folder.absolute())
