"""These also fail when the private parts of Triton's interpreter change."""

import numpy as np
import pytest
import triton
import triton.language as tl
from launches import scheduled
from triton.language.extra.libdevice import rsqrt

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.guards import StrayAccessError
from isolayer.kernels.machinery.interpreter import interpret
from isolayer.kernels.machinery.ptx import compile_launch

X = np.arange(8, dtype="float32")


@triton.jit
def center(source, target, shift, IN_PLACE: tl.constexpr):
    offsets = tl.arange(0, 8)
    values = tl.load(source + offsets)
    tl.store((source if IN_PLACE else target) + offsets + shift, values - tl.sum(values, 0) / 8)


def centring(shift=0, in_place=False):
    return scheduled(lambda x, y: Launch(center, 1, {"shift": shift, "IN_PLACE": in_place}), X)


def test_a_kernel_can_be_interpreted_and_then_compiled(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    np.testing.assert_array_equal(*interpret(centring(), [X]), X - 3.5)
    assert compile_launch(centring(), 0, 80).asm["cubin"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"shift": 1}, "writes outside the result .* at offset 8 of 8"),
        ({"shift": -1}, "at offset -1 of 8"),
        ({"shift": 2**40}, "writes outside"),
        ({"in_place": True}, r"writes \[0\] of x .* an input"),
    ],
)
def test_a_stray_write_is_refused_before_it_happens(fault, message):
    with pytest.raises(StrayAccessError, match=f"in center, it .*{message}.*tl.store"):
        interpret(centring(**fault), [X])


def test_scratch_memory_in_place_of_an_input_is_refused():
    def launch(x, y):
        view = Layout((2, 4), x.dtype)
        return Launch(center, 1, {"shift": 0, "IN_PLACE": False}, arrays=[view, y])

    with pytest.raises(StrayAccessError, match=r"reads scratch memory .* nothing has been written"):
        interpret(scheduled(launch, X), [X])


def test_bfloat16_is_computed_and_rounded_as_a_float():
    third = tl.constexpr(1 / 3)

    @triton.jit
    def arithmetic(source, target):
        values = tl.load(source + tl.arange(0, 8))
        product = values * values + tl.full((8,), 1, tl.bfloat16)
        tl.store(target + tl.arange(0, 8), rsqrt(product.to(tl.float32)) * third)

    x = (X / 7).astype("bfloat16")
    [found] = interpret(scheduled(lambda x, y: Launch(arithmetic, 1), x), [x])
    product = (x * x + np.ones((), x.dtype)).astype("float32")
    np.testing.assert_array_equal(found, (1 / np.sqrt(product) / 3).astype(x.dtype))


def test_a_zeroed_sum_of_16_bit_floats_is_held_in_float32():
    @triton.jit
    def count(source, target):
        tl.atomic_add(target, 1 if tl.program_id(0) else 2048)

    x = np.ones(1, "float16")
    [found] = interpret(scheduled(lambda x, y: Launch(count, 5, zeroed=[y]), x), [x])
    assert (found.dtype, found.item()) == (x.dtype, 2052)


def test_block_pointers():
    @triton.jit
    def copy(source, target, CHECKED: tl.constexpr):
        given = tl.make_block_ptr(source, (8,), (1,), (0,), (16,), (0,))
        values = tl.load(given, boundary_check=CHECKED)
        tl.store(target + tl.arange(0, 16), values, mask=tl.arange(0, 16) < 8)

    def copied(checked):
        return interpret(scheduled(lambda x, y: Launch(copy, 1, {"CHECKED": checked}), X), [X])

    np.testing.assert_array_equal(*copied((0,)), X)
    with pytest.raises(StrayAccessError, match="reads outside x"):
        copied(())
