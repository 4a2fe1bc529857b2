from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from rows import assert_is_top_k, awkward

from isolayer.kernels.keep_top_k import INFINITY_BITS, cpu
from isolayer.kernels.machinery.threads import Threads


def check(x, k, by="value", threads=2):
    before, result, mask = x.tobytes(), np.ones_like(x), np.ones(x.shape, bool)
    cpu.run(x, result, mask, k, by, Threads(threads))
    assert_is_top_k(x, result, mask, k, by)
    assert x.tobytes() == before


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data(), st.sampled_from([*INFINITY_BITS]), st.sampled_from(["value", "magnitude"]))
def test_any_bit_pattern(data, dtype, by):
    shape = data.draw(arrays.array_shapes(max_dims=2, max_side=40))
    x = data.draw(arrays.arrays(f"i{np.dtype(dtype).itemsize}", shape)).view(dtype)
    with np.errstate(invalid="ignore"):
        check(x, data.draw(st.integers(0, shape[-1])), by)


STYLES = {
    "normal": lambda x: x,
    "awkward": lambda x: awkward(x.shape),
    "sorted": np.sort,
    "reversed": lambda x: -np.sort(x),
    "constant": np.ones_like,
    "mostly zero": lambda x: np.maximum(x - 2, 0),
    "mostly NaN": lambda x: np.where(x < 1, np.nan, x),
    "offset": lambda x: x + 1e4,
    "any scale": lambda x: x * np.logspace(-30, 30, len(x))[:, None],
    "neighbouring floats": lambda x: 1 + np.round(x) * 2.0**-23,
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shape", [(301, 700), (9, 30_011)])
def test_each_kind_of_row_on_several_threads(style, shape):
    x = STYLES[style](np.random.default_rng(0).normal(size=shape)).astype("float32")
    for k in (1, shape[1] // 3, shape[1] - 1):
        check(x, k)


@pytest.mark.parametrize("k", [-1, 4])
def test_k_out_of_range_reads_no_stray_memory(k):
    with pytest.raises(ValueError, match="k is above"):
        check(np.ones((2, 3), "float32"), k)


def test_several_threads_may_call_it_at_once():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: check(awkward((64, 4096), seed=seed), 100), range(8)))
