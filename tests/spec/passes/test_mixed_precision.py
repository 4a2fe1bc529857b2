import copy
import json
import pickle
import runpy

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run, tensor
from installed import needs, torch

from isolayer import cast, check, layers, lower, move, native, state, with_lora
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.cli import main
from isolayer.spec import Layer, SpecError, Trainable, init, ops, shaped, trainable
from isolayer.spec.tracing.tracer import trace

# 257 needs 9 bits, and 2049 needs 12: bfloat16 holds 8, and float16 11.
ODD = {"bfloat16": 257.0, "float16": 2049.0}
each_compute = pytest.mark.parametrize("compute", ODD)


@ops.kernel
def own_product(x, weight):
    return x @ weight


class Roundings(Layer):
    """Each result is its 1 x 1 argument, as rounded on the way."""

    weight: Trainable = trainable("1 1", default=init.ones)

    @shaped("1 1")
    def forward(self, x):
        w, zero = self.weight, ops.zeros(1, int)
        with_rule = ops.custom_gradient(lambda g, y, a, b: (g @ b.T, a.T @ g))(ops.matmul)
        rounded = {
            "matmul": x @ w,
            "linear": ops.linear(x, w, ops.zeros(1)),
            "einsum": ops.einsum("ij,jk->ik", x, w),
            "conv": ops.conv(x[None], w[None], ops.zeros(1)),
            "conv_transpose": ops.conv_transpose(x[None], w[None]),
            "attention": ops.attention(w, w, x),
            "grouped_matmul": ops.grouped_matmul(x, w[None], zero),
            "sparse_matmul": ops.sparse_matmul(x, w[0], zero, zero, 1),
            "scan": ops.scan(lambda carry, row: (carry @ w, None), x, ops.arange(2))[0],
            "cond": ops.cond(x[0, 0] > 0, lambda: x @ w, lambda: x),
            "checkpoint": ops.checkpoint(ops.matmul)(x, w),
            "custom_gradient": with_rule(x, w),
        }
        kept = {
            "bias": ops.linear(0 * x, w, x[0]),
            "bias of conv": ops.conv(0 * x[None], w[None], x[0]),
            "sum": ops.sum(x * w),
            "sum by einsum": ops.einsum("ij->", x),
            "named": ops.astype(x, "float32") @ w,
            "norm": ops.layer_norm(x, w[0], x[0]),
            "loss": ops.linear_cross_entropy(x, ops.concat([w, 0 * w], 1), zero + 1),
            "kernel": own_product(x, w),
        }
        return {"rounded": rounded, "kept": kept}


@pytest.mark.parametrize(
    ("backend", "compute"),
    [
        *((backend, "bfloat16") for backend in ("numpy", "torch")),
        ("numpy", "float16"),
        *(pytest.param(x, "bfloat16", marks=pytest.mark.promises) for x in ("jax", "tensorflow")),
        *(
            pytest.param(x, "float16", marks=pytest.mark.slow)
            for x in ("torch", "jax", "tensorflow")
        ),
    ],
)
def test_products_round_and_nothing_else_does(backend, compute):
    needs(backend)
    model, odd = lower(Roundings(), backend, compute=compute, kernels="off"), ODD[compute]
    found = model([[odd]])
    for group, expected in (("rounded", odd - 1), ("kept", odd)):
        values = {
            name: np.ravel(y.detach() if backend == "torch" else y)
            for name, y in found[group].items()
        }
        assert {name: y.item() for name, y in values.items()} == dict.fromkeys(values, expected)
        assert {y.dtype.name for y in values.values()} == {
            "float64" if backend == "numpy" else "float32"
        }


def identity(backend, **options):
    return lower(layers.Dense(1, 1, weight=init.ones), backend, compute="bfloat16", **options)


def rounds(model):
    return run(model, [[257.0]]).item() == 256


