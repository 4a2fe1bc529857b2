import pytest
import torch
from torch.testing import assert_close

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import Buffer, Layer, Trainable, buffer, init, ops, shaped, trainable


@ops.primitive(shape=lambda x: x, torch="x @ x")
def squared(x):
    return x @ x


class Precise(Layer):
    """The first result is the only one in the model's own float."""

    mask: Buffer = buffer("32 32", dtype=bool, default=init.bernoulli(0.5))
    weight: Trainable = trainable("32 32", default=init.glorot)
    exact: Trainable = trainable("32 32", default=init.glorot, dtype="float32")
    masked: Trainable = trainable("32 32", default=init.glorot, dtype="float32", mask="mask")

    @shaped("32 32")
    def forward(self, given):
        x, w = ops.astype(given, "float32"), self.exact
        return (
            given @ self.weight,
            x @ w,
            x @ x,
            given @ w,
            x @ self.weight,
            ops.linear(x, w, w[0]),
            ops.relu(x @ self.masked),
            ops.keep_top_k(x, 2) @ w,
            ops.einsum("ij,jk,kl->il", x, w, w),
            ops.tensordot(x, w, 1),
            ops.conv(x[None], w[None]),
            ops.conv(x[None], w[None], w[0]),
            ops.conv_transpose(x[None], w[None], stride=2),
            ops.attention(x, w, w, x),
            ops.attention(x, w, w, x > -1, causal=True),
            ops.scan(lambda carry, row: (ops.tanh(carry @ w + row), None), x[0], x[:2])[0],
            squared(x),
        )


@pytest.mark.parametrize(
    "compiler",
    [None, *(pytest.param(c, marks=pytest.mark.slow) for c in ("aot_eager", "inductor"))],
)
def test_a_named_float32_stays_float32(compiler):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = lower(Precise(), "torch"), torch.randn(32, 32, requires_grad=True)
    call = torch.compile(model, fullgraph=True, backend=compiler) if compiler else model

    def gradients(results):
        return torch.autograd.grad(sum(y.sin().sum() for y in results), [x, *model.parameters()])

    with torch.autocast("cpu", torch.bfloat16):
        usual, *named = call(x)
    expected = model(x)[1:]
    assert usual.dtype == torch.bfloat16
    assert_close(named, list(expected), rtol=1e-5, atol=1e-5)
    assert_close(gradients(named), gradients(expected), rtol=1e-4, atol=1e-3)


def test_only_the_named_product_is_left_alone():
    def products(x):
        half = ops.astype(x, "float16")
        return ops.astype(x @ x, "float32") @ ops.astype(x, "float32"), half @ half

    with torch.autocast("cpu", torch.bfloat16):
        mixed, half = lower(as_layer(products, "1 1"), "torch")(torch.tensor([[17.0]]))
    assert (mixed.item(), half.item(), half.dtype) == (288 * 17, 289, torch.float16)
