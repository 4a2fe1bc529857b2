"""Both kinds of randomness."""

import numpy as np
import pytest
import scipy.stats
from frameworks import each_framework, run_training
from installed import jax, tf, torch

from isolayer.backends import load, lower, save
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Dropout, Sequential
from isolayer.spec import SpecError, ops

ONES = np.ones(20_000, np.float32)
DRAWS = as_layer(
    lambda x: (
        ops.random.uniform(x.shape, -1, 3),
        ops.random.normal(x.shape, 2, 0.5),
        ops.random.bernoulli(x.shape, 0.2),
        ops.random.integers(x.shape, -2, 5),
        ops.dropout(x, 0.25),
    ),
    "n",
)
each_source = pytest.mark.parametrize("random", ["native", "portable"])


def two_calls(model):
    first, model = run_training(model, ONES)
    return first, run_training(model, ONES)[0]


@each_framework
@each_source
def test_draws_have_their_distributions_and_are_unrelated(backend, random):
    torch.manual_seed(0)
    tf.random.set_seed(0)
    first, second = two_calls(lower(DRAWS, backend, random=random))
    uniform, normal, flags, integers, dropped = first
    chances = [
        scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 4).cdf),
        scipy.stats.kstest(normal, scipy.stats.norm(2, 0.5).cdf),
        scipy.stats.binomtest(int(flags.sum()), ONES.size, 0.2),
        scipy.stats.chisquare(np.bincount(integers + 2, minlength=7)),
        scipy.stats.binomtest(int((dropped == 0).sum()), ONES.size, 0.25),
    ]
    assert min(test.pvalue for test in chances) > 1e-3
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3], rtol=1e-6)
    related = np.corrcoef([*first, *second, np.roll(uniform, 1)]) - np.eye(11)
    assert np.abs(related).max() < 4.5 / np.sqrt(ONES.size)


@each_framework
def test_portable_draws_are_the_references(backend):
    found, expected = (
        two_calls(lower(DRAWS, name, seed=3, random="portable")) for name in (backend, "numpy")
    )
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got[:2], wanted[:2], atol=2e-6)
        np.testing.assert_array_equal(got[2:4], wanted[2:4])
        np.testing.assert_array_equal(got[4] == 0, wanted[4] == 0)


def test_the_portable_stream_never_changes():
    """A checkpoint's position must lead to the same draws in every release."""
    model = lower(as_layer(lambda: ops.random.uniform(3) * 2**24), "numpy", random="portable")
    assert [model().tolist(), model().tolist()] == [
        [14806815, 15294974, 15548084],
        [15891423, 4627855, 5205367],
    ]


def test_each_seed_and_each_layer_has_its_own_stream():
    spec = Sequential([Dropout(0.5), Dropout(0.5)])
    a, b = (lower(spec, "numpy", seed=seed)(ONES, training=True) != 0 for seed in (0, 1))
    assert a.mean() == pytest.approx(0.25, abs=0.02)
    assert (a & b).mean() == pytest.approx(0.25**2, abs=0.01)


@each_framework
def test_a_checkpoint_carries_the_position(backend, tmp_path):
    source = lower(Dropout(0.5), "numpy", random="portable")
    source(ONES, training=True)
    save(source, tmp_path / "model")
    model = load(lower(Dropout(0.5), backend, seed=9, random="portable"), tmp_path / "model")
    np.testing.assert_array_equal(run_training(model, ONES)[0], source(ONES, training=True))


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_native_draws_follow_the_frameworks_seed(backend):
    seed = torch.manual_seed if backend == "torch" else tf.random.set_seed
    model, masks = lower(Dropout(0.5), backend), []
    for number in (1, 1, 2):
        seed(number)
        masks.append(run_training(model, ONES)[0])
    assert np.array_equal(masks[0], masks[1])
    assert not np.array_equal(masks[0], masks[2])


@each_framework
@each_source
def test_a_compiled_call_draws_anew(backend, random):
    model = lower(Dropout(0.5), backend, random=random)
    if backend == "jax":
        step = jax.jit(lambda model: model.apply(ONES, training=True))
        first, model = step(model)
        second, _ = step(model)
    elif backend == "torch":
        step = torch.compile(model, fullgraph=True, backend="aot_eager")
        first, second = step(torch.tensor(ONES)), step(torch.tensor(ONES))
    else:
        step = tf.function(lambda: model(ONES, training=True), jit_compile=True)
        first, second = step(), step()
    assert np.mean(np.asarray(first) == np.asarray(second)) == pytest.approx(0.5, abs=0.02)
    if random == "portable":
        np.testing.assert_array_equal([first, second], two_calls(lower(Dropout(0.5), "numpy")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_refuses_the_portable_stream(reentrant):
    model = lower(Sequential([Dropout(0.5), Dense(4, 4)]), "torch", random="portable")
    from torch.utils.checkpoint import checkpoint

    y = checkpoint(model, torch.ones(2, 4, requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(SpecError, match='Use random="native"'):
        y.sum().backward()


@each_framework
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_a_16_bit_uniform_stays_below_1(backend, dtype, bits):
    spec = as_layer(lambda x: ops.max(ops.random.uniform(x.shape)), "n")
    assert float(lower(spec, backend, dtype=dtype, random="portable")(ONES)) == 1 - 2**-bits
