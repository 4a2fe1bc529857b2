"""The Triton source, interpreted and compiled. No GPU is involved."""

import math

import numpy as np
import pytest
from rows import LARGE_CASES, assert_is_top_k, awkward

from isolayer.kernels.keep_top_k import KERNEL
from isolayer.kernels.machinery.interpreter import interpret
from isolayer.kernels.machinery.kernel import MAX_GRID, Layout
from isolayer.kernels.machinery.ptx import compile_launch
from isolayer.kernels.machinery.workloads import launch_of


@pytest.mark.parametrize("dtype", KERNEL.dtypes)
@pytest.mark.parametrize("by", ["value", "magnitude"])
@pytest.mark.parametrize("shape", [(3, 1), (35, 50), (2, 4099)], ids=str)
def test_interpreted_with_guard_bands(shape, by, dtype):
    x = awkward(shape, dtype)
    for k in {0, shape[1] // 3, 2 * shape[1] // 3, shape[1]}:
        result, mask = np.ones_like(x), np.ones(shape, bool)
        interpret(KERNEL.launch([Layout.of(x)], [k], by=by), [x], [result, mask])
        assert_is_top_k(x, result, mask, k, by)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_row_in_parts_gives_its_ties_to_the_first_of_them(dtype):
    x = awkward((2, 16_411), dtype)
    x[1] = -1
    for k in (0, 9000):
        result, mask = np.ones_like(x), np.ones(x.shape, bool)
        launch = KERNEL.launch([Layout.of(x)], [k], by="value")
        assert launch.grid[0] > len(x)
        interpret(launch, [x], [result, mask])
        assert_is_top_k(x, result, mask, k, "value")


@pytest.mark.parametrize("shape", [(4, 300), (2, 9000), (2, 17_000)], ids=str)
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
    rows, parts = (launch.constants.get(name, 1) for name in ("ROWS", "PARTS"))
    assert 0 <= math.prod(launch.grid) * rows / parts - shape[0] < rows
    part = launch.constants.get("PART", shape[1])
    assert 0 <= parts * part - shape[1] < part


@pytest.mark.parametrize("name", ["keep_top_k short", "keep_top_k long"])
def test_it_loads_whole_vectors(name):
    assert "ld.global.v4" in compile_launch(launch_of(name), 90).asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KERNEL.dtypes)
@pytest.mark.parametrize(
    "shape", [(5, 1), (37, 50), (9, 4096), (3, 9001), (2**26, 64), (1, 2**32)], ids=str
)
def test_every_dtype_and_strategy_compiles(shape, dtype):
    assert compile_launch(KERNEL.launch([Layout(shape, dtype)], [1], by="magnitude"), 90).asm[
        "cubin"
    ]
