"""A method gives what plain Python and NumPy give, or its author is told.

The reference runs on the same `Tensor`, so the judge here is NumPy itself.
"""

import dataclasses
import math
import operator
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from catalogue import CHECKED
from frameworks import each_backend, each_framework, run
from hypothesis import given, settings
from hypothesis import strategies as st

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Sequential
from isolayer.spec import Layer, MethodWarning, SpecError, ops, shaped, static
from isolayer.spec.tracing.tracer import trace

pytestmark = pytest.mark.filterwarnings("error::isolayer.spec.MethodWarning")
X = np.arange(6, dtype=np.float32).reshape(2, 3)
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def method_of(lines, library):
    source = "def method(x):\n" + "".join(f"    {line}\n" for line in lines)
    exec(source, scope := {"__name__": "user", "ops": library, "math": math})
    return scope["method"]


def both_results(lines, backend, x=X, shape="batch 3"):
    found = run(lower(as_layer(method_of(lines, ops), shape), backend), x)
    return found, method_of(lines, np)(x.copy())


def assert_like_numpy(*details):
    np.testing.assert_allclose(*both_results(*details), 1e-6)


LEAD = "*lead, n = x.shape"


@each_framework
@pytest.mark.parametrize(
    "line",
    [
        "return x * len(lead)",
        "return ops.sum(x, axis=len(lead) - 1)",
        "return x * math.prod(lead[:1])",
        "return ops.zeros(lead[::-1])",
        "return ops.zeros((lead[0], n))",
        "return x + ops.ones([1 for _ in lead] + [n])",
        "rows, n = x.shape; return ops.reshape(x, (n, rows))",
    ],
)
def test_counting_the_axes_of_an_ellipsis_works_only_where_it_is_one(backend, line):
    assert_like_numpy([LEAD, line], backend, CUBE[0], "... 4")
    with pytest.raises(SpecError, match=r"<string>:2 counts or picks the axes of `\.\.\.`"):
        both_results([LEAD, line], backend, CUBE, "... 4")


@each_framework
@pytest.mark.parametrize(
    "line",
    [
        "return ops.reshape(x, (*lead, 2, n // 2))",
        "return ops.reshape(x, [math.prod(lead), n]) / math.prod(x.shape)",
        "return ops.zeros(tuple(lead) + x.shape[-1:]) + (x.shape[:-1] == tuple(lead))",
    ],
)
def test_unpacked_axes_build_other_shapes_at_any_rank(backend, line):
    assert_like_numpy([LEAD, line], backend, CUBE, "... 4")


def test_an_unpacked_ellipsis_is_no_size_to_compare():
    with pytest.raises(SpecError, match="stands for all the axes"):
        trace(as_layer(method_of([LEAD, "return x * (lead[0] == 2)"], ops), "... 4"))


@pytest.mark.parametrize("name", CHECKED)
def test_no_ready_made_layer_counts_axes(name):
    methods = (method for own in trace(CHECKED[name]).methods.values() for method in own.values())
    graphs = (graph for method in methods for graph in method.graphs.values())
    assert not [r for graph in graphs for r in graph.requirements if "counts" in r.message]


@each_backend
def test_nearest_takes_points_of_any_rank_from_a_plain_function(backend):
    model = lower(Sequential([lambda x: ops.nearest(x, 1)[0]]), backend)
    assert run(model, [[0], [1], [3]]).tolist() == [[1], [1], [4]]
    assert run(model, [[[0], [2]]]).tolist() == [[[4], [4]]]


@each_framework
@pytest.mark.parametrize(
    "size",
    ["2 ** -n", "n ** -2", "n ** -n", "(n + 1) ** (n - 1)", "n ** 0.5", "2 ** n", "0.5 ** n"],
)
def test_powers_of_a_size(backend, size):
    assert_like_numpy(["n = x.shape[0]", f"return x * {size}"], backend)


@each_backend
@pytest.mark.parametrize(
    "use",
    [
        "x * 2 ** n",
        "x / 2 ** n",
        "x * n ** 6",
        "x / n ** 6",
        "x * (2 ** n - 1)",
        "x / -(n * 2 ** n + 2 ** n)",
    ],
)
def test_powers_of_a_size_that_no_integer_holds(backend, use):
    assert_like_numpy(["n = x.shape[0]", f"return {use}"], backend, np.ones((70, 3), np.float32))


