"""Each strategy gives the plain form's numbers, and none remembers a mask."""

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import jax, tf, torch
from kernel_uses import assert_close

from isolayer import (
    Buffer,
    Layer,
    Trainable,
    buffer,
    init,
    load,
    lower,
    ops,
    prune,
    shaped,
    state,
    trainable,
)
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels.masked_product import activations, cpu, dense, sparse, streaming
from isolayer.layers import MaskedDense

RNG = np.random.default_rng(0)
# Rows, and the share of the weights that is kept.
STRATEGIES = {streaming: (3, 0.3), sparse: (37, 0.03), dense: (37, 0.7)}
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda x: x.__name__[-6:])


@pytest.fixture
def taken(monkeypatch):
    found = []

    def logged(*arguments, real=cpu._strategy):
        found.append((result := real(*arguments))[0])
        return result

    monkeypatch.setattr(cpu, "_strategy", logged)
    return found


def both_passes(arrays, transposed, kernels, needed=(0, 1, 2)):
    def product(x, weight, bias, mask):
        kept = ops.where(mask, weight, 0)
        return ops.relu(x @ (kept.T if transposed else kept) + bias)

    *floats, mask, upstream = map(torch.tensor, arrays)
    shapes = [" ".join(map(str, x.shape)) for x in floats]
    model = lower(as_layer(product, *shapes, f"bool[{shapes[1]}]"), "torch", kernels=kernels)
    varied = [floats[at].requires_grad_() for at in needed]
    y = model(*floats, mask)
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, varied, upstream))]


def drawn(rows, share, transposed=False, n_in=131, n_out=203):
    """Quarters, so that every sum is exact. One row and one column of the mask are full."""
    shape = (n_out, n_in) if transposed else (n_in, n_out)
    shapes = (rows, n_in), shape, n_out, (rows, n_out)
    x, weight, bias, upstream = (np.float32(RNG.integers(-8, 9, each) / 4) for each in shapes)
    mask = RNG.random(shape) < share
    mask[-1] = mask[:, 0] = True
    return [x, np.where(mask, weight, np.float32("nan")), bias, mask, upstream]


def assert_agrees(arrays, transposed=False, needed=(0, 1, 2)):
    found = (both_passes(arrays, transposed, mode, needed) for mode in ("require", "off"))
    for got, expected in zip(*found, strict=True):
        np.testing.assert_array_equal(got, expected)


@each_strategy
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("needed", [(0, 1, 2), (0,), (1,)])
def test_it_equals_the_plain_form(strategy, transposed, needed, taken):
    assert_agrees(drawn(*STRATEGIES[strategy], transposed), transposed, needed)
    assert taken[-2:] == [strategy] * 2


@each_strategy
@pytest.mark.parametrize("transposed", [False, True])
def test_several_threads_share_a_large_matrix(strategy, transposed, taken):
    assert_agrees(drawn(*STRATEGIES[strategy], transposed, 1031, 1100), transposed)
    assert taken[-2:] == [strategy] * 2


def test_a_mask_that_keeps_nothing(taken):
    arrays = drawn(9, 0)
    arrays[3][...] = False
    assert_agrees(arrays)
    assert taken[-1] is sparse


@each_strategy
@pytest.mark.parametrize("which", [0, 4])
@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_what_is_not_finite_spreads_through_masked_weights_too(strategy, which, special):
    arrays = drawn(*STRATEGIES[strategy])
    arrays[2][:], arrays[which][1, 5] = 999, special  # so that relu passes every gradient
    found = (both_passes(arrays, False, mode) for mode in ("require", "off"))
    for got, expected in zip(*found, strict=True):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))


@pytest.mark.parametrize("name", activations.NAMES[1:])
def test_each_activation_and_its_slope(name):
    sizes = np.logspace(-20, 1.9, 2000)
    z = np.float32([*-sizes, 0, *sizes, 1e30, -1e30, np.nan])[None]
    y, slope = z.copy(), np.empty_like(z)
    activations.finish(activations.NAMES.index(name), cpu._NO_BIAS, y, slope, 0, z.size)
    x = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(x)
    [rate] = torch.autograd.grad(expected.sum(), x)
    np.testing.assert_allclose(
        y, expected.detach(), 2e-6, 3e-8 * (name == "gelu") + 1e-30 if name != "tanh" else 0
    )
    np.testing.assert_allclose(slope[:, :-1], rate[:, :-1], 1e-6, 3e-7)


LARGE = MaskedDense(1024, 1024, init.bernoulli(0.02))
X = RNG.normal(size=(128, 1024)).astype(np.float32)


def by_numpy(model):
    return X @ state(model)["weight"] + state(model)["bias"]


@each_framework
def test_one_compiled_function_follows_the_mask_from_dense_to_sparse(backend, taken):
    model = lower(MaskedDense(1024, 1024, init.ones), backend)
    if backend == "jax":
        call = jax.jit(lambda model: model(X))
    else:
        compiled = (
            tf.function(model)
            if backend == "tensorflow"
            else torch.compile(model, backend="aot_eager")
        )
        call = lambda model: compiled(torch.tensor(X) if backend == "torch" else X)  # noqa: E731
    for change, strategy in [
        (lambda model: model, dense),
        (lambda model: prune(model, 0.98), sparse),
        (lambda model: load(model, state(lower(LARGE, "numpy"))), sparse),
    ]:
        model = change(model)
        assert_close(call(model), by_numpy(model))
        assert taken[-1] is strategy


def test_a_write_into_the_masks_memory_counts(taken):
    model = lower(LARGE, "torch")
    before = run(model, X)
    model.mask.numpy()[:, 0] = False  # which PyTorch does not see
    assert before[:, 0].all()
    assert_close(run(model, X), before * (np.arange(1024) > 0))
    assert taken[-1] is sparse


class Shrinking(Layer):
    mask: Buffer = buffer("64 3", dtype=bool, default=np.eye(64, 3, dtype=bool))
    weight: Trainable = trainable("64 3", default=init.ones, mask="mask")

    @shaped("... 64")
    def forward(self, x):
        before = x @ self.weight
        self.mask.assign(self.mask & (np.arange(3) > 0))
        return before + 10 * (x @ self.weight)


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_an_assignment_counts_at_once_and_each_gradient_has_its_own_mask(backend, taken):
    y, found = gradients(lower(Shrinking(), backend, kernels="require"), np.ones((5, 64)))
    assert (y[0].tolist(), found["x"][0, :4].tolist()) == ([1, 11, 11], [1, 11, 11, 0])
    assert taken[-4:] == [sparse] * 4


def test_require_still_takes_the_plain_form_where_release_0_1_did(routes):
    spec, x = MaskedDense(3, 2, init.ones), np.ones((1, 3), np.float32)
    expected = lower(spec, "numpy")(x)
    assert_close(lower(spec, "torch", dtype="float64", kernels="require")(x), expected)
    model = lower(spec, "tensorflow", kernels="require")
    assert_close(tf.function(model, jit_compile=True)(x), expected)
    assert routes == []
