import math

import numpy as np
import pytest
from specimens import Centre

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import Layer, SpecError, ops, shaped
from isolayer.spec.ir.graph import Apply, Call
from isolayer.spec.tracing.tracer import trace


def forward(spec):
    return trace(spec).methods[spec]["forward"]


def graph_of(spec):
    return next(iter(forward(spec).graphs.values()))


def op_names(spec):
    return [node.op.name for node in graph_of(spec).nodes if isinstance(node, Apply)]


class Lookup(Layer):
    @shaped("int[batch time]")
    def forward(self, tokens):
        return ops.one_hot(tokens, 4)


class Residual(Layer):
    inner: Layer

    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize(
    ("spec", "entries", "dtype"),
    [
        (Sequential([Dense(3, 2)]), ("...", 3), "float"),
        (Sequential([ops.relu, TopK(k=1), Dense(3, 2)]), ("...", 3), "float"),
        (Sequential([Residual(Sequential([Centre(5)]))]), ("batch", 5), "float"),
        (Sequential([Sequential([Lookup()]), Dense(4, 2)]), ("batch", "time"), "int"),
    ],
)
def test_a_forward_without_shaped_takes_its_shapes_from_its_child(spec, entries, dtype):
    [parameter] = forward(spec).parameters
    assert (parameter.pattern.entries, parameter.pattern.dtype) == (entries, dtype)
    calls = [node for node in graph_of(spec).nodes if isinstance(node, Call)]
    assert len(calls) == sum(isinstance(layer, Layer) for layer in spec.layers)


def test_a_method_is_traced_once_for_each_mode_that_it_reads():
    seen = []

    class Logged(Layer):
        reads_mode: bool

        @shaped("...")
        def forward(self, x):
            seen.append(self.training if self.reads_mode else None)
            return x

    plain = Logged(False)
    model = lower(Sequential([plain, plain, Logged(True)]), "torch")
    model(np.ones(2))
    assert seen == [None, False, True]


@pytest.mark.parametrize(
    ("function", "shapes", "result"),
    [
        (
            lambda x: ops.reshape(x, (x.shape[0], -1)),
            ["..."],
            "float[x.shape[0], prod(x.shape[1:])]",
        ),
        (lambda x: ops.sum(x > 0, -1), ["... 3"], "int[...]"),
        (lambda x, i: x * i, ["n 1", "int[4]"], "float[x.shape[0], 4]"),
        (lambda i: i * 0.5, ["int[2]"], "float[2]"),
        (lambda x: ops.sum(np.float64(2) ** x, np.int64(0)), ["2 3"], "float[3]"),
        (lambda x: x if x.dtype == float and x.dtype != int else x > 0, ["2"], "float[2]"),
        (lambda x: ops.astype(x.shape[0], int) > 1, ["n"], "bool[]"),
        (lambda i: i / i, ["int[2]"], "float[2]"),
        (lambda b: b * b, ["bool[2]"], "bool[2]"),
        (lambda x: ops.astype(x, "float16") * 0.1, ["2"], "float16[2]"),
        (lambda x: ops.astype(x, "float32") * x, ["2"], "wide[2]"),
    ],
)
def test_types(function, shapes, result):
    [value] = graph_of(as_layer(function, *shapes)).results
    assert repr(value.type).replace("a.", "x.") == result


def test_flattening_and_restoring_needs_no_check_of_sizes():
    def round_trip(x):
        return ops.reshape(ops.reshape(x, (math.prod(x.shape[:-1]), 3)), x.shape)

    assert graph_of(as_layer(round_trip, "... 3")).requirements == []


def test_a_limit_is_checked_at_build_time_where_it_can_be():
    with pytest.raises(SpecError, match=r"TopK at layers\.1.*k=4 is above.*3 >= 4"):
        trace(Sequential([Dense(2, 3), TopK(k=4, axis=-1)]))


def test_dead_code_is_dropped_and_each_node_knows_its_line():
    def function(x):
        ops.exp(x)
        return ops.tanh(x)

    [node] = graph_of(as_layer(function, "n")).nodes
    assert (node.op.name, node.line.number) == ("tanh", function.__code__.co_firstlineno + 2)


def test_where_guards_only_branches_that_need_it():
    assert op_names(as_layer(lambda x: ops.where(x > 0, x, 0.1 * x), "n")) == [
        "greater",
        "multiply",
        "where",
    ]
    assert "stop_gradient" in op_names(as_layer(lambda x: ops.where(x > 0, ops.log(x), 0), "n"))


def test_the_reference_runs_the_method_on_real_values():
    seen = []
    model = lower(as_layer(lambda x: seen.append(repr(x)) or x, "n"), "numpy")
    model([1, 2])
    assert seen[-1] == "Tensor(float[2], [1. 2.])"
