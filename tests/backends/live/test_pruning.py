"""`prune` and `regrow`."""

import numpy as np
import pytest
from frameworks import (
    each_backend,
    each_framework,
    gradients,
    run,
    stored,
    tensor,
    to_numpy,
    train_with_adamw,
)
from installed import jax, tf, torch

from isolayer.backends import load, lower, prune, regrow, state
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import SpecError, init

WEIGHT = np.float32([[1, -8], [-2, 7], [5, 3], [4, -6]])
SPEC = Sequential([MaskedDense(4, 2, init.ones, weight=WEIGHT), MaskedDense(2, 2, init.ones)])
X = np.ones((1, 4), np.float32)


def kept(model):
    return sorted(abs(WEIGHT[state(model)["layers.0.mask"]]))


@each_backend
def test_the_smallest_go_and_are_stored_as_zero(backend):
    model = prune(lower(SPEC, backend), 0.5)
    assert kept(model) == [5, 6, 7, 8]
    assert state(model)["layers.1.mask"].sum() == 2
    assert np.array_equal(stored(model, "layers.0.weight"), WEIGHT * (abs(WEIGHT) > 4))
    assert kept(prune(model, 0.25)) == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("sparsity", "options", "expected"),
    [
        (0, {}, [1, 2, 3, 4, 5, 6, 7, 8]),
        (1, {}, []),
        (0.3, {}, [4, 5, 6, 7, 8]),
        (np.float32(0.5), {"scope": "global"}, [3, 4, 5, 6, 7, 8]),
        (0.5, {"group": 2}, [2, 5, 6, 8]),
        (0.5, {"group": 4, "only": "layers.0"}, [4, 5, 7, 8]),
        (0.5, {"block": (2, 1)}, [4, 5, 7, 8]),
        (0.5, {"block": (3, 2)}, [4, 6]),
        (1, {"only": ["layers.1.weight"]}, [1, 2, 3, 4, 5, 6, 7, 8]),
    ],
)
def test_patterns(sparsity, options, expected):
    assert kept(prune(lower(SPEC, "numpy"), sparsity, **options)) == expected


@pytest.mark.parametrize("options", [{}, {"scope": "global"}, {"group": 4}, {"block": (4, 2)}])
def test_regrowing_keeps_the_pattern_and_every_connection(options):
    model = prune(lower(MaskedDense(16, 8, init.ones), "numpy"), 0.75, **options)
    before = state(model)["mask"]
    after = state(regrow(model, 0.5, **options))["mask"]
    assert (after.mean(), (before & ~after).sum()) == (0.5, 0)
    if "group" in options:
        assert set(after.reshape(4, 4, 8).sum(1).ravel()) == {2}
    if "block" in options:
        assert set(after.reshape(4, 4, 4, 2).sum((1, 3)).ravel()) == {0, 8}
    assert np.array_equal(state(regrow(model, 0.9, **options))["mask"], after)


@each_framework
def test_in_the_middle_of_training_what_regrows_starts_at_zero(backend):
    model = train_with_adamw(prune(train_with_adamw(lower(SPEC, backend), X, 1), 0.5), X, 1)
    before, y = state(model), run(model, X)
    model = regrow(model, 0)
    assert np.array_equal(run(model, X), y)
    assert np.array_equal(stored(model, "layers.0.weight"), before["layers.0.weight"])
    assert state(train_with_adamw(model, X, 2))["layers.0.weight"].all()


def test_momentum_under_a_mask_does_not_come_back():
    model = lower(SPEC, "torch")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for sparsity in (0, 0.5):
        optimizer.zero_grad()
        prune(model, sparsity)(X).sum().backward()
        optimizer.step()
    absent = ~state(model)["layers.0.mask"]
    assert stored(model, "layers.0.weight")[absent].all()
    assert not stored(regrow(model, 0), "layers.0.weight")[absent].any()


@each_framework
def test_nothing_is_compiled_again(backend):
    model, traces = lower(SPEC, backend), []

    def counted(function):
        return lambda *given: traces.append(1) or function(*given)

    if backend == "torch":
        torch.compiler.reset()
        call = torch.compile(lambda m, x: m(x), backend=counted(lambda g, _: g), fullgraph=True)
    else:
        call = (jax.jit if backend == "jax" else tf.function)(counted(lambda m, x: m(x)))
    x = torch.tensor(X) if backend == "torch" else tf.constant(X) if backend == "tensorflow" else X
    for change, sparsity in ((prune, 0), (prune, 0.5), (regrow, 0.25), (prune, 0.75)):
        model = change(model, sparsity)
        assert to_numpy(model, call(model, x))[0, 0] == pytest.approx(run(model, X)[0, 0])
    assert len(traces) == 1


@pytest.mark.parametrize("change", [prune, regrow])
@pytest.mark.parametrize(
    ("sparsity", "options", "fragment"),
    [
        *((share, {}, "from 0 to 1") for share in (-0.1, 90, np.nan, "2:4", None, True)),
        (0.5, {"scope": "all"}, '"layer" or "global"'),
        (0.5, {"group": 4}, r"layers\.1\.mask, of shape \[2, 2\], do not divide"),
        (0.5, {"group": 2, "block": (2, 2)}, "drop one"),
        (0.5, {"block": 2}, "rows and columns"),
        (0.5, {"only": "layers.2"}, "There are: layers.0.weight"),
        *((0.5, {"only": only}, "takes paths") for only in (0, [0], SPEC.layers[0])),
    ],
)
def test_bad_input_leaves_the_model_unchanged(change, sparsity, options, fragment):
    model = prune(lower(SPEC, "torch"), 0.25)
    before = state(model)
    with pytest.raises(SpecError, match=fragment):
        change(model, sparsity, **options)
    np.testing.assert_equal(state(model), before)


