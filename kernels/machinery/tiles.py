"""Loads, stores and products for the Triton kernels, which compute in at least float32."""

import triton
import triton.language as tl


@triton.jit
def read(pointers, mask):
    values = tl.load(pointers, mask=mask, other=0)
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def write(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def product(left, right, has_row, has_column, count, left_step, right_step, STEP: tl.constexpr):
    """A tile of a product, from pointers to the start of its rows and of its columns."""
    inner = tl.arange(0, STEP).to(tl.int64)
    left, right = left + inner[None, :] * left_step, right + inner[:, None] * right_step
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    stride = tl.full((), STEP, tl.int64)
    for done in range(0, count, STEP):
        is_left = tl.arange(0, STEP) < count - done
        rows = tl.load(left, mask=has_row & is_left[None, :], other=0)
        columns = tl.load(right, mask=is_left[:, None] & has_column, other=0)
        total = tl.dot(rows, columns, total, input_precision="ieee")  # which 16 bits ignore
        left, right = left + stride * left_step, right + stride * right_step
    return total
