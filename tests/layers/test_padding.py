"""Padded sequences: `lengths` of the recurrent layers, and `padding_idx`."""

import pickle

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import nn, torch

from isolayer import layers
from isolayer.backends import load, lower, state
from isolayer.spec import Layer, SpecError, init, replace, shaped

LENGTHS = np.array([2, 5, 1, 4])
X = np.random.default_rng(0).normal(size=(4, 5, 3))
IS_PADDING = (np.arange(5) >= LENGTHS[:, None])[..., None]
each_cell = pytest.mark.parametrize("name", ["GRU", "LSTM"])


@each_cell
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_act_as_packed_sequences(name, reverse):
    peer = getattr(nn, name)(3, 2, batch_first=True, bidirectional=True).double()
    suffix, side = "_l0" + "_reverse" * reverse, int(reverse)
    own = {k.removesuffix(suffix): x for k, x in peer.state_dict().items() if k.endswith(suffix)}
    arrays = {"input_weight": own["weight_ih"].T, "hidden_weight": own["weight_hh"].T}
    if name == "GRU":
        arrays |= {"input_bias": own["bias_ih"], "hidden_bias": own["bias_hh"]}
    else:
        arrays["bias"] = own["bias_ih"] + own["bias_hh"]
    model = load(lower(getattr(layers, name)(3, 2, reverse), "torch", dtype="float64"), arrays)
    starts = torch.randn(1 if name == "GRU" else 2, 2, 4, 2, dtype=torch.float64)

    packed = nn.utils.rnn.pack_padded_sequence(torch.tensor(X), LENGTHS, True, False)
    outputs, last = peer(packed, starts[0] if name == "GRU" else tuple(starts))
    outputs = nn.utils.rnn.pad_packed_sequence(outputs, True)[0].chunk(2, -1)[side]
    expected = outputs, *(x[side] for x in ([last] if name == "GRU" else last))
    found = model.unroll(np.where(IS_PADDING, np.nan, X), *starts[:, side], lengths=LENGTHS)
    torch.testing.assert_close(found, expected)
    for results in (found, expected):
        sum(y.sin().sum() for y in results).backward()
    for ours, theirs in ("input_weight", "weight_ih"), ("hidden_weight", "weight_hh"):
        torch.testing.assert_close(getattr(model, ours).grad, getattr(peer, theirs + suffix).grad.T)


class Padded(Layer):
    cell: Layer

    @shaped("4 5 3")
    def forward(self, x):
        return self.cell(x, LENGTHS)


@each_framework
@each_cell
@pytest.mark.promises
def test_padding_reaches_no_result_or_gradient(backend, name):
    model = lower(Padded(getattr(layers, name)(3, 2, reverse=name == "GRU")), backend)
    upstream = np.where(IS_PADDING, np.nan, 1)
    expected, slopes = gradients(model, X)
    y, found = gradients(model, np.where(IS_PADDING, [np.nan, np.inf, 1e38], X), upstream, "eager")
    np.testing.assert_allclose(y, expected, 1e-5, 1e-6)
    assert not (y * IS_PADDING).any()
    assert not (found["x"] * IS_PADDING).any()
    for path, slope in slopes.items():
        np.testing.assert_allclose(found[path], slope, 1e-5, 1e-6)


@each_cell
def test_an_empty_row_keeps_its_state_and_an_impossible_length_shows(name):
    model, hidden = lower(getattr(layers, name)(3, 2), "numpy"), X[:, 0, :2]
    outputs, last, *_ = model.unroll(X, hidden, lengths=[0, 6, -1, 5])
    assert not outputs[0].any()
    np.testing.assert_array_equal(last[0], hidden[0])
    assert np.isnan(outputs[1:3]).all()
    assert np.isnan(last[1:3]).all()
    np.testing.assert_allclose(outputs[3], model.unroll(X, hidden)[0][3])


@pytest.mark.parametrize("row", [1, -3, np.int64(0)])
def test_the_padding_vector_gets_no_gradient(row):
    weight, indices = np.float32(X[:, 0]), torch.tensor([[1, 0, 1], [3, 1, 0]])
    peer = nn.Embedding.from_pretrained(torch.tensor(weight), freeze=False, padding_idx=int(row))
    model = lower(layers.Embedding(4, 3, weight, padding_idx=row), "torch")
    found, expected = model(torch.stack([indices, indices - 4])), peer(indices.expand(2, 2, 3))
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(model.weight.grad, peer.weight.grad)


@pytest.mark.parametrize("backend", ["torch", "numpy"])
def test_the_padding_vector_starts_as_zeros(backend):
    def zero_rows(model):
        return [np.flatnonzero(~x.any(1)).tolist() for x in state(model).values()]

    class Both(Layer):
        first: Layer
        second: Layer

        @shaped("int[n]")
        def forward(self, indices):
            return self.first(indices) + self.second(indices)

    spec = layers.Embedding(4, 3, init.glorot, padding_idx=-1)
    assert not run(lower(spec, backend), [3]).any()
    assert zero_rows(pickle.loads(pickle.dumps(lower(spec, backend)))) == [[3]]
    assert zero_rows(lower(Both(spec, replace(spec, "padding_idx", 1)), backend)) == [[3], [1]]
    assert zero_rows(lower(replace(spec, "padding_idx", None), backend)) == [[]]


@pytest.mark.parametrize("row", [4, -5, 1.0, True])
def test_a_bad_padding_idx_is_named(row):
    with pytest.raises(SpecError, match=r"'padding_idx' is .* from -4 to 3"):
        layers.Embedding(4, 3, padding_idx=row)
