"""The tiled search is exact, whether or not its matrix product can be trusted."""

import numpy as np
import pytest
from frameworks import FRAMEWORKS, each_backend, each_framework, gradients, run
from installed import tf, torch
from sklearn import neighbors as sklearn

from isolayer.backends import lower
from isolayer.backends.runtime import neighbors
from isolayer.layers import Dense, NearestNeighbors, Sequential
from isolayer.spec import SpecError

N, WIDTH, K = 700, 12, 5
NORMAL = np.random.default_rng(0).normal(size=(N, WIDTH))
CLOUDS = {
    "normal": NORMAL,
    "far from the origin": NORMAL + 1e4,
    "distant clusters": NORMAL + 1e4 * (np.arange(N) % 2)[:, None],
    "ties and duplicates": np.round(NORMAL / 3),
    "a NaN and an infinity": np.vstack([NORMAL[2:], NORMAL[0] * np.nan, NORMAL[1] * np.inf]),
}


def by_differences(points):
    with np.errstate(invalid="ignore"):
        distances = np.square(points[:, None].astype(float) - points).sum(-1)
    order = np.argsort(np.where(np.isnan(distances), np.inf, distances), stable=True)
    indices = order[order != np.arange(N)[:, None]].reshape(N, -1)[:, :K]
    return np.take_along_axis(distances, indices, 1), indices


@pytest.mark.parametrize(
    ("backend", "kernels"), [*((b, "off") for b in FRAMEWORKS), ("torch", "require")]
)
@pytest.mark.parametrize("cloud", CLOUDS)
def test_it_equals_a_search_by_differences(backend, kernels, cloud):
    assert N * N * WIDTH > neighbors.TILE
    points = CLOUDS[cloud].astype(np.float32)
    distances, indices = run(lower(NearestNeighbors(K), backend, kernels=kernels), points)
    expected = by_differences(points)
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(distances, expected[0], 1e-5)


@each_backend
def test_it_equals_scikit_learns(backend):
    sets = NORMAL.astype(np.float32).reshape(2, -1, WIDTH)
    distances, indices = run(lower(NearestNeighbors(K), backend), sets[:, :40], sets[::-1])
    for at in range(2):
        search = sklearn.NearestNeighbors(n_neighbors=K, algorithm="kd_tree").fit(sets[1 - at])
        lengths, expected = search.kneighbors(sets[at, :40])
        np.testing.assert_array_equal(indices[at], expected)
        np.testing.assert_allclose(distances[at], lengths**2, 1e-5)


@pytest.mark.parametrize("with_xla", [True, False])
def test_tensorflow_compiles_the_tiles(with_xla):
    unknown_size = {"input_signature": [tf.TensorSpec([None, WIDTH])]}
    options = {"jit_compile": True} if with_xla else unknown_size
    model = lower(NearestNeighbors(K), "tensorflow", kernels="off")
    search = tf.function(lambda points: model(points), autograph=False, **options)
    for cloud in ("normal", "distant clusters"):
        points = CLOUDS[cloud].astype(np.float32)
        np.testing.assert_array_equal(search(points)[1], by_differences(points)[1])


@each_framework
def test_gradients_reach_the_network_and_are_finite_at_a_duplicate(backend):
    network = Sequential(
        [Dense(1, 1, weight=[[2]], bias=None), NearestNeighbors(1), lambda y: y[0]]
    )
    y, found = gradients(lower(network, backend), [[0], [0], [3]])
    assert y.ravel().tolist() == [0, 0, 36]
    assert found["x"].ravel().tolist() == [-24, 0, 24]
    assert found["layers.0.weight"].item() == 36


@each_backend
def test_too_few_points(backend):
    model = lower(NearestNeighbors(3), backend)
    for sets in ([NORMAL[:3]], [NORMAL[:9], NORMAL[:2]], [NORMAL[:0]]):
        with pytest.raises(SpecError, match="too few points for k=3"):
            model(*sets)
    assert run(model, NORMAL[:0], NORMAL[:3])[1].shape == (0, 3)
    assert run(model, np.ones((0, 4, 2)))[0].shape == (0, 4, 3)


def test_an_export_holds_no_op_of_ours():
    model, x = lower(NearestNeighbors(2), "torch"), torch.randn(9, 3)
    program = torch.export.export(model, (x,))
    assert "isolayer" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(x), model(x))


def test_tensorflow_with_an_unknown_number_of_sets():
    model, x = (
        lower(NearestNeighbors(2), "tensorflow", kernels="off"),
        NORMAL[:18, :2].reshape(2, 9, 2),
    )
    function = tf.function(model, [tf.TensorSpec([None, 9, 2])], autograph=False)
    np.testing.assert_array_equal(function(x.astype(np.float32))[1], model(x)[1])
