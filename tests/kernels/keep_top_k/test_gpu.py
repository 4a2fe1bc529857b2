"""The Triton source, interpreted and compiled. No GPU is involved."""

import math

import numpy as np
import pytest
import triton
from launches import launch_of
from rows import LARGE_CASES, assert_is_top_k, awkward
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.interpreter import interpret
from isolayer.kernels.keep_top_k import KERNEL
from isolayer.kernels.kernel import MAX_GRID, Layout
from isolayer.kernels.ptx import compile_launch, entry_parameters


@pytest.mark.parametrize("dtype", KERNEL.dtypes)
@pytest.mark.parametrize("by", ["value", "magnitude"])
@pytest.mark.parametrize("shape", [(3, 1), (35, 50), (2, 4099)], ids=str)
def test_interpreted_with_guard_bands(shape, by, dtype):
    x = awkward(shape, dtype)
    for k in {0, shape[1] // 3, 2 * shape[1] // 3, shape[1]}:
        result, mask = np.ones_like(x), np.ones(shape, bool)
        interpret(KERNEL.launch([Layout.of(x)], [k], by=by), [x], [result, mask])
        assert_is_top_k(x, result, mask, k, by)


@pytest.mark.parametrize("shape", [(4, 300), (2, 9000)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_keys_that_differ_only_in_their_last_bits(shape, dtype):
    x = (np.random.default_rng(0).integers(0, 900, shape) * np.finfo(dtype).eps + 1).astype(dtype)
    x[0] *= -1
    result, mask = np.ones_like(x), np.ones(shape, bool)
    interpret(KERNEL.launch([Layout.of(x)], [77], by="value"), [x], [result, mask])
    assert_is_top_k(x, result, mask, 77, "value")


@pytest.mark.parametrize(
    "shape",
    [*(layout.shape for layout, _ in LARGE_CASES), (2**33, 1), (2**26, 64), (1, 2**32)],
    ids=str,
)
def test_the_grid_is_legal_and_covers_every_row(shape):
    launch = KERNEL.launch([Layout(shape, "float32")], [1], by="value")
    assert all(1 <= size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))
    assert (
        0 <= math.prod(launch.grid) * launch.constants["ROWS"] - shape[0] < launch.constants["ROWS"]
    )


@pytest.mark.parametrize("name", ["keep_top_k short", "keep_top_k long"])
def test_it_loads_whole_vectors(name):
    assert "ld.global.v4" in compile_launch(launch_of(name), 90).asm["ptx"]


@pytest.mark.parametrize("integer", ["i32", "i64"])
@pytest.mark.parametrize(("layout", "k"), LARGE_CASES, ids=["wide", "tall"])
def test_it_compiles_with_sizes_passed_at_run_time_as_pytorch_does(layout, k, integer):
    launch = KERNEL.launch([layout], [k], by="value")
    types = ["*fp32", "*fp32", "*u1", integer, integer] + ["constexpr"] * len(launch.constants)
    signature = dict(zip(launch.function.arg_names, types, strict=True))
    source = ASTSource(launch.function, signature, constexprs=dict(launch.constants))
    options = {"num_warps": launch.warps, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    scalars = [p for p in entry_parameters(compiled.asm["ptx"]) if ".ptr" not in p]
    assert len(scalars) == len(launch.sizes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KERNEL.dtypes)
@pytest.mark.parametrize(
    "shape", [(5, 1), (37, 50), (9, 4096), (3, 9001), (2**26, 64), (1, 2**32)], ids=str
)
def test_every_dtype_and_strategy_compiles(shape, dtype):
    assert compile_launch(KERNEL.launch([Layout(shape, dtype)], [1], by="magnitude"), 90).asm[
        "cubin"
    ]