def test_a_model_with_no_mask():
    with pytest.raises(SpecError, match=r"no masked weight in Dense\. Use MaskedDense"):
        prune(lower(Dense(2, 2), "numpy"), 0.5)


@pytest.mark.parametrize("convert", [float, np.float32, lambda x: torch.tensor(x)])
def test_a_float32_share_removes_no_extra_weight(convert):
    share = convert(0.99)
    assert state(prune(lower(MaskedDense(10, 10, init.ones), "numpy"), share))["mask"].sum() == 1


def test_only_takes_globs_and_the_other_paths_of_a_shared_layer():
    shared = MaskedDense(2, 2, init.ones)
    spec = Sequential([shared, Sequential([MaskedDense(2, 2, init.ones), shared])])

    def emptied(only):
        arrays = state(prune(lower(spec, "numpy"), 1, only=only))
        return [path for path, x in arrays.items() if path.endswith("mask") and not x.any()]

    assert emptied("*.layers.?") == emptied("layers.1") == ["layers.1.layers.0.mask"]
    assert emptied("layers.1.layers.1") == emptied("*.layers.1.w*") == ["layers.0.mask"]
    assert len(emptied("*.weight")) == 2
    with pytest.raises(SpecError, match=r"no masked weight at '\*\.bias'"):
        emptied(["layers.0", "*.bias"])


@pytest.mark.parametrize("sparsity", np.linspace(0, 1, 13))
def test_the_choice_is_that_of_a_stable_sort(sparsity):
    rng = np.random.default_rng(0)
    weight, mask = rng.choice([0, 1, -1, 2, np.inf, np.nan], (6, 8)), rng.random((6, 8)) < 0.7
    scores = rng.choice([-np.inf, -1, 0, 1, np.inf], (6, 8))
    spec, count = MaskedDense(6, 8, mask, weight=weight), round(48 * (1 - sparsity))

    def first(*keys):
        return np.isin(np.arange(48), np.lexsort([-x.ravel() for x in keys])[:count]).reshape(6, 8)

    sizes = np.where(np.isnan(weight), np.inf, abs(weight))
    assert np.array_equal(prune(lower(spec, "numpy"), sparsity).mask, first(sizes, 1 * mask) & mask)
    grown = regrow(lower(spec, "numpy"), sparsity, scores={"weight": scores})
    assert np.array_equal(grown.mask, first(scores, 1 * mask) | mask)


SCORES = {"layers.0.weight": abs(WEIGHT), "layers.1.weight": np.full((2, 2), 6.5, np.float32)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 6, 7, 8]),
        ({"scope": "global"}, [7, 8]),
        ({"group": 2}, [2, 5, 6, 8]),
        ({"block": (2, 1)}, [4, 5, 7, 8]),
        ({"only": "layers.1"}, []),
    ],
)
def test_the_highest_scores_regrow(options, expected):
    assert kept(regrow(prune(lower(SPEC, "numpy"), 1), 0.5, scores=SCORES, **options)) == expected


@each_framework
def test_scores_are_any_frameworks_and_what_regrows_starts_at_zero(backend):
    scores = {path: tensor(backend, -x) for path, x in SCORES.items()}
    model = prune(lower(SPEC, "torch"), 0.5)
    with torch.no_grad():
        model.layers[0].weight += 100  # as momentum moves the masked entries too
    assert kept(regrow(model, 0.25, scores=scores)) == [1, 2, 5, 6, 7, 8]
    assert not stored(model, "layers.0.weight")[abs(WEIGHT) <= 2].any()


@pytest.mark.parametrize(
    ("scores", "fragment"),
    [
        (WEIGHT, "Give a dict"),
        ({}, r"no scores for layers\.0\.weight"),
        ({"layers.0.weight": WEIGHT}, r"no scores for layers\.1\.weight"),
        (SCORES | {"layers.0.bias": [1, 2]}, "'layers.0.bias', which is no masked weight"),
        (SCORES | {0: WEIGHT}, "0, which is no masked weight"),
        (SCORES | {"layers.0.weight": WEIGHT.T}, r"shape \[2, 4\]. Give them the weight's, \[4, 2"),
        (SCORES | {"layers.0.weight": WEIGHT * np.nan}, "hold NaN"),
        (SCORES | {"layers.0.weight": None}, "no array of numbers"),
    ],
)
def test_bad_scores_leave_the_model_unchanged(scores, fragment):
    model = prune(lower(SPEC, "numpy"), 0.5)
    with pytest.raises(SpecError, match=fragment):
        regrow(model, 0, scores=scores)
    assert kept(model) == [5, 6, 7, 8]


@each_framework
def test_a_spare_model_gives_the_dense_gradient(backend):
    model = prune(lower(SPEC, backend), 0.5)
    arrays = state(model)
    dense = regrow(load(lower(SPEC, backend), arrays), 0)
    y, slopes = gradients(dense, X)
    np.testing.assert_allclose(y, run(model, X), 1e-6)
    expected = X.T * arrays["layers.1.weight"].sum(1), (X @ arrays["layers.0.weight"]).T * [1, 1]
    for at, slope in enumerate(expected):
        np.testing.assert_allclose(slopes[f"layers.{at}.weight"], slope, 1e-6)
    np.testing.assert_equal(state(model), arrays)
