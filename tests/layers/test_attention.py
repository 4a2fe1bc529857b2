"""Key heads, rotary positions and the cache of `MultiHeadAttention`."""

import numpy as np
import pytest
from frameworks import each_backend, run, to_numpy

from isolayer import Layer, layers, lower, replace, shaped, state, static
from isolayer.spec import SpecError

PLAIN = layers.MultiHeadAttention(16, 4, causal=True, use_bias=False, key_heads=2, rotary=100)
CACHED = replace(replace(PLAIN, "cache_slots", 6), "cache_batch", 2)
X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)


def decoded(model, x, offset, mask=None):
    if hasattr(model, "bind"):
        y, model = model.apply(x, np.array(offset), mask, method="decode")
    else:
        y = model.decode(x, np.array(offset), mask)
    return to_numpy(model, y), model


def test_positions_turn_pairs_as_complex_numbers_and_heads_share_keys():
    model = lower(PLAIN, "numpy")
    weights = state(model)

    def by_head(name):
        return (X @ weights[f"{name}.weight"]).reshape(2, 6, -1, 4).swapaxes(1, 2)

    turns = np.exp(1j * np.arange(6)[:, None] * [1, 0.1])
    query, key = ((x[..., :2] + 1j * x[..., 2:]) * turns for x in map(by_head, ("query", "key")))
    scores = np.tril(np.exp((query @ key.repeat(2, 1).conj().swapaxes(2, 3)).real / 2))
    heads = scores / scores.sum(-1, keepdims=True) @ by_head("value").repeat(2, 1)
    expected = heads.swapaxes(1, 2).reshape(X.shape) @ weights["output.weight"]
    np.testing.assert_allclose(model(X), expected, atol=1e-6)


@each_backend
def test_decoding_in_pieces_gives_what_one_call_does(backend):
    model, expected = lower(CACHED, backend), lower(PLAIN, "numpy")(X)
    _, model = decoded(model, 5 * X, 0)  # an earlier sequence leaves its keys behind
    for start, stop in (0, 3), (3, 4), (4, 6):
        y, model = decoded(model, X[:, start:stop], start)
        np.testing.assert_allclose(y, expected[:, start:stop], atol=1e-5)
    assert state(model).keys() == state(lower(PLAIN, "numpy")).keys()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_mask_hides_the_padding_on_the_left(backend):
    real = np.arange(6) >= np.array([[0], [2]])
    y, _ = decoded(lower(CACHED, backend), X, 0, real[:, None])
    np.testing.assert_allclose(y[1, 2:], run(lower(PLAIN, "numpy"), X[1, 2:]), atol=1e-5)


@each_backend
def test_positions_past_the_cache_give_no_number(backend):
    model = lower(CACHED, backend)
    for offset in -1, 4:
        assert np.isnan(decoded(model, X[:, :3], offset)[0]).all()
    with pytest.raises(SpecError, match="longer than the cache"):
        decoded(model, np.zeros((2, 7, 16), np.float32), 0)


@each_backend
def test_a_stored_nan_spoils_only_its_own_sequence(backend):
    _, model = decoded(lower(CACHED, backend), X * np.nan, 0)
    y, model = decoded(model, X[:, :3], 3)
    assert np.isnan(y).all()
    y, _ = decoded(model, X[:, :3], 0)
    np.testing.assert_allclose(y, lower(PLAIN, "numpy")(X[:, :3]), atol=1e-5)


@each_backend
def test_a_call_past_the_cache_does_not_spoil_the_next_sequence(backend):
    model = lower(CACHED, backend)
    _, model = decoded(model, X[:, :3] * np.nan, 4)  # as a layer gets it from the one before
    y, _ = decoded(model, X[:, :3], 0)
    np.testing.assert_allclose(y, lower(PLAIN, "numpy")(X[:, :3]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_heads": 3}, "divisor of heads=4"),
        ({"rotary": True}, "'rotary' is True"),
        ({"rotary": 10, "n": 12}, "a head has 3"),
        ({"cache_slots": 8}, "needs causal=True"),
        ({"cache_slots": -1}, "from 0 up"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SpecError, match=message):
        layers.MultiHeadAttention(**{"n": 16, "heads": 4} | options)


def test_only_a_layer_with_a_cache_decodes():
    class Parent(Layer):
        attention: layers.MultiHeadAttention
        decodes: bool = static()

        def forward(self, x):
            return x

        @shaped("1 time 16", "int[]", when="decodes")
        def step(self, x, offset):
            return self.attention.decode(x, offset)

    class Misspelled(Parent):
        @shaped(when="decode")
        def step(self):
            return 1

    assert not hasattr(lower(PLAIN, "torch"), "decode")
    assert not hasattr(lower(Parent(PLAIN, False), "torch"), "step")
    with pytest.raises(SpecError, match="Give it cache_slots"):
        lower(Parent(PLAIN, True), "numpy")
    with pytest.raises(SpecError, match="Name one of: decodes"):
        lower(Misspelled(PLAIN, True), "numpy")


def test_the_reference_takes_a_whole_mask_without_a_context():
    model = lower(layers.MultiHeadAttention(4, 2), "numpy")
    x, mask = np.arange(24).reshape(2, 3, 4) / 24, np.tri(3, dtype=bool)
    np.testing.assert_allclose(model(x, mask=np.tile(mask, (2, 2, 1, 1))), model(x, mask=mask))
