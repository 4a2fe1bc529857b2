"""Bad, degenerate and empty matrices have one answer on every backend, eager and compiled."""

import functools
from itertools import chain
from math import inf, nan

import numpy as np
import pytest
from installed import jax, needs, tf, torch
from modes import run_all

from isolayer.backends import lower
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.oracle.expectations import expect
from isolayer.spec import SpecError, ops
from isolayer.spec.ops import linalg

MODES = [
    "torch-eager",
    "tensorflow-eager",
    pytest.param("jax-jit", marks=pytest.mark.promises),
    pytest.param("tensorflow-xla", marks=pytest.mark.promises),
    *(
        pytest.param(mode, marks=pytest.mark.slow)
        for mode in ("torch-aot_eager", "torch-inductor", "jax-eager", "tensorflow-unknown_sizes")
    ),
]
GOOD, SINGULAR, INDEFINITE = [[2, 1], [0.5, 3]], [[1, 2], [2, 4]], [[1, 2], [2, 1]]
MIXED = np.float32([GOOD, [[nan, 0], [1, 1]], [[1, 0], [-inf, 1]], np.zeros((2, 2)), SINGULAR])
FUNCTIONS = {
    "solve": lambda a: linalg.solve(a, [1, 0]),
    "solve_triangular": lambda a: linalg.solve_triangular(a, [1, 2], upper=False),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": lambda a: (*linalg.slogdet(a),),
    "cholesky": linalg.cholesky,
    "qr": lambda a: linalg.qr(a).R,
    "eigh": lambda a: linalg.eigh(a).eigenvalues,
    "svdvals": linalg.svdvals,
}
HALF = 0.5**0.5
# A function, its matrix, its value, and the gradient of its sum.
ANSWERS = {
    "indefinite": (linalg.cholesky, INDEFINITE, [[nan] * 2] * 2, None),
    "symmetric part": (linalg.cholesky, [[4, 0], [4, 10]], [[2, 0], [1, 3]], None),
    "cofactors": (linalg.det, SINGULAR, 0, [[4, -2], [-2, 1]]),
    "first pivot 0": (linalg.det, np.eye(4, k=1), 0, -np.eye(4, k=-3)),
    "badly scaled": (
        lambda a: linalg.slogdet(a).logabsdet,
        [[1, 0], [0, 2.0**-30]],
        -30 * np.log(2),
        [[1, 0], [0, 2.0**30]],
    ),
    "unread triangle": (
        lambda a: linalg.solve_triangular(a, [3, 1], upper=True, unitriangular=True),
        [[0, 2], [nan, inf]],
        [1, 1],
        [[0, -1], [0, 0]],
    ),
    "no batch of vectors": (
        lambda a: linalg.solve(ops.stack([a, 2 * a]), [[2, 4], [6, 8]]),
        np.eye(2),
        [[[2, 4], [6, 8]], [[1, 2], [3, 4]]],
        None,
    ),
    "signs of qr": (lambda a: linalg.qr(a).Q, [[-2, 1, 5], [0, 3, 7]], [[-1, 0], [0, 1]], None),
    "tied entries": (
        lambda a: linalg.eigh(a).eigenvectors,
        [[2, 0], [2, 2]],
        [[HALF, HALF], [-HALF, HALF]],
        None,
    ),
    "repeated eigenvalue": (lambda a: linalg.eigh(a).eigenvalues, np.eye(3), [1] * 3, np.eye(3)),
    "origin": (
        lambda a: sum(linalg.matrix_norm(a, kind) for kind in ("fro", "nuc", 2, -1)),
        np.zeros((2, 3)),
        0,
        np.zeros((2, 3)),
    ),
    "tiny": (
        lambda a: linalg.svdvals(a * 2.0**-30) * 2.0**30,
        [[3, 0], [4, 5]],
        [45**0.5, 5**0.5],
        np.divide([[2, -1], [1, 2]], 5**0.5),
    ),
    "16 bits": (
        lambda a: linalg.slogdet(ops.astype(a, "float16")).logabsdet,
        [[4e4, -4e4], [4e4, 4e4]],
        np.float16(np.log(3.2e9)),
        None,
    ),
}
EMPTY = {"no matrix": (0, 2, 2), "no row": (3, 0, 0)}


def calls():
    yield from ((name, function, MIXED) for name, function in FUNCTIONS.items())
    yield from ((name, f, np.float32(a)) for name, (f, a, *_) in ANSWERS.items())
    for name, shape in EMPTY.items():
        yield name, everything, np.zeros(shape, np.float32)


