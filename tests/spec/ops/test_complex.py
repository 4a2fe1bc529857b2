"""Complex values and Fourier transforms follow NumPy, and never leave a method."""

import functools
from math import nan

import numpy as np
import pytest
from installed import torch
from modes import run_all

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import Buffer, Layer, SpecError, buffer, init, ops, shaped

X, Y = np.random.default_rng(0).normal(size=(2, 3, 4))


def written(m, z, x):
    out = m.zeros((3, 4), complex)
    out[:, 1:3] = z[:, :2]
    out[[2, 0], 0] = x[0, 0]
    out[x > 1] = 2j
    out[1] += z[0]
    return out


# Each runs with `ops` or NumPy as `m`, on a complex and a real tensor.
LIKE_NUMPY = {
    "sums": lambda m, z, x: (1 - z) + x[0] - 2j + (x - z[0]) + np.array([1j, 2, 3, 4]) - (-z),
    "products": lambda m, z, x: z * z[0] * x * (1 + 2j) * 1j + (1j * x) * (2j * x) + m.square(z),
    "quotients": lambda m, z, x: z / z[0] + x / z + z / x + z / 2j + z / (1j * x) + 1j / x,
    "powers": lambda m, z, x: z**5 + z**-2 + z**0 + z**1 + m.reciprocal(z),
    "exp": lambda m, z, x: m.exp(z) + m.exp(1j * x) + m.exp(x.astype(complex)) + m.exp(2j),
    "sizes": lambda m, z, x: m.exp(-2j * np.pi * m.arange(x.shape[1]) / x.shape[1]) * z.shape[0],
    "parts": lambda m, z, x: abs(z) + abs(1j * x) + z.real * m.imag(z) + m.imag(x) + z.conj(),
    "reductions": lambda m, z, x: z.sum(0) + m.mean(z) + m.cumsum(z, 1) + m.var(z) + m.std(z, 0),
    "prod": lambda m, z, x: m.prod(z, -1, keepdims=True) + m.prod(1j * x, 0) + m.prod(z),
    "matmul": lambda m, z, x: z @ z.mT + x @ z.mT + m.vecdot(z, z * z) + m.tensordot(z, x.T, 1),
    "einsum": lambda m, z, x: m.einsum("ij,kj,kl,il->ik", z, z, x, z),
    "shapes": lambda m, z, x: m.roll(m.flip(m.tile(z.reshape(2, 6).T, (1, 2)), 0), 1, 1)[None],
    "joins": lambda m, z, x: m.stack([m.concat([z, x, 1j * x]), m.repeat(z, 3, 0)]),
    "pieces": lambda m, z, x: m.split(z, 2, 1)[1] + z[::-1, [3, -1]] + m.diff(z)[:, 1:],
    "take": lambda m, z, x: m.take_along_axis(z, m.argsort(x, 1), 1) + z[m.argmax(x, 0) - 1][0],
    "pad": lambda m, z, x: m.pad(z, 1) + m.pad(z, 1, mode="wrap") + m.pad(z, 1, constant_values=1j),
    "where": lambda m, z, x: (
        m.where(x > 0, z, 2) + m.where(z != z[0], x, 1j) + m.tril(z) * (z == z)
    ),
    "diagonals": lambda m, z, x: m.diag(m.diag(z)) + m.linalg.trace(z) + m.linalg.matrix_norm(z),
    "writes": written,
    "fft": lambda m, z, x: m.fft.fft(z, 6) + m.fft.ifft(x, 6, norm="ortho") + m.fft.rfft(x, 11),
    "fftn": lambda m, z, x: m.fft.fftn(z) + m.fft.ifftn(1j * x, (3, -1), (0, 1), "forward"),
    "irfft": lambda m, z, x: (
        m.fft.irfft(z) + m.fft.irfft(z, 1) + m.fft.irfftn(z[:, :3], (3, 6), (0, 1))
    ),
}


