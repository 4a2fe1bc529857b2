import pytest
import torch
from specimens import Centre

from isolayer.backends import lower
from isolayer.backends.torch.transforms import is_exporting
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dropout
from isolayer.spec import ops


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.promises)]
)
@pytest.mark.parametrize("spec", [Centre(3), Dropout(0.5)], ids=["buffer", "stream"])
def test_a_compiled_gradient_uses_the_value_from_before_the_assignment(spec, compiler):
    torch.compiler.reset()
    plain, model = (lower(spec, "torch", random="portable") for _ in range(2))
    compiled, x = torch.compile(model, fullgraph=True, backend=compiler), torch.ones(8, 3)
    for _ in range(2):
        got, expected = (
            torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (compiled, plain)
        )
        torch.testing.assert_close(got, expected)


def test_compiling_is_told_apart_from_exporting():
    class Flag(torch.nn.Module):
        def forward(self, x):
            return x + is_exporting()

    torch.compiler.reset()
    x = torch.zeros(())
    assert Flag()(x) == torch.compile(Flag(), fullgraph=True, backend="eager")(x) == 0
    for strict in (False, True):
        assert torch.export.export(Flag(), (x,), strict=strict).module()(x) == 1


def image(x):
    return ops.reshape(x, (1, 8, 8, 1))


GATHERS = {
    "embedding": lambda x, i: ops.take(x, i, 0),
    "columns": lambda x, i: ops.take(x, i, 1).T,
    "max_pool": lambda x, i: ops.tile(ops.max_pool(image(x), 2)[0, :, :, 0], 2),
}


def results(call, *inputs):
    found = call(*inputs)
    floats = [x for x in inputs if x.is_floating_point()]
    total = sum(y.sin().sum() for y in found)
    return found, torch.autograd.grad(total, floats, materialize_grads=True)


def assert_inductor_agrees(function):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = lower(as_layer(function, "8 8", "8 8", "8", "int[5]"), "torch")
    floats = [torch.randn(shape, requires_grad=True) for shape in ((8, 8), (8, 8), (8,))]
    inputs = *floats, torch.tensor([1, 3, 3, 0, 7])
    # That later pass hides the fault in graphs as small as these.
    compiled = torch.compile(model, fullgraph=True, options={"reorder_for_peak_memory": False})
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        results(compiled, *inputs), results(model, *inputs), rtol=1e-3, atol=1e-3
    )


@pytest.mark.promises
@pytest.mark.parametrize("name", GATHERS)
def test_inductor_waits_for_the_scatter_of_a_gradient(name):
    def function(x, w, row, indices):
        fixed = ops.stop_gradient(w)
        gathered = GATHERS[name]((x @ w) * fixed, indices) @ w
        return gathered, (w @ x) * fixed * ops.stop_gradient(row)

    assert_inductor_agrees(function)


@pytest.mark.promises
@pytest.mark.parametrize("scatter", [ops.scatter_add, ops.scatter])
def test_inductor_waits_for_a_scatter(scatter):
    def function(x, w, row, indices):
        return (w * row) @ x, (scatter(ops.zeros_like(x), indices, row) * w) @ x

    assert_inductor_agrees(function)


@pytest.mark.promises
@pytest.mark.parametrize("extreme", [ops.max, ops.min])
def test_inductor_finds_the_winners_of_a_16_bit_operand(extreme):
    torch.compiler.reset()
    torch.manual_seed(0)
    spec = as_layer(lambda x, w: extreme(x * ops.tanh(x) + w, 0), "m n", "n")
    compiled = torch.compile(lower(spec, "torch", dtype="bfloat16"), fullgraph=True)
    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((330, 7), (7,)))
    compiled(x, w).sum().backward()
    assert x.grad.isfinite().all()
    torch.testing.assert_close(w.grad, torch.ones_like(w))
