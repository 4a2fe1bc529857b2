"""Branches and loops under `torch.compile`. These also fail when a private function changes."""

import io

import pytest
import torch
from installed import onnxruntime

from isolayer import Layer, Trainable, child, init, lower, ops, shaped, trainable
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import GRU, Dense, TopK
from isolayer.spec import SpecError

pytestmark = pytest.mark.promises


@ops.custom_gradient(lambda upstream, y, x: 3 * upstream)
def steep(x):
    return ops.tanh(x)


class Nested(Layer):
    """Its step has a branch, a loop, a child, a kernel, ints and a gradient of its own."""

    gain: Trainable = trainable("4", default=init.normal(1.0))

    @child
    def cell(self):
        return Dense(4, 4, "tanh")

    @child
    def top(self):
        return TopK(k=3)

    @shaped("batch time 4")
    def forward(self, x):
        def step(carry, row):
            hidden, count = carry
            hidden = ops.cond(
                row.sum() > 0, self.cell, lambda h: h * self.gain, steep(hidden) + row
            )
            hidden = ops.while_loop(lambda h: abs(h).max() > 1, lambda h: h / 2, hidden, 4)
            return (self.top(hidden), count + 1), hidden * count / x.shape[1]

        return ops.scan(step, (ops.zeros((x.shape[0], 4)), 0), x, axis=1, reverse=True)[1]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def slopes(call, model, x):
    x = x.clone().requires_grad_()
    y = call(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def test_the_graph_does_not_grow_with_the_length_and_serves_any():
    sizes = []

    def counting(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    model = lower(GRU(4, 4), "torch")
    for length in 8, 500:
        torch.compiler.reset()
        torch.compile(model, backend=counting, fullgraph=True)(torch.ones(2, length, 4))
    assert sizes[0] == sizes[1]
    compiled = torch.compile(model, backend=counting, fullgraph=True, dynamic=True)
    for length in 3, 9, 40:
        x = torch.randn(2, length, 4)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(sizes) == 3


@pytest.mark.parametrize(
    ("backend", "kernels"),
    [("inductor", "require"), pytest.param("aot_eager", "off", marks=pytest.mark.slow)],
)
def test_nested_control_flow_gives_the_eager_numbers_for_each_length(backend, kernels):
    model = lower(Nested(), "torch", kernels=kernels)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for length in 7, 12, 3:
        x = torch.randn(2, length, 4)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            torch.testing.assert_close(slopes(compiled, model, x), slopes(model, model, x))


def test_another_model_of_the_class_runs_on_its_own_weights():
    call = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=True)
    first, x = lower(GRU(4, 4), "torch"), torch.randn(2, 6, 4)
    for model in first, type(first)(seed=1):
        torch.testing.assert_close(call(model, x), model(x))


def test_both_passes_follow_autocast():
    model, x = lower(GRU(4, 4), "torch"), torch.randn(2, 6, 4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    got, expected = (slopes(torch.autocast("cpu")(f), model, x) for f in (compiled, model))
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)
    assert not torch.equal(got[0], model(x)) and torch.equal(got[0], expected[0])


class Dropping(Layer):
    @child
    def cell(self):
        return Dense(4, 4)

    @shaped("time 4")
    def forward(self, x):
        return ops.scan(lambda _, row: (None, self.cell(row)), None, x)[1]


def test_a_module_of_the_users_that_draws_is_not_run_twice():
    model, x = lower(Dropping(), "torch"), torch.ones(6, 4, requires_grad=True)
    model.cell = torch.nn.Dropout(0.5)
    y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and 0 < y.count_nonzero() < 24


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_python_float_that_only_the_step_reads_is_followed(backend):
    model, x = lower(Dropping(), "torch"), torch.randn(6, 4)
    model.cell = torch.nn.LayerNorm(4)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for model.cell.eps in 0.5, 3.0:
        torch.testing.assert_close(slopes(compiled, model, x), slopes(model, model, x))


class Repeating(Dropping):
    """Its child runs in a branch inside a loop, in that loop, in another, and after them."""

    @shaped("time 4")
    def forward(self, x):
        def step(_, row):
            return None, self.cell(ops.cond(row[0] > 0, self.cell, ops.sin, row))

        x = ops.scan(step, None, x)[1]
        return self.cell(ops.while_loop(lambda a: a.max() < 9, self.cell, x, 2))


def test_a_python_float_may_be_read_in_several_loops():
    model, x = lower(Repeating(), "torch"), torch.randn(6, 4)
    model.cell = torch.nn.LayerNorm(4, eps=0.5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(slopes(compiled, model, x), slopes(model, model, x))


def test_a_hook_that_breaks_the_graph_runs_at_each_turn():
    model, x, seen = lower(Repeating(), "torch"), torch.randn(6, 4), []
    model.cell.register_forward_hook(lambda cell, given, y: seen.append(y.detach()))
    expected, calls = slopes(model, model, x), len(seen)
    torch.testing.assert_close(slopes(torch.compile(model, backend="eager"), model, x), expected)
    torch.testing.assert_close(seen[calls:], seen[:calls])


@pytest.mark.slow
def test_a_step_that_draws_compiles_for_any_length():
    def function(x):
        y = ops.scan(lambda _, entry: (None, ops.dropout(entry, 0.25)), None, x)[1]
        return y + ops.random.normal(y.shape)

    spec = as_layer(function, "n")
    model, other = (lower(spec, "torch", random="portable") for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in torch.randn(9), torch.randn(12):
        torch.testing.assert_close(slopes(compiled, model, x), slopes(other, other, x))


def test_an_unbounded_loop_compiles_and_refuses_only_the_backward_pass():
    spec = as_layer(lambda x: ops.while_loop(lambda a: a.sum() < 8, lambda a: 2 * a, x), "n")
    compiled = torch.compile(lower(spec, "torch"), backend="aot_eager", fullgraph=True)
    y = compiled(torch.ones(2, requires_grad=True))
    assert y.tolist() == [4, 4]
    with pytest.raises(SpecError, match="has no max_steps"):
        y.sum().backward()


def grown(x):
    x = ops.cond(x.sum() > 0, lambda a: a, lambda a: -a, x)
    return ops.while_loop(lambda a: a.sum() < 8, lambda a: 2 * a, x, 3)


def test_an_export_keeps_both_branches_and_the_loop():
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(lower(as_layer(grown, "2"), "torch"), (torch.ones(2),)), file
    )
    loaded = torch.export.load(file).module()
    assert loaded(torch.tensor([-1.0, -2])).tolist() == [4, 8]
    assert loaded(torch.tensor([0.25, 0])).tolist() == [2, 0]


@pytest.mark.slow
def test_so_does_onnx_for_any_size(tmp_path):
    start = onnxruntime.InferenceSession  # which skips the test if it is missing
    model, file = lower(as_layer(grown, "n"), "torch").eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.ones(2),), file, dynamic_shapes=[{0: "n"}], verbose=False)
    for x, expected in ([-1.0, -2, 0], [4, 8, 0]), ([0.25, 0], [2, 0]):
        assert start(file).run(None, {"a": torch.tensor(x).numpy()})[0].tolist() == expected
