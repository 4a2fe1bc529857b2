import pytest
import torch
from specimens import Centre

from isolayer.backends import lower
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