def everything(a):
    solved = linalg.solve(a, a), linalg.solve_triangular(a, a, upper=True), linalg.inv(a)
    factors = linalg.cholesky(a), *linalg.qr(a), *linalg.eigh(a), linalg.svdvals(a)
    return *solved, linalg.det(a), *linalg.slogdet(a), *factors, linalg.trace(a)


def spec_of(function, a):
    return as_layer(function, " ".join("lmn"[: a.ndim]))


@functools.cache
def results(mode):
    backend = mode.partition("-")[0]
    return run_all(mode, {name: (lower(spec_of(f, a), backend), [a]) for name, f, a in calls()})


def expected(function, a):
    return expect(TracedSpec(spec_of(function, a)), Case({"a": a}))


def assert_close(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_matrix_spoils_only_its_own_entry(mode):
    for name, function in FUNCTIONS.items():
        outputs, [gradient] = results(mode)[name]
        for got, wanted in zip(outputs, expected(function, MIXED).outputs, strict=True):
            assert np.isnan(got[1:3]).all(), name
            assert_close(got, wanted.values)
        model, steps = lower(spec_of(function, MIXED), "numpy"), 1e-6 * np.eye(4).reshape(4, 2, 2)
        rises = np.subtract(model(GOOD + steps), model(GOOD - steps))
        rises = rises[1] if name == "slogdet" else rises
        assert_close(gradient[0].ravel(), rises.reshape(4, -1).sum(1) / 2e-6)
    for name in ("solve", "inv", "cholesky"):
        assert np.isnan(results(mode)[name].outputs[0][3:]).all()
    sign, logarithm = results(mode)["slogdet"].outputs
    assert (sign[3:].tolist(), logarithm[3:].tolist()) == ([0, 0], [-inf, -inf])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer(mode, name):
    (function, a, value, slope), ([got], [gradient]) = ANSWERS[name], results(mode)[name]
    assert_close(got, value)
    if name != "16 bits":  # the reference has only float64
        assert_close(lower(spec_of(function, np.array(a)), "numpy")(a), value)
    if slope is not None:
        assert_close(gradient, slope)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", EMPTY)
def test_empty_matrices(mode, name):
    a, (outputs, [gradient]) = np.zeros(EMPTY[name], np.float32), results(mode)[name]
    for got, wanted in zip(outputs, lower(spec_of(everything, a), "numpy")(a), strict=True):
        assert_close(got, wanted)
    assert gradient.shape == a.shape


@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (4, 2)])
def test_the_reference_is_numpy(shape):
    def function(a):
        norms = [linalg.matrix_norm(a, kind, keepdims=True) for kind in kinds]
        diagonals = [ops.diag(a, k) for k in offsets], [ops.diag(a[0], k) for k in offsets]
        q, r = linalg.qr(a)
        return *norms, *diagonals[0], *diagonals[1], linalg.outer(a[0], a[:, 0]), q @ r

    a, offsets = np.random.default_rng(0).normal(size=shape), (-5, -1, 0, 1, 3)
    kinds = "fro", "nuc", 1, -1, 2, -2, inf, -inf
    wanted = [np.linalg.matrix_norm(a, ord=kind, keepdims=True) for kind in kinds]
    wanted += [np.diag(x, k) for x in (a, a[0]) for k in offsets] + [np.outer(a[0], a[:, 0]), a]
    for got, each in zip(lower(spec_of(function, a), "numpy")(a), wanted, strict=True):
        assert_close(got, each)


@pytest.mark.parametrize(
    ("function", "decided", "undecided"),
    [
        (linalg.inv, [[1, 2], [2, 4.01]], [[1, 2], [2, 4 + 2**-21]]),
        (linalg.cholesky, INDEFINITE, SINGULAR),
        (lambda a: linalg.qr(a).Q, GOOD, SINGULAR),
        (lambda a: linalg.eigh(a).eigenvectors, [[2, 1], [1, 2]], np.eye(2)),
    ],
)
def test_only_a_matrix_within_rounding_of_a_degenerate_one_is_undecided(
    function, decided, undecided
):
    assert not expected(function, np.float32(decided)).values_skipped
    assert expected(function, np.float32(undecided)).values_skipped == "undecided"


def test_a_tolerance_follows_the_condition_number():
    def tolerance(a):
        [target] = expected(linalg.inv, np.float32(a)).outputs
        return target.tolerance.max() / np.abs(target.values).max()

    assert tolerance(GOOD) < 3e-5
    assert 100 * tolerance(GOOD) < tolerance([[1, 2], [2, 4.01]]) < 0.05


