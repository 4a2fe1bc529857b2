import os
import subprocess
import sys

import pytest
import torch

from isolayer.backends import lower
from isolayer.backends.torch import bridge, private
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import TopK
from isolayer.spec import SpecError, ops

X = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))


def test_the_custom_op_passes_opcheck():
    x = X.clone().transpose(1, 2).requires_grad_()
    lower(TopK(k=2), "torch")
    key = next(key for key in bridge._DISPATCHERS if key.startswith("keep_top_k"))
    results = torch.library.opcheck(bridge.run_kernel, ([x], [2], key, "cpu", False))
    assert set(results.values()) == {"SUCCESS"}


def second_derivative(f, x):
    [slope] = torch.autograd.grad((f(x.requires_grad_()) ** 3).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


def dual(f, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(
            torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x)))
        )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f, x: torch.func.vmap(f, in_dims=1)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
        lambda f, x: f(x.transpose(0, 2)),
        lambda f, x: f(x[:1].expand(3, 4, 6)),
        second_derivative,
        dual,
    ],
)
def test_transforms_use_the_kernel_and_agree_with_the_plain_form(transform, routes):
    fast, plain = (lower(TopK(k=2, axis=-1), "torch", kernels=mode) for mode in ("require", "off"))
    torch.testing.assert_close(transform(fast, X.clone()), transform(plain, X.clone()))
    assert routes


def test_an_export_takes_the_plain_form():
    model = lower(TopK(k=2), "torch")
    program = torch.export.export(model, (X,))
    assert "isolayer" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(X), model(X))
    with pytest.raises(SpecError, match="exported program"):
        torch.export.export(lower(TopK(k=2), "torch", kernels="require"), (X,))


@pytest.mark.slow
def test_the_gpu_route_launches_with_the_right_arguments():
    """Triton's own switch sends an ordinary launch to its interpreter, but spoils the process."""
    script = """
import torch
from isolayer import layers, lower
from isolayer.backends.torch.bridge import _DISPATCHERS, run_kernel
lower(layers.TopK(k=9), "torch")
for x in (torch.randn(5, 70), torch.randn(2, 17_000)):
    call = [x], [9], *_DISPATCHERS
    torch.testing.assert_close(run_kernel(*call, "gpu", False), run_kernel(*call, "cpu", False))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_private_test_for_transforms():
    seen = []
    torch.func.vmap(lambda x: seen.append(private.is_transforming()) or x)(X)
    dual(lambda x: seen.append(private.is_transforming()) or x, X)
    assert (seen, private.is_transforming()) == ([True, True], False)


@pytest.mark.parametrize(("width", "expected"), [(6, []), (5000, ["cpu"])])
def test_auto_chooses_by_size_under_compile(width, expected, routes):
    torch.compiler.reset()
    model = torch.compile(lower(TopK(k=2), "torch"), fullgraph=True, backend="aot_eager")
    x = torch.randn(3, width)
    torch.testing.assert_close(model(x), lower(TopK(k=2), "torch", kernels="off")(x))
    assert routes == expected


@pytest.mark.promises
def test_a_kernel_with_a_backward_pass_compiles_for_inference(routes):
    torch.compiler.reset()
    spec = as_layer(lambda x: ops.linear_recurrence(x / 4, x, axis=1), "batch time n")
    fast, plain = (lower(spec, "torch", kernels=mode) for mode in ("require", "off"))
    torch.testing.assert_close(
        torch.compile(fast, fullgraph=True, backend="aot_eager")(X), plain(X)
    )
    assert routes == ["cpu"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_can_still_be_freed_as_fsdp_frees_it(dtype):
    x = torch.arange(4, dtype=dtype)[None].clone()
    assert lower(TopK(k=2), "torch", dtype=dtype, kernels="require")(x).tolist() == [[0, 0, 2, 3]]
    assert x.untyped_storage().resize_(0).size() == 0
