import pytest
import torch
from specimens import Centre

from isolayer.backends import lower
from isolayer.backends.torch.fences import is_exporting
from isolayer.layers import Dropout


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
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
