import dataclasses
import pickle

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run
from kernel_uses import assert_close

from isolayer import init, load, lower, ops, replace, save, state
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Sequential, SparseLinear
from isolayer.spec import SpecError


def places(model, prefix=""):
    found = state(model)
    return [*zip(found[f"{prefix}rows"].tolist(), found[f"{prefix}columns"].tolist(), strict=True)]


@each_framework
@pytest.mark.parametrize("kernels", ["off", "require"])
def test_it_is_the_dense_layer_of_its_connections(backend, kernels):
    ends = [0, 2, 2, -1, 3, 0], [1, 0, 0, -2, 1, -3]  # a repeat, one from the end, and two dropped
    spec = SparseLinear(3, 2, ends, "tanh", values=[1, 0.5, 0.25, -1, np.nan, 9], bias=[0, 0.5])
    dense = Dense(3, 2, "tanh", [[0, 1], [0, 0], [-0.25, 0]], [0, 0.5])
    x = np.random.default_rng(0).normal(size=(2, 3, 3))
    y, found = gradients(lower(spec, backend, kernels=kernels), x)
    expected, slopes = gradients(lower(dense, "torch"), x)
    of_values = [*slopes["weight"][[0, 2, 2, 2], [1, 0, 0, 0]], 0, 0]
    assert_close([y, found["x"], found["values"]], [expected, slopes["x"], np.array(of_values)])


@pytest.mark.parametrize("count", [0, 1, 17, 34, 35])
def test_drawn_connections_are_distinct_and_in_range(count):
    found = places(lower(SparseLinear(5, 7, count), "numpy"))
    assert found == sorted({*found} & {*np.ndindex(5, 7)})
    assert len(found) == count


def test_they_follow_the_seed_and_the_path_and_reach_every_place_alike():
    spec = Sequential([SparseLinear(9, 9, 20), SparseLinear(9, 9, 20)])
    first, again, other = (lower(spec, "numpy", seed=seed) for seed in (0, 0, 1))
    assert places(first, "layers.0.") == places(again, "layers.0.") != places(other, "layers.0.")
    assert places(first, "layers.0.") != places(first, "layers.1.")
    model = lower(SparseLinear(10**5, 10**5, 30_000), "numpy")
    counts = np.histogram2d(model.rows, model.columns, 3, [(0, 10**5)] * 2)[0]
    np.testing.assert_allclose(counts, 30_000 / 9, 0.06)


@pytest.mark.parametrize("edit", [replace, lambda spec, k, x: dataclasses.replace(spec, **{k: x})])
def test_other_sizes_draw_anew(edit):
    found, expected = edit(SparseLinear(50, 4, 9), "n_in", 3), SparseLinear(3, 4, 9)
    assert_close(*(state(lower(spec, "numpy")) for spec in (found, expected)))


def test_it_starts_by_keeping_the_variance():
    x = np.random.default_rng(0).normal(size=(16, 500))
    assert lower(SparseLinear(500, 500, 5000), "numpy")(x).var() == pytest.approx(1, abs=0.1)


@each_backend
def test_a_checkpoint_holds_only_the_connections_and_may_hold_any(backend, tmp_path):
    spec = SparseLinear(1000, 1000, 4)
    model = lower(pickle.loads(pickle.dumps(spec)), backend, kernels="require")
    wild = {
        "rows": [2**31 - 1, -(2**31), 0, 999],
        "columns": [0, 0, 1000, 999],
        "values": [2.0] * 4,
    }
    save(load(lower(spec, "numpy"), state(model) | wild), file := tmp_path / "model.safetensors")
    assert file.stat().st_size < 10_000
    assert run(load(model, file), np.ones((5, 1000))).tolist() == [[0] * 999 + [2]] * 5


@pytest.mark.parametrize(
    ("connections", "message"),
    [
        (7, "'connections' is 7, which is more than fit in 2 x 3"),
        (0.5, "'connections' is 0.5. Give a whole number"),
        (-1, "'connections' is -1"),
        (([0, 1], [0]), "'connections' has 2 rows and 1 columns"),
        (([0.5], [0]), "'connections' is neither"),
        (([0, [1]], [0, 1]), "'connections' is neither"),
        (np.ones((2, 3), bool), "'connections' is neither"),
        ([(0, 0), (0, 1), (1, 1)], "'connections' is neither"),
    ],
)
def test_bad_connections(connections, message):
    with pytest.raises(SpecError, match=message):
        SparseLinear(2, 3, connections)


def test_connections_may_be_unzipped_pairs():
    pairs = [(0, 2), (1, 0), (1, 1)]
    assert places(lower(SparseLinear(2, 3, zip(*pairs, strict=True)), "numpy")) == pairs


@pytest.mark.parametrize("name", ["rows", "columns"])
def test_ends_that_are_given_twice_must_agree(name):
    ends = {"rows": [0, 1], "columns": [2, 0]}
    spec = SparseLinear(2, 3, [*ends.values()], **{name: ends[name]})
    assert places(lower(spec, "numpy")) == [(0, 2), (1, 0)]
    for other in ([1, 1], np.array([1, 1]), [0], init.zeros):
        with pytest.raises(SpecError, match=f"'{name}' differs"):
            SparseLinear(2, 3, [*ends.values()], **{name: other})


@pytest.mark.parametrize("edit", [replace, lambda spec, k, x: dataclasses.replace(spec, **{k: x})])
def test_an_edit_may_give_other_connections(edit):
    spec = edit(SparseLinear(2, 3, ([0, 1], [2, 0])), "connections", ([1], [1]))
    assert places(lower(spec, "numpy")) == [(1, 1)]


def test_lists_of_unequal_length():
    with pytest.raises(SpecError, match=r"'values'.*\[2\].*\[3\]"):
        SparseLinear(2, 3, ([0, 1], [0, 1]), values=[1, 2, 3])
    spec = as_layer(lambda x, v, i: ops.sparse_matmul(x, v, i, i, 3), "n", "k", "int[m]")
    with pytest.raises(SpecError, match=r"rows has .* entries, and values"):
        lower(spec, "torch")(np.ones(2), np.ones(2), np.zeros(3, int))
