import numpy as np
import pytest
from frameworks import gradients

from isolayer import Layer, Trainable, init, load, lower, ops, shaped, static, trainable, with_lora
from isolayer.spec.ir.graph import Apply
from isolayer.spec.ops.elementwise.arithmetic import ADD
from isolayer.spec.tracing.tracer import trace

X = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32)
IDS = np.array([0, 2])


class Uses(Layer):
    use: object = static()
    shape: tuple = static()
    weight: Trainable = trainable("shape", default=init.normal(1.0))

    @shaped("2 5")
    def forward(self, x):
        return self.use(x, self.weight).sum(-1) + x.sum()


def ids(x):
    """One is out of range."""
    return ops.astype(x[:, 0] * 0, int) + np.array([-1, 99])


def finite(y):
    return ops.where(ops.isnan(y), 0, y)


MATRIX, WIDE, STACK = (5, 7), (7, 5), (3, 5, 7)
FACTORED = {
    "product": (lambda x, w: x @ w, MATRIX),
    "linear": (lambda x, w: ops.linear(x, w, np.ones(7)), MATRIX),
    "transposed": (lambda x, w: x @ w.T + x @ w.mT, WIDE),
    "on the left": (lambda x, w: w @ x[0] + (w @ x.T)[:, 1], WIDE),
    "stack": (lambda x, w: x @ w, STACK),
    "cast": (lambda x, w: x @ w.astype("float32"), MATRIX),
    "lookup": (lambda x, w: finite(ops.take(w, ids(x), axis=0)) + w[IDS], MATRIX),
    "slices": (lambda x, w: w[1:3, :4] + w[-1, 3:] + x @ w[..., 2:6], MATRIX),
    "slice of a stack": (lambda x, w: x @ w[1], STACK),
    "einsum": (lambda x, w: ops.einsum("...i,hij->...jh", x, w), STACK),
    "einsum over columns": (lambda x, w: ops.einsum("ij,bj->ib", w, x), WIDE),
    "experts": (lambda x, w: finite(ops.grouped_matmul(x, w, ids(x))), STACK),
    "loop": (lambda x, w: ops.scan(lambda h, r: (h, (h + r) @ w), x[0], x)[1], MATRIX),
    "branch": (lambda x, w: ops.cond(x[0, 0] > 0, lambda x: x @ w.T, lambda x: -x @ w.T, x), WIDE),
}
SUMMED = {
    "elementwise": (lambda x, w: x @ ops.tanh(w) + x @ w, MATRIX),
    "columns": (lambda x, w: ops.take(w, IDS, axis=1), MATRIX),
    "one column": (lambda x, w: w[:, 2], MATRIX),
    "einsum by column": (lambda x, w: ops.einsum("bj,ij->bj", x, w), WIDE),
    "convolution": (lambda x, w: ops.conv(x[None], w, padding="same"), STACK),
    "loss": (lambda x, w: ops.linear_cross_entropy(x, w, IDS), MATRIX),
}


def forms_the_sum(spec):
    program = trace(spec)
    sums = (x for x in program.nodes(spec) if isinstance(x, Apply) and x.op is ADD)
    return any(repr(x.outputs[0].type.shape) == repr(spec.shape) for x in sums)


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("jax", "tensorflow"))]
)
@pytest.mark.parametrize("name", [*FACTORED, *SUMMED])
def test_values_and_gradients_are_those_of_the_sum(name, backend):
    spec = Uses(*(FACTORED | SUMMED)[name])
    adapted, rng = with_lora(spec, 2, alpha=3), np.random.default_rng(1)
    assert forms_the_sum(adapted) == (name in SUMMED)
    weight, a = rng.normal(size=spec.shape), rng.normal(size=(*spec.shape[:-1], 2))
    b = rng.normal(size=(2, spec.shape[-1]))
    plain = load(lower(spec, backend, kernels="off"), {"weight": weight + a @ b * 1.5})
    arrays = {"weight": weight, "weight_a": a, "weight_b": b}
    y, found = gradients(load(lower(adapted, backend, kernels="off"), arrays), X)
    expected_y, whole = gradients(plain, X)
    slope = whole["weight"] * 1.5
    by_b = a.reshape(-1, 2).T @ slope.reshape(-1, b.shape[1])
    np.testing.assert_allclose(y, expected_y, rtol=1e-5, atol=1e-4)
    for path, expected in {"x": whole["x"], "weight_a": slope @ b.T, "weight_b": by_b}.items():
        np.testing.assert_allclose(found[path], expected, rtol=1e-5, atol=1e-4)