@pytest.mark.parametrize(
    ("function", "fragment"),
    [
        *((f, "the matrix float[2, 3] is not square") for f in (linalg.inv, linalg.det)),
        *((f, "[..., n, n]") for f in (linalg.cholesky, linalg.eigh, linalg.slogdet)),
        (lambda a: linalg.solve(a, a), "ops.linalg.solve: the matrix float[2, 3] is not square"),
        (lambda a: linalg.solve(a[:, :2], a.mT), "a batch of vectors is b[..., None]"),
        (lambda a: linalg.solve(a[:, :2], a[0]), "Give float[3] as many entries"),
        (lambda a: linalg.solve_triangular(a[:, :2], a, upper="L"), "Give True or False"),
        (lambda a: linalg.qr(a[0]), "float[3] is no matrix"),
        (lambda a: linalg.svdvals(a * 1j), "ops.linalg.svdvals: it takes real values"),
        (lambda a: linalg.matrix_norm(a, 3), "ord is 3"),
        (lambda a: linalg.outer(a, a), "float[2, 3] is no vector"),
        (lambda a: ops.diag(a[None]), "For batches"),
    ],
)
def test_a_bad_call_is_refused(function, fragment):
    with pytest.raises(SpecError) as caught:
        lower(as_layer(lambda a: function(a), "2 3"), "numpy")
    assert fragment in str(caught.value)
    assert "at test_linalg.py:" in str(caught.value)


def test_the_vector_norm_does_not_pass_for_numpys_of_a_matrix():
    with pytest.raises(SpecError, match="norm"):
        lower(as_layer(lambda a: linalg.norm(a, 2), "2 2"), "numpy")


def test_sizes_that_only_the_call_knows_must_be_square_too():
    with pytest.raises(SpecError, match="is not square"):
        lower(as_layer(linalg.inv, "..."), "numpy")(np.ones((2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9, 12), (12, 9)])
def test_xla_iterates_to_the_precision_of_float64(shape):
    def function(a):
        return *linalg.eigh(a[:9, :9]), linalg.svdvals(a), linalg.det(a[:9, :9])

    spec, a = as_layer(function, "m n"), np.random.default_rng(0).normal(size=shape)
    calls = {"all": (lower(spec, "tensorflow", dtype="float64"), [a])}
    eager, compiled = (run_all(f"tensorflow-{way}", calls)["all"] for way in ("eager", "xla"))
    for got, wanted in zip(chain(*compiled), chain(*eager), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-12 * np.abs(wanted).max())


def _torch_derivatives(model, a, direction):
    a, direction = torch.tensor(a), torch.tensor(direction)
    gradient = torch.func.grad(model)
    second = torch.func.grad(lambda a: (gradient(a) * direction).sum())(a)
    return torch.func.jvp(model, (a,), (direction,))[1], second, torch.vmap(gradient)(a[None])[0]


def _jax_derivatives(model, a, direction):
    second = jax.grad(lambda a: (jax.grad(model)(a) * direction).sum())(a)
    return jax.jvp(model, (a,), (direction,))[1], second, jax.vmap(jax.grad(model))(a[None])[0]


def _tensorflow_derivatives(model, a, direction):
    def gradient(a):
        with tf.GradientTape() as tape:
            tape.watch(a)
            y = model(a)
        return tape.gradient(y, a)

    a = tf.constant(a)
    with tf.autodiff.ForwardAccumulator(a, tf.constant(direction)) as forward:
        y = model(a)
    with tf.GradientTape() as tape:
        tape.watch(a)
        along = tf.reduce_sum(gradient(a) * direction)
    return forward.jvp(y), tape.gradient(along, a), tf.vectorized_map(gradient, a[None])[0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize("name", [*FUNCTIONS, "eigenvectors"])
def test_forward_mode_second_derivatives_and_vmap(backend, name):
    def total(a):
        found = FUNCTIONS.get(name, lambda a: linalg.eigh(a).eigenvectors)(a)
        return ops.sin(found[1] if name == "slogdet" else found).sum()

    def gradient(a):
        steps = 1e-4 * np.eye(4).reshape(4, 2, 2)
        return np.reshape([reference(a + h) - reference(a - h) for h in steps], (2, 2)) / 2e-4

    needs(backend)
    # A rotation's singular values repeat, which a rule that goes through an SVD cannot bear.
    a = np.float32([[1, -2], [2, 1]] if "det" in name else GOOD)
    spec, direction = as_layer(total, "2 2"), np.float32([[1, -0.5], [0.25, 2]])
    reference, step = lower(spec, "numpy"), 1e-4 * direction.astype(float)
    second = (gradient(a + step) - gradient(a - step)) / 2e-4
    found = globals()[f"_{backend}_derivatives"](lower(spec, backend), a, direction)
    wanted = (gradient(a) * direction).sum(), second, gradient(a)
    for got, each in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, each, rtol=1e-4, atol=1e-4)
