"""Runs many calls with their gradients in one mode of one framework, compiling them together."""

from typing import NamedTuple

import card
import numpy as np
import pytest
from frameworks import tensor
from installed import jax, tf, torch

from isolayer.backends.registry import find_backend
from isolayer.conformance.workers.drivers.base import as_outputs

MODES = [
    "torch-eager",
    pytest.param("torch-aot_eager", marks=pytest.mark.slow),
    pytest.param("torch-inductor", marks=pytest.mark.slow),
    pytest.param("jax-eager", marks=pytest.mark.slow),
    "jax-jit",
    "tensorflow-eager",
    "tensorflow-unknown_sizes",
    pytest.param("tensorflow-xla", marks=pytest.mark.promises),
]


class Result(NamedTuple):
    outputs: list
    gradients: list  # of the sum of the float outputs, for each float input


def run_all(mode, calls):
    """`calls` has a model and its NumPy inputs by name. Gives a Result by name."""
    backend, _, manner = mode.partition("-")
    models = {name: model for name, (model, _) in calls.items()}
    inputs = {name: [tensor(backend, x) for x in given] for name, (_, given) in calls.items()}
    run = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow}[backend]
    to_numpy = find_backend(backend).runtime.to_numpy
    return {
        name: Result(*([None if x is None else np.array(to_numpy(x)) for x in xs] for xs in found))
        for name, found in run(manner, models, inputs).items()
    }


def _torch(manner, models, inputs):
    device = card.torch_device()
    models = {name: model.to(device) for name, model in models.items()}
    inputs = {name: [x.to(device) for x in given] for name, given in inputs.items()}

    def forward(inputs):
        return {name: as_outputs(model(*inputs[name])) for name, model in models.items()}

    varied = {
        k: [x.requires_grad_() for x in v if x.is_floating_point()] for k, v in inputs.items()
    }
    torch.compiler.reset()
    if manner != "eager":
        forward = torch.compile(forward, fullgraph=True, backend=manner)
    outputs = forward(inputs)
    torch.autograd.backward([y.sum() for ys in outputs.values() for y in ys if y.requires_grad])
    return {name: (outputs[name], [x.grad for x in varied[name]]) for name in models}


def _jax(manner, models, inputs):
    def is_float(x):
        return jax.numpy.issubdtype(x.dtype, np.floating)

    def one(model, given):
        def total(*floats):
            rest = iter(floats)
            outputs = as_outputs(model(*(next(rest) if is_float(x) else x for x in given)))
            return sum(y.sum() for y in outputs if is_float(y)) + 0.0, outputs

        floats = [x for x in given if is_float(x)]
        return jax.grad(lambda floats: total(*floats), has_aux=True)(floats)[::-1]

    def run(models, inputs):
        return {name: one(model, inputs[name]) for name, model in models.items()}

    return (run if manner == "eager" else jax.jit(run))(models, inputs)


def _tensorflow(manner, models, inputs):
    def one(model, given):
        floats = [x for x in given if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = as_outputs(model(*given))
        targets = [y for y in outputs if y.dtype.is_floating]
        return outputs, tape.gradient(targets, floats) if targets else [None] * len(floats)

    def run(inputs):
        return {name: one(model, inputs[name]) for name, model in models.items()}

    if manner == "unknown_sizes":
        unknown = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.ndim, x.dtype), inputs)
        run = tf.function(run, input_signature=[unknown], autograph=False)
    elif manner == "xla":
        run = tf.function(run, jit_compile=True, autograph=False)
    return run(inputs)
