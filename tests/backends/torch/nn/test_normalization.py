import pytest
import torch

from isolayer import layers
from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

NORMS = {
    "standardize": lambda x, s: ops.standardize(x, s, s, s, s),
    "batch_norm": lambda x, s: ops.batch_norm(x, s, s, s, s)[0],
    "layer_norm": lambda x, s: ops.layer_norm(x, s, s),
    "group_norm": lambda x, s: ops.group_norm(x, 1, s, s),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("view", [lambda s: s[:1].expand(4), lambda s: s[::2]])
def test_a_norms_parameters_may_have_any_strides(name, view):
    def gradients(arrange):
        x, s = torch.arange(12.0).reshape(3, 4).square().requires_grad_(), torch.arange(1.0, 9)
        s = arrange(view(s)).requires_grad_()
        y = lower(as_layer(NORMS[name], "3 4", "4"), "torch")(x, s)
        return torch.autograd.grad(y.sin().sum(), (x, s))

    torch.testing.assert_close(gradients(lambda s: s), gradients(torch.Tensor.contiguous))


@pytest.mark.parametrize("shape", [(3, 2, 6), (1, 2, 3, 6), (1, 2, 2, 1, 2, 6)], ids=str)
@pytest.mark.parametrize("norm", [layers.BatchNorm(6), layers.GroupNorm(2, 6)], ids=str)
def test_a_compiled_norm_can_be_flattened(norm, shape):
    torch.compiler.reset()
    spec, x = layers.Sequential([norm, layers.Flatten()]), torch.randn(shape, requires_grad=True)
    y = torch.compile(lower(spec, "torch"), backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    expected = lower(spec, "numpy")(x.detach().numpy(), training=True)
    torch.testing.assert_close(y, torch.tensor(expected).float(), rtol=1e-3, atol=1e-4)
