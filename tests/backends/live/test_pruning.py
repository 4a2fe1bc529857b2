"""`prune` and `regrow`."""

import numpy as np
import pytest
from frameworks import each_backend, each_framework, run, stored, to_numpy, train_with_adamw
from installed import jax, tf, torch

from isolayer.backends import lower, prune, regrow, state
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
