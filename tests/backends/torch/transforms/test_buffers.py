"""These also fail when PyTorch changes how it tells that a backward pass is running."""

import pytest
import torch
from specimens import Centre
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from isolayer.backends import lower
from isolayer.layers import BatchNorm, Dropout, Sequential
from isolayer.spec import SpecError

slow = pytest.mark.slow


def checkpointed(model, manner):
    torch.compiler.reset()
    if manner == "reentrant":
        return lambda x: checkpoint(model, x, use_reentrant=True)
    place, _, compiler = manner.partition(" ")
    inner = torch.compile(model, fullgraph=True, backend=compiler) if place == "around" else model

    def call(x):
        return checkpoint(inner, x, use_reentrant=False)

    return torch.compile(call, backend=compiler) if place == "inside" else call


COMPILED = [
    pytest.param(f"{place} {compiler}", marks=slow)
    for place in ("around", "inside")
    for compiler in ("aot_eager", "inductor")
]


def step(call, model):
    torch.manual_seed(0)
    x = torch.randn(8, 3, requires_grad=True)
    y = call(x)
    y.sin().sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()], dict(model.named_buffers())


@pytest.mark.parametrize("manner", ["eager", "reentrant", *COMPILED])
def test_a_checkpoint_assigns_once(manner):
    layers = [BatchNorm(3), *[Dropout(0.25)] * ("inductor" not in manner)]  # it has its own draws
    model, plain = (lower(Sequential(layers), "torch") for _ in range(2))
    assert_close(step(checkpointed(model, manner), model), step(plain, plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("manner", ["eager", "reentrant", *COMPILED])
@pytest.mark.parametrize(
    ("spec", "problem"), [(Centre(3), "a result depends on"), (Dropout(0.5), "repeat a draw")]
)
def test_a_second_pass_that_would_differ_is_refused(manner, spec, problem):
    model = lower(spec, "torch", random="portable")
    with pytest.raises(SpecError, match=problem):
        step(checkpointed(model, manner), model)
