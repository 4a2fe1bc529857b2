"""`cond`, `while_loop` and `associative_scan`, in every mode of every framework."""

from typing import NamedTuple

import numpy as np
import pytest
from frameworks import each_framework, gradients
from installed import torch
from modes import MODES, run_all

from isolayer import (
    Buffer,
    Layer,
    Trainable,
    buffer,
    child,
    init,
    lower,
    ops,
    shaped,
    state,
    trainable,
)
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense
from isolayer.spec import MethodWarning, SpecError


def root_if_positive(x, scale):
    return ops.cond(x.min() > 0, lambda a: ops.sqrt(a) * scale, lambda a: -a, x)


def doubled(x, max_steps):
    """One more step would divide by 0."""

    def step(state):
        return {"x": 8 * state["x"] / (8 - state["x"].max()) * (1 - state["x"].max() / 8) * 2}

    return ops.while_loop(lambda s: s["x"].max() < 8, step, {"x": x}, max_steps)["x"]


def collatz(x):
    def step(state):
        n, count = state
        return ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return x * ops.while_loop(lambda state: state[0] > 1, step, (x.astype(int).sum(), 0))[1]


class Affine(NamedTuple):
    factor: object
    term: object


def recurrence(x):
    def after(earlier, later):
        term = earlier.term * later.factor + later.term * ops.ones_like(later.term)
        return Affine(earlier.factor * later.factor, term)

    return ops.associative_scan(after, Affine(ops.full_like(x, 2), x), axis=-1).term


def floats(*values):
    return np.array(values, np.float32)


BRANCHES, SCAN = as_layer(root_if_positive, "n", ""), as_layer(recurrence, "... time")
# The spec, its inputs, its outputs and the gradients of their sum.
CASES = {
    "true": (BRANCHES, [floats(1, 4), floats(2)[0]], [[2, 4]], [[1, 0.5], 3]),
    "false, beside a NaN": (BRANCHES, [floats(0, -4), floats(2)[0]], [[0, 4]], [[-1, -1], 0]),
    "ends by itself": (
        as_layer(lambda x: doubled(x, 1000), "n"),
        [floats(1, 2)],
        [[4, 8]],
        [[4, 4]],
    ),
    "ends at its bound": (
        as_layer(lambda x: doubled(x, x.shape[0]), "n"),
        [floats(0.5, 0.25)],
        [[2, 1]],
        [[4, 4]],
    ),
    "never turns": (
        as_layer(lambda x, y: ops.while_loop(lambda a: a < 0, lambda a: a / y, x, 5), "", ""),
        [floats(1)[0], floats(0)[0]],
        [1],
        [1, 0],
    ),
    "unbounded, on ints": (as_layer(collatz, "n"), [floats(2, 4)], [[16, 32]], [[8, 8]]),
    "five pairs": (SCAN, [floats([1, 0, 1, 0, 1])], [[[1, 2, 5, 10, 21]]], [[[31, 15, 7, 3, 1]]]),
    "one pair": (SCAN, [floats(3)], [[3]], [[1]]),
    "no pair": (SCAN, [floats()], [[]], [[]]),
}


@pytest.fixture(scope="module", params=MODES)
def results(request):
    backend = request.param.partition("-")[0]
    return run_all(request.param, {k: (lower(c[0], backend), c[1]) for k, c in CASES.items()})


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_every_mode(results, name):
    for found, expected in zip(results[name], CASES[name][2:], strict=True):
        for got, wanted in zip(found, expected, strict=True):
            assert got.shape == np.shape(wanted)
            np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_reference(name):
    spec, inputs, [output], _ = CASES[name]
    np.testing.assert_allclose(lower(spec, "numpy")(*inputs), output)


class Skipping(Layer):
    gain: Trainable = trainable("2", default=init.normal(1.0))

    @child
    def block(self):
        return Dense(2, 2, "tanh")

    @shaped("batch 2")
    def forward(self, x):
        x = ops.cond(x.sum() > 0, self.block, lambda a: a * self.gain, x)
        return ops.while_loop(lambda a: abs(a).max() > 1.5, lambda a: self.block(a) + a / 2, x, 6)