@each_backend
def test_the_result_of_a_product_rounds_too(backend):
    model = lower(layers.Dense(2, 1, weight=init.ones), backend, compute="bfloat16")
    assert run(model, [[256.0, 1.0]]).item() == 256


class Repeated(Layer):
    weight: Trainable = trainable("1 1", default=init.ones)

    @shaped("time 1")
    def forward(self, x):
        return ops.scan(lambda _, row: (None, row @ self.weight), None, x)[1]


@each_framework
def test_gradients_are_summed_in_the_models_dtype(backend):
    model = lower(Repeated(), backend, compute="bfloat16")
    _, found = gradients(model, [[1.0], [256.0]])
    assert (found["weight"].item(), found["weight"].dtype) == (257, np.float32)
    assert {x.dtype.name for x in state(model).values()} == {"float32"}


@each_backend
def test_it_survives_copies_pickles_moves_and_casts(backend):
    model = identity(backend)
    device = {"jax": None, "tensorflow": "/CPU:0"}.get(backend, "cpu")
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    if backend != "numpy":
        others.append(cast(identity(backend, dtype="float16"), "float32"))
    assert all(map(rounds, [*others, move(model, device) if device else model]))


@each_backend
def test_native_takes_it(backend):
    assert rounds(native(layers.Dense, backend)(1, 1, weight=init.ones, compute="bfloat16"))


def test_native_leaves_the_name_to_a_field_that_has_it():
    class Costly(Layer):
        compute: int

        def forward(self, x):
            return x * self.compute

    assert native(Costly, "numpy")(compute=3)([2.0]) == 6


def test_it_comes_before_autocast():
    model = lower(layers.Dense(1, 1, weight=init.ones), "torch", compute=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(torch.tensor([[257.0]]))
    assert (y.item(), y.dtype) == (257, torch.float32)


@pytest.mark.promises
def test_a_keras_file_keeps_it():
    needs("keras")
    layer = identity("keras")
    config = json.loads(json.dumps(layer.get_config()))
    assert rounds(layer)
    assert rounds(type(layer).from_config(config))
    assert "compute" not in lower(layers.Dense(1, 1), "keras").get_config()


@pytest.mark.promises
def test_nnx_takes_it():
    needs("flax")
    assert rounds(identity("nnx"))


@pytest.mark.parametrize("options", [[], pytest.param(["--standalone"], marks=pytest.mark.slow)])
def test_build_writes_it_into_the_classes(tmp_path, options):
    needs("torch")
    file = tmp_path / "models.py"
    file.write_text("from isolayer import init, layers\nOne = layers.Dense(1, 1, weight=init.ones)")
    assert main(["build", str(file), "--backend", "torch", "--compute", "bfloat16", *options]) == 0
    model = runpy.run_path(str(tmp_path / "models_torch.py"))["One"]()
    assert model(tensor("torch", [[257.0]])).item() == 256


def test_a_masked_product_keeps_its_kernel_but_not_its_bias():
    program = trace(layers.MaskedDense(4, 4, init.ones, "relu"), compute="bfloat16")
    source = print_file({"Model": program}, find_backend("jax").dialect).source
    assert "masked_product(" in source
    assert ".astype(self.weight.dtype) + self.bias" in source


@pytest.mark.parametrize("compute", ["float32", "int8", "bf16", True, float])
def test_other_values_are_refused(compute):
    with pytest.raises(SpecError, match=r"compute=.* Use bfloat16 or float16"):
        lower(layers.Dense(1, 1), "numpy", compute=compute)


@pytest.mark.slow
@each_compute
def test_conformance(compute):
    parts = [
        layers.MaskedDense(4, 32, init.bernoulli(0.5), "tanh"),
        with_lora(layers.Dense(32, 4), 2),
        layers.MultiHeadAttention(4, 2, causal=True),
    ]
    report = check(layers.Sequential(parts), compute=compute, examples=3)
    assert not report.failures, str(report)
