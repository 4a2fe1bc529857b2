"""How the CPU kernels use Numba, and functions that LLVM can vectorise where libm's stop it."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from isolayer.spec.ir.values import Array

f32, i32 = np.float32, np.int32
u64 = np.uint64  # for an index, which Numba then does not check for a sign
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_HALF_ROOT_2_BITS = 0x3F35_04F3

inlined = numba.njit(forceinline=True, **_OPTIONS)


class _Cache(FunctionCache):
    """Numba's own raises on a damaged file or a full disk. This uses its private names."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)  # Numba would load its whole compiler, in half a second
            return self._load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*entry)


def compiled(function: Callable[..., Any]) -> Any:
    """Cached on disk, if there is a folder that can be written."""
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher


@inlined
def exp_of_negative(x: Any) -> Any:
    """For a float32 that is 0 or less."""
    shifted = x * f32(1 / np.log(2)) + f32(_ROUNDER)
    twos = shifted - f32(_ROUNDER)
    rest = x - twos * f32(_LN2_HIGH) - twos * f32(_LN2_LOW)
    # In pairs, since each step of Horner's rule would wait for the one before.
    square = rest * rest
    low, middle = f32(1 / 2) + rest * f32(1 / 6), f32(1 / 24) + rest * f32(1 / 120)
    high = f32(1 / 720) + rest * f32(1 / 5040)
    series = f32(1) + (rest + square * (low + square * middle + square * square * high))
    power = i32(i32(f32(shifted).view(i32) + i32(127)) << i32(23)).view(f32)
    return f32(0) if x < f32(-80) else series * power


@inlined
def log1p_of_small(x: Any) -> Any:
    """For a float32 from -0.3 to 1, by the series of 2 atanh."""
    z = x / (f32(2) + x)
    q = z * z
    series = f32(2 / 9) + q * (f32(2 / 11) + q * (f32(2 / 13) + q * f32(2 / 15)))
    return z * (f32(2) + q * (f32(2 / 3) + q * (f32(2 / 5) + q * (f32(2 / 7) + q * series))))


@inlined
def log(x: Any) -> Any:
    """For a positive, normal float32. NaN and infinity give NaN."""
    bits = f32(x).view(i32)
    twos = i32(i32(bits - i32(_HALF_ROOT_2_BITS)) >> i32(23))
    near_one = i32(bits - i32(twos << i32(23))).view(f32)
    return f32(twos) * f32(np.log(2)) + log1p_of_small(near_one - f32(1)) + (x - x)


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    """Asks for its cache line, and reads nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return types.void(types.int64), generate


@intrinsic
def ones_in(typer: Any, bits: Any) -> Any:
    """How many of 64 bits are set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate


@intrinsic
def _transpose_tile(
    typer: Any, source: Any, source_step: Any, target: Any, target_step: Any
) -> Any:
    """Of 8 x 8 float32s, between addresses. LLVM would move them one by one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, lanes = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.IntType(32), 8)

        def row(place: Any, index: int) -> Any:
            address, step = place
            start = builder.add(address, builder.mul(step, step.type(index)))
            return builder.inttoptr(start, floats.as_pointer())

        rows = [builder.load(row(arguments[:2], index), align=4) for index in range(8)]
        for gap in (1, 2, 4):  # swaps the corners of ever larger squares
            first = [8 + lane - gap if lane & gap else lane for lane in range(8)]
            for top in (index for index in range(8) if not index & gap):
                pair = rows[top], rows[top + gap]
                rows[top] = builder.shuffle_vector(*pair, lanes(first))
                rows[top + gap] = builder.shuffle_vector(*pair, lanes([at + gap for at in first]))
        for index, values in enumerate(rows):
            builder.store(values, row(arguments[2:], index), align=4)

    return types.void(*[types.int64] * 4), generate


@inlined
def transpose(source: Array, target: Array, rows: int, columns: int) -> None:
    """Copies the top left corner of a float32 matrix whose rows are dense."""
    whole_rows, whole_columns = rows - rows % 8, columns - columns % 8
    across, down = source.strides[0], target.strides[0]
    for row in range(0, whole_rows, 8):
        for column in range(0, whole_columns, 8):
            start = np.int64(source.ctypes.data) + row * across + 4 * column
            _transpose_tile(
                start, across, np.int64(target.ctypes.data) + column * down + 4 * row, down
            )
    for row in range(0 if whole_columns < columns else whole_rows, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[column, row] = source[row, column]