def both_parts(function):
    def parts(x, y):
        z = function(ops, ops.complex(x, y), x)
        return ops.real(z), ops.imag(z)

    return as_layer(parts, "3 n", "3 n")


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_it_follows_numpy(name):
    function = LIKE_NUMPY[name]
    real, imag = lower(both_parts(function), "numpy")(X, Y)
    np.testing.assert_allclose(real + 1j * imag, function(np, X + 1j * Y, X), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_every_backend_agrees(checked, name):
    options = {"checks": ["values", "gradients"], "examples": 6, "enlarges": False}
    report = checked(both_parts(LIKE_NUMPY[name]), domains={"n": (4, 4)}, **options)
    assert report.ok, str(report)


def test_a_loop_may_carry_one():
    def loops(x, y):
        z = ops.complex(x, y)
        last, sums = ops.scan(lambda total, row: (total + row,) * 2, ops.zeros(4, complex), z)
        _, cube = ops.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * z), (0, z), 5)
        turned = ops.cond(x.sum() < 99, lambda z: 1j * z.real, ops.conj, z)
        w = last + sums + cube + turned + ops.associative_scan(ops.multiply, z)
        return w.real, w.imag

    z, (real, imag) = X + 1j * Y, lower(as_layer(loops, "n 4", "n 4"), "torch")(X, Y)
    wanted = z.sum(0) + z.cumsum(0) + z**3 + 1j * X + z.cumprod(0)
    np.testing.assert_allclose(real + 1j * imag, wanted, atol=1e-5)


def guarded_reciprocal(x, y):
    z = ops.complex(x, y)
    w = ops.where(z != 0, 1 / z, 0)
    return w.real + w.imag


def empty(x, y):
    z = ops.fft.ifftn(ops.complex(x, y)[..., None, :], axes=(-2, -1))[..., 0, :] + ops.fft.fft(x)
    return ops.fft.irfft(z + ops.fft.rfft(x, 5), 4)


# A function, its two inputs, its value, and the gradients of its sum.
ANSWERS = {
    "abs at 0": (
        lambda x, y: abs(ops.complex(x, y)),
        [[0, 3], [0, 4]],
        [0, 5],
        [[0, 0.6], [0, 0.8]],
    ),
    "no overflow": (
        lambda x, y: abs(ops.complex(x, y)) * abs(1 / ops.complex(x, y)),
        [[3e30, 3e-30], [4e30, 4e-30]],
        [1, 1],
        None,
    ),
    "untaken branch": (guarded_reciprocal, [[0, 1], [0, 0]], [0, 1], [[0, -1], [0, -1]]),
    "ignored parts": (
        lambda x, y: ops.fft.irfft(ops.complex(x, y)) * np.array([0, 1, 0, 0]),
        [[4, 0, 0], [nan, 2, 1e30]],
        [0, 0, 0, 0],
        [[0.25, 0, -0.25], [0, -0.5, 0]],
    ),
    "odd length has no Nyquist bin": (
        lambda x, y: ops.fft.irfft(ops.complex(x, y), 3),
        [[0, 0], [5, 3**0.5]],
        [0, -1, 1],
        None,
    ),
    "one entry": (
        lambda x, y: ops.fft.irfft(ops.fft.rfft(x) * y, 1),
        [[2], [3]],
        [6],
        [[3], [2]],
    ),
    "padded from nothing": (
        lambda x, y: ops.fft.fft(x[..., :0], 2).real + y.sum(),
        [[1], [3]],
        [3, 3],
        None,
    ),
    "empty batch": (empty, np.zeros((2, 0, 3)), np.zeros((0, 4)), np.zeros((2, 0, 3))),
}