@each_framework
def test_a_whole_power_whose_exponent_turns_negative_is_refused(backend):
    with pytest.raises(SpecError, match="Make the base a float"):
        both_results(["return x * 2 ** (x.shape[0] - 3)"], backend)


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("number", [2.0, 1.5, -0.5, np.float32(2), np.array(2), math.inf, math.nan])
def test_a_size_compares_with_a_float_as_an_int_does(relation, number):
    compare = getattr(operator, relation)

    def limited(x):
        ops.require(compare(x.shape[0], number), "unmet")
        return x

    def is_met(rows):
        try:
            lower(as_layer(limited, "n"), "torch")(np.ones(rows))
        except SpecError as error:
            assert "unmet" in str(error)
            return False
        return True

    assert [*map(is_met, range(4))] == [compare(rows, number) for rows in range(4)]


@pytest.mark.parametrize("test", ["x.shape[0] == 2.0", "(x.shape[0] > 1) == True"])
def test_such_a_comparison_steers_no_branch(test):
    with pytest.raises(SpecError, match="known only at run time"):
        trace(as_layer(method_of([f"return x if {test} else -x"], ops), "batch 3"))


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: np.random.default_rng().normal()]
)
def test_a_drawn_number_does_not_become_a_constant(draw):
    for function in (lambda x: x * draw(), lambda x: ops.leaky_relu(x, abs(draw()))):
        with pytest.raises(SpecError, match="other numbers each time"):
            trace(as_layer(function, "n"))


def test_a_draw_that_steers_a_branch_is_warned_of_and_a_seeded_one_is_not():
    with pytest.warns(MethodWarning, match="global generator"):
        trace(as_layer(lambda x: x if random.random() < 2 else -x, "n"))

    def seeded(x):
        np.random.seed(0)
        return x * np.random.rand()

    assert lower(as_layer(seeded, "n"), "numpy")([1]) == np.random.RandomState(0).rand()


@dataclasses.dataclass
class Configuration:
    scales: list


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda scales: scales, lambda held: held[0]),
        (lambda scales: ({"a": scales},), lambda held: held[0]["a"][0]),
        (Configuration, lambda held: held.scales[0]),
        (lambda scales: SimpleNamespace(scales=scales), lambda held: held.scales[0]),
    ],
)
def test_a_static_does_not_follow_later_edits(hold, read):
    class Scaled(Layer):
        held: object = static()

        def forward(self, x):
            return x * read(self.held)

    spec = Scaled(hold(scales := [2.0]))
    scales[0] = 5.0
    assert lower(spec, "numpy")([1]) == 2


def test_work_in_call_counts_in_a_child_and_is_refused_at_the_top():
    class Scaling(Layer):
        doubles: bool

        def __call__(self, x):
            return super().__call__(2 * x if self.doubles else x)

        @shaped("n")
        def forward(self, x):
            return x + 1

    assert lower(Sequential([Scaling(True)]), "numpy")([1]) == 3
    assert lower(Scaling(False), "numpy")([1]) == 2
    with pytest.raises(SpecError, match="Move that work into `forward`"):
        trace(Scaling(True))


@pytest.mark.parametrize(
    ("lines", "number", "problem"),
    [
        (["out.T[0] = 0"], 3, "nothing reads"),
        (["flat = ops.reshape(out, (-1,))", "for i in (0, 1): flat[i] = 9"], 4, "nothing reads"),
        (["parts = [out]", "for part in parts: part += 1", "out = parts[0]"], 4, "nothing reads"),
        (["row = out[0]", "row *= 2"], 4, "nothing reads"),
        (["def clear(y): y[0] = 0", "clear(ops.flip(out))"], 3, "nothing reads"),
        (["view = out.T", "view[0] = 7", "out = out + view.T"], 4, "<string>:5 reads"),
        (["row = out[0]", "out[0] = 7", "out = out + row"], 4, "<string>:5 reads"),
        (["a, b = out[0], out[1]", "out[0] = b", "out[1] = a"], 4, "<string>:5 reads"),
    ],
)
def test_a_write_that_would_go_further_in_numpy_is_warned_of(lines, number, problem):
    with pytest.warns(MethodWarning, match=problem) as caught:
        trace(as_layer(method_of(["out = x * 1", *lines, "return out"], ops), "2 3"))
    assert [each.lineno for each in caught] == [number]


