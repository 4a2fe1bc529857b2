"""Every ready-made layer and a user's own, each with the shape of one sample.

A new layer needs no entry here: `_add_the_rest` takes the instance in its docstring's example.
"""

import contextlib
import doctest
import inspect

import numpy as np

from isolayer import layers
from isolayer.backends import load, lower, native, state
from isolayer.spec import (
    Buffer,
    Layer,
    SpecError,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)
from isolayer.spec.structure import first_paths


class Gate(Layer):
    """A user's layer: a mask, a float buffer that it assigns, an int one, a constant and noise."""

    n: int = static()
    mask: Buffer = buffer("n n", dtype=bool, default=init.bernoulli(0.7))
    weight: Trainable = trainable("n n", default=init.glorot, mask="mask")
    level: Buffer = buffer("", default=0.5)
    order: Buffer = buffer("n", dtype=int, default=[2, 0, 3, 1])

    @shaped("... n")
    def forward(self, x):
        if self.training:
            self.level.assign(0.5 * self.level + ops.sum(x * x) / 64)
            x = x + ops.random.normal(x.shape, std=0.1)
        gate = ops.sigmoid(x @ self.weight + np.linspace(0, 1, self.n))
        return ops.where(x > 0, ops.log1p(x), self.level * x) * gate[..., self.order]


SEQUENCE, IMAGE = (6, 4), (3, 2, 4)
SPECS = {
    "Dense": (layers.Dense(4, 3, "tanh"), SEQUENCE),
    "MaskedDense": (layers.MaskedDense(4, 3, init.bernoulli(0.5), "gelu"), SEQUENCE),
    "SparseLinear": (layers.SparseLinear(4, 5, 6, "tanh"), SEQUENCE),
    "TopK": (layers.TopK(k=5), SEQUENCE),
    "Sequential": (layers.Sequential([layers.Dense(4, 2), ops.tanh]), SEQUENCE),
    "Conv": (layers.Conv(4, 2, 2, padding="same"), IMAGE),
    "MaxPool": (layers.MaxPool(2, stride=1), IMAGE),
    "AvgPool": (layers.AvgPool(2, padding="same"), IMAGE),
    "Flatten": (layers.Flatten(), IMAGE),
    "Embedding": (layers.Embedding(3, 2), SEQUENCE),
    "LayerNorm": (layers.LayerNorm(4), SEQUENCE),
    "RMSNorm": (layers.RMSNorm(4), SEQUENCE),
    "GroupNorm": (layers.GroupNorm(2, 4), IMAGE),
    "BatchNorm": (layers.BatchNorm(4), IMAGE),
    "Dropout": (layers.Dropout(0.25), SEQUENCE),
    "MultiHeadAttention": (layers.MultiHeadAttention(4, 2, causal=True), SEQUENCE),
    "GRU": (layers.GRU(12, 3), (2, 12)),
    "LSTM": (layers.LSTM(12, 3, reverse=True), (2, 12)),
    "Residual": (layers.Residual(layers.Dense(4, 4, "silu")), SEQUENCE),
    "MLP": (layers.MLP([4, 5, 2], "tanh"), SEQUENCE),
    "Gate": (Gate(4), SEQUENCE),
}
SMALL = {"hidden": (4,)}
# Each takes other arguments than one batch, or gives more than one result.
HARD = {
    "NearestNeighbors": layers.NearestNeighbors(2),
    "SparseAutoencoder": layers.SparseAutoencoder(4, 6, 2, dead_after=1),
    "SplineFlow": layers.SplineFlow(2, 1, depth=2, bins=3, **SMALL),
    "MaskedAutoregressiveFlow": layers.MaskedAutoregressiveFlow(2, depth=2, **SMALL),
    "Flow": layers.Flow(
        layers.Chain(
            [
                layers.ShiftBounds(2, [-4, -3], [4, 5]),
                layers.SplineCoupling(2, bins=3, periodic=True, **SMALL),
            ]
        ),
        layers.Uniform(2),
    ),
    "FlowEnsemble": layers.FlowEnsemble(
        [
            layers.Flow(layers.Scale(0.5), layers.Joint([layers.Beta(1), layers.SymmetricBeta(1)])),
            layers.Flow(layers.Reverse(), layers.StudentT(2)),
        ]
    ),
    "Chain": layers.Chain(
        [
            layers.InverseSoftplus(4, [1], 2.0),
            layers.Dequantizer(4, [0]),
            layers.ColorTransform(4, 2, [3, 2, 1]),
            layers.StandardScaler(4),
            layers.Shuffle(4),
            layers.Scale(-0.5),
            layers.AffineCoupling(4, 1, **SMALL),
        ]
    ),
}


def example_of(cls):
    """The first spec that a layer's docstring lowers and that holds such a layer."""
    lowered = []

    def recording(spec, *arguments, **options):
        lowered.append(spec)
        return lower(spec, *arguments, **options)

    scope = {"np": np}
    exec("from isolayer import *", scope)
    scope["lower"] = recording
    for example in doctest.DocTestParser().get_examples(inspect.cleandoc(cls.__doc__ or "")):
        exec(example.source, scope)
        for spec in lowered:
            if cls in map(type, first_paths(spec)):
                return spec
    raise LookupError(f"{cls.__name__} needs a docstring with a `>>> lower(...)` example.")


def sample_shape(spec):
    """SEQUENCE or IMAGE, if the spec takes a batch of those and gives one array; or else None."""
    model = lower(spec, "numpy")
    for shape in (SEQUENCE, IMAGE) if callable(getattr(spec, "forward", None)) else ():
        with contextlib.suppress(SpecError):
            y = model(np.full((5, *shape), 0.5))
            if isinstance(y, np.ndarray) and y.ndim > 1 and len(y) == 5:
                return shape
    return None


def _add_the_rest():
    listed = [*HARD.values(), *(spec for spec, _ in SPECS.values())]
    covered = {type(layer).__name__ for spec in listed for layer in first_paths(spec)}
    for name in sorted({*layers.__all__} - covered):
        spec = example_of(getattr(layers, name))
        if shape := sample_shape(spec):
            SPECS[name] = spec, shape
        else:
            HARD[name] = spec


_add_the_rest()
CHECKED = {
    **HARD,
    **{name: spec for name, (spec, _) in SPECS.items()},
    "Conv, transposed": layers.Conv(2, 4, (3,), 2, "same", groups=2, transposed=True),
    "Embedding, with padding": layers.Embedding(3, 2, padding_idx=1),
    "MultiHeadAttention, with dropout": layers.MultiHeadAttention(2, 2, dropout=0.25),
    "MultiHeadAttention, with a cache": layers.MultiHeadAttention(
        4, 2, causal=True, key_heads=1, rotary=10, cache_slots=5, cache_batch=2
    ),
}
HOST = "inside a hand-written model"


def model_of(name, backend, **options):
    """With no field left at a plain 0 or 1, which could hide its absence."""
    if name == "Gate":
        model = native(Gate, backend)(4, **options)
    else:
        model = lower(SPECS[name][0], backend, **options)
    rng = np.random.default_rng(options.get("seed", 0))
    floats = {path: x for path, x in state(model).items() if x.dtype.kind not in "bi"}
    shifted = {path: x + rng.uniform(0, 0.25, x.shape) for path, x in floats.items()}
    return load(model, state(model) | shifted)


def input_of(name, batch=3, seed=0):
    shape, rng = (batch, *SPECS.get(name, (None, SEQUENCE))[1]), np.random.default_rng(seed)
    return rng.integers(0, 3, shape) if name == "Embedding" else rng.normal(size=shape).astype("f4")