@functools.cache
def results(mode):
    calls = {
        name: (
            lower(as_layer(function, "... n", "... n"), mode.partition("-")[0]),
            np.float32(inputs),
        )
        for name, (function, inputs, *_) in ANSWERS.items()
    }
    return run_all(mode, calls)


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize(
    "mode",
    [
        "torch-eager",
        "tensorflow-eager",
        *(pytest.param(m, marks=pytest.mark.promises) for m in ("jax-jit", "tensorflow-xla")),
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in ("torch-inductor", "jax-eager", "tensorflow-unknown_sizes")
        ),
    ],
)
def test_the_answer(mode, name):
    (function, inputs, value, slopes), ([got], gradients) = ANSWERS[name], results(mode)[name]
    for each in got, lower(as_layer(function, "... n", "... n"), "numpy")(*inputs):
        np.testing.assert_allclose(each, np.asarray(value, each.dtype), atol=1e-6, strict=True)
    if slopes is not None:
        np.testing.assert_allclose(gradients, slopes, atol=1e-6)


@pytest.mark.slow
def test_a_padded_transform_has_its_gradient_under_inductor_with_dynamic_sizes():
    def function(x):
        n = 2 * x.shape[1]
        z = ops.fft.rfft(x, n, axis=1)
        return ops.fft.irfft(z * z, 2 * n, axis=1) + ops.fft.ifft(z, 2 * n, axis=1).imag

    torch.compiler.reset()
    model = lower(as_layer(function, "batch time n"), "torch")
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in 5, 7:
        x = torch.linspace(-1, 1, 6 * length).reshape(2, length, 3).requires_grad_()
        got, expected = (torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled, model))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


class Real(Layer):
    total: Buffer = buffer("4", default=init.zeros)

    @shaped("4")
    def forward(self, x):
        return x


class Misuse(Layer):
    function: object
    child: Layer

    @shaped("4")
    def forward(self, x):
        return self.function(self, ops.fft.fft(x))


def write(x, z):
    x = ops.copy(x)
    x[0] = z[0]
    return x


@pytest.mark.parametrize(
    ("function", "fragment"),
    [
        (lambda self, z: z, "complex[4], made at test_complex.py:"),
        (lambda self, z: (z.real, z), "Pass ops.real(z) and ops.imag(z)"),
        (lambda self, z: self.child(z), "complex[4]"),
        (lambda self, z: ops.tanh(z), "ops.tanh: it takes real values, but was given complex[4]"),
        (lambda self, z: z < 0, "Use ops.real(z), ops.imag(z) or ops.abs(z)"),
        (lambda self, z: z.real < 1j, "was given 1j"),
        (lambda self, z: z**1.5, "the exponent 1.5, which is not whole"),
        (lambda self, z: ops.layer_norm(z), "ops.layer_norm: it takes real values"),
        (lambda self, z: ops.complex(z, 1), "ops.complex: it takes real values"),
        (lambda self, z: ops.fft.rfft(z), "ops.fft.rfft: it takes real values"),
        (lambda self, z: z.astype(float), "without losing its imaginary part"),
        (lambda self, z: write(z.real, z), "ops.zeros(shape, complex)"),
        (lambda self, z: ops.fft.irfft(z[:1]), "Each must be 1 or more"),
        (lambda self, z: ops.fft.fft(z, norm="unit"), 'Use "backward", "ortho" or "forward"'),
        (lambda self, z: ops.fft.fftn(z, (2, 2), (0,)), "2 sizes for 1 axes"),
        (lambda self, z: ops.fft.fftn(z, axes=(0, -1)), "name one axis twice"),
    ],
)
def test_a_misuse_is_refused(function, fragment):
    with pytest.raises(SpecError) as caught:
        lower(Misuse(function, Real()), "numpy")
    assert fragment in str(caught.value)
    assert "at test_complex.py:" in str(caught.value)


def test_a_field_and_an_argument_are_real():
    class Spectrum(Real):
        total: Buffer = buffer("4", dtype=complex, default=init.zeros)

    class Keeper(Real):
        @shaped("4")
        def forward(self, x):
            self.total.assign(1j * x)
            return x

    for make in (Spectrum, lambda: Real(np.ones(4, complex)), lambda: lower(Keeper(), "numpy")):
        with pytest.raises(SpecError, match=r"ops\.complex|ops\.real"):
            make()
    with pytest.raises(SpecError, match=r"ops\.complex"):
        lower(as_layer(abs, "complex[4]"), "numpy")