@each_framework
def test_the_trainables_of_an_untaken_branch_get_zeros_and_not_none(backend):
    _, found = gradients(lower(Skipping(gain=[1, 1]), backend), -np.ones((1, 2), np.float32))
    assert found["gain"].tolist() == [-1, -1]
    assert found["block.weight"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.promises
def test_conformance_judges_a_layer_that_calls_children_in_them(checked):
    report = checked(Skipping(), checks=["values", "gradients", "compiled"], examples=6)
    assert report.ok, str(report)
    assert all(result.judged for result in report.results)


@each_framework
def test_a_gradient_through_an_unbounded_loop_is_an_error(backend):
    def grown(x):
        return ops.while_loop(lambda a: a.sum() < 8, lambda a: a + x, ops.zeros_like(x))

    with pytest.raises(Exception, match="has no max_steps"):
        gradients(lower(as_layer(grown, "n"), backend), floats(1, 2))
    stopped = as_layer(lambda x: ops.stop_gradient(grown(x)) * x, "n")
    assert gradients(lower(stopped, backend), floats(1, 2))[1]["x"].tolist() == [3, 6]


def test_pytorch_maps_an_unbounded_loop_and_follows_its_tangents():
    def cubed(x):
        start = 0, ops.ones_like(x)
        return ops.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), start)[1]

    model, x = lower(as_layer(cubed, "n"), "torch"), torch.tensor([1.0, 2.0])
    assert torch.func.jvp(model, (x,), (torch.ones(2),))[1].tolist() == [3, 12]
    mapped = torch.vmap(model)(torch.stack([x, -x]).requires_grad_())
    assert mapped.tolist() == [[1, 8], [-1, -8]]
    with pytest.raises(SpecError, match="has no max_steps"):
        mapped.sum().backward()


def rebinding(x):
    hidden = x[0]

    def step(_, entry):
        nonlocal hidden
        hidden = hidden + entry
        return None, hidden

    return ops.scan(step, None, x)[1]


def writing(x):
    memory = {"seen": ops.zeros(2)}

    def step(_, entry):
        memory["seen"][0] += entry
        return None, memory["seen"].sum()

    return ops.scan(step, None, x)[1]


def counting(x):
    turn = 0

    def step(a):
        nonlocal turn
        turn += 1
        return a + turn

    return ops.while_loop(lambda a: a.sum() < 8, step, x)


@pytest.mark.parametrize(
    ("function", "variable"), [(rebinding, "hidden"), (writing, "memory"), (counting, "turn")]
)
def test_a_step_that_changes_an_outer_variable_gets_a_warning(function, variable):
    with pytest.warns(MethodWarning, match=f"the step changes `{variable}") as caught:
        lower(as_layer(function, "n"), "numpy")
    assert {each.filename for each in caught} == {__file__}


@pytest.mark.filterwarnings("error")
def test_a_step_may_read_outer_variables_and_change_a_copy():
    def function(x):
        table, gain = [x, 2 * x], 0.5

        def step(_, entry):
            own = ops.copy(table[1])
            own[0] = entry
            return None, gain * own.sum() + x[0]

        return ops.scan(step, None, x)[1]

    assert lower(as_layer(function, "n"), "numpy")([1, 2]).tolist() == [3.5, 4]


class Counting(Layer):
    branched: Buffer = buffer("", default=256.0)
    looped: Buffer = buffer("", default=256.0)

    @shaped("")
    def forward(self, x):
        self.branched.assign(ops.cond(x > 0, lambda n: n + x, lambda n: n, self.branched))
        self.looped.assign(ops.while_loop(lambda n: n < 259, lambda n: n + x, self.looped, 5))
        return x


def test_a_buffer_that_sums_through_them_is_kept_wide():
    model = lower(Counting(), "torch", dtype="bfloat16")
    model(1.0)
    assert {name: float(x) for name, x in state(model).items()} == {"branched": 257, "looped": 259}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.cond(x > 0, ops.abs, ops.abs, x), r"bool\[3\], but must be one bool"),
        (lambda x: ops.cond(x[0] > 0, x, -x), "if_true is no function"),
        (
            lambda x: ops.cond(x[0] > 0, ops.abs, ops.argsort, x),
            r"if_true returns float\[3\], but if_false returns int\[3\]",
        ),
        (
            lambda x: ops.cond(x[0] > 0, lambda: {"a": x}, lambda: {"b": x})["a"],
            r"\{'a': float\[3\]\}, but if_false returns \{'b': float\[3\]\}",
        ),
        (
            lambda x: ops.while_loop(lambda a: a[0] > 0, lambda a: a[1:], x),
            r"turns the state float\[3\] into float\[2\]",
        ),
        (lambda x: ops.while_loop(ops.sum, ops.abs, x), r"condition is float\[\], but must be"),
        (lambda x: ops.while_loop(ops.any, ops.abs, x, 2.5), "must be a whole number"),
        (lambda x: ops.associative_scan(ops.less, x), "`combine` turns two of float"),
        (lambda x: ops.associative_scan(lambda a, b: a * x, x), "any number of pairs"),
    ],
)
def test_a_mistake_is_named_with_its_line(function, message):
    with pytest.raises(SpecError, match=rf"(?s){message}.*test_branches_and_loops.py:\d+"):
        lower(as_layer(function, "3"), "numpy")
