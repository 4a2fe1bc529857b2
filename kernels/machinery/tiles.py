"""Loads and stores for the Triton kernels, which compute in at least float32."""

import triton
import triton.language as tl


@triton.jit
def read(pointers, mask):
    values = tl.load(pointers, mask=mask, other=0)
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def write(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