@each_framework
@pytest.mark.parametrize(
    "lines",
    [
        ["for _ in range(3): out += x; out *= 2"],
        ["out[0] += 1", "out[:, 1:] *= 2"],
        ["state = x * 1", "for _ in range(2): out = out + state; state += 1"],
        ["first = out[..., :1]", "out[..., 1:] = 5", "out = out + first"],
        ["old = ops.copy(out[0])", "out[0] = 7", "out = out + old"],
        ["picked = out[[1, 0]]", "out[0] = 7", "out = out + picked"],
        ["out = out[[1, 0]]", "out[0] = 7"],
        ["a, b = ops.split(out, 2)", "a[0] = 7", "out = a * b"],
        ["flat = ops.reshape(out, (-1,))", "flat[1] = 9", "out = flat"],
    ],
)
def test_a_write_that_means_the_same_is_not(backend, lines):
    assert_like_numpy(["out = x * 1", *lines, "return out"], backend, X, "2 3")


def test_nor_is_adding_to_a_tensor_that_another_name_keeps():
    method = method_of(["before = x", "x += 1", "return x * before"], ops)
    assert lower(as_layer(method, "n"), "numpy")([2]) == 6


NAMES = st.sampled_from("abc")
VALUES = [
    *("{} * 2", "{} + {}", "ops.copy({})", "{}[[2, 0, 1]]", "{}.T", "ops.flip({}, 0)"),
    *("ops.reshape({}, (3, 3))", "ops.swapaxes({}, 0, 1)", "{}"),
    *("{} * 2 ** -n", "{} * n ** 2", "{} + (n - 7) // 2", "{} + (1 - n) % 3", "{} / n ** 0.5"),
]
STATEMENTS = [
    *(f"{{}} = {value}" for value in VALUES),
    *("{}[0] = 5", "{}[:, 1] = {}[2] * 1", "{}[1:] += 1", "{}.T[2] = 0"),
    *("row = {}[0]", "row = {}[:, 2]", "{} = {} + row"),
]
PROGRAMS = st.lists(
    st.builds(str.format, st.sampled_from(STATEMENTS), NAMES, NAMES, NAMES), min_size=2, max_size=6
)


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_drawn_programs_give_numpys_result_or_a_warning(count):
    x, outcomes = np.arange(15, dtype=np.float32).reshape(5, 3), []
    start = ["n = x.shape[0]", "a, b, c, row = x[:3] * 1, x[:3] - 4, x[:3] ** 2, x[0] * 1"]

    @settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @given(PROGRAMS)
    def compare(lines):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MethodWarning)
            got, expected = both_results([*start, *lines, "return a + 3 * b + 9 * c"], "torch", x)
        is_warned = any(each.category is MethodWarning for each in caught)
        outcomes.append((is_warned, np.allclose(got, expected, 1e-5)))
        assert any(outcomes[-1])

    compare()
    assert outcomes.count((False, True)) > count / 3
    assert count < 1000 or (True, False) in outcomes


def test_a_transpose_that_numpy_would_take_further_is_pointed_out():
    with pytest.warns(MethodWarning, match=r"NumPy reverses all\. Write \.mT"):
        found, _ = both_results(["return x.T"], "numpy", CUBE, "a b c")
    np.testing.assert_array_equal(found, CUBE.swapaxes(1, 2))
    assert_like_numpy(["return x.T"], "numpy")


def test_asking_whether_a_run_time_size_is_an_int_is_pointed_out():
    def for_tuple(x):
        return x * isinstance(x.shape[0], tuple)

    def for_int(x):
        return x * isinstance(x.shape[0], int)

    trace(as_layer(for_tuple, "batch 3"))
    trace(as_layer(for_int, "2 3"))
    with pytest.warns(MethodWarning, match=r"the size a?.*shape\[0\]: .* it is no int"):
        trace(as_layer(for_int, "batch 3"))
