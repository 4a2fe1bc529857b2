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


@pytest.mark.parametrize("name", ["standardize", "batch_norm"])
@pytest.mark.parametrize("shape", [(1, 2, 3, 4), (2, 3, 1, 4), (2, 1, 3, 2, 4)], ids=str)
def test_an_axis_of_size_one_may_have_any_stride(name, shape):
    model = lower(as_layer(NORMS[name], " ".join(map(str, shape)), "4"), "torch")
    x, upstream = torch.randn((2, *shape), generator=torch.Generator().manual_seed(0))

    def gradients(x, upstream):
        given = x.detach().requires_grad_(), torch.ones(4, requires_grad=True)
        return torch.autograd.grad(model(*given), given, upstream)

    def with_odd_strides(x):
        return x.as_strided(
            shape, [step if n > 1 else 1 for n, step in zip(shape, x.stride(), strict=True)]
        )

    def channels_first(x):
        return x.movedim(-1, 1).contiguous().movedim(1, -1)

    for first, second in (with_odd_strides, channels_first), (channels_first, with_odd_strides):
        torch.testing.assert_close(gradients(first(x), second(upstream)), gradients(x, upstream))
