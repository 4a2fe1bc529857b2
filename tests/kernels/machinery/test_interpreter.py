"""These also fail when the private parts of Triton's interpreter change."""

import numpy as np
import pytest
import triton
import triton.language as tl

from isolayer.kernels.machinery.interpreter import StrayWriteError, interpret
from isolayer.kernels.machinery.kernel import Launch, Layout
from isolayer.kernels.machinery.ptx import compile_launch


@triton.jit
def center(source, target, shift, IN_PLACE: tl.constexpr):
    offsets = tl.arange(0, 8)
    values = tl.load(source + offsets)
    tl.store((source if IN_PLACE else target) + offsets + shift, values - tl.sum(values, 0) / 8)


def launched(shift=0, in_place=False):
    x, y = np.arange(8, dtype="float32"), np.empty(8, "float32")
    layouts = (Layout.of(x),)
    launch = Launch(
        center, layouts, layouts, {"shift": shift}, {"IN_PLACE": in_place}, (1, 1, 1), 1
    )
    interpret(launch, [x], [y])
    return launch, y


def test_a_kernel_can_be_interpreted_and_then_compiled(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    launch, y = launched()
    np.testing.assert_array_equal(y, np.arange(8) - 3.5)
    assert compile_launch(launch, 80).asm["cubin"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"shift": 1}, "outside"), ({"shift": -1}, "outside"), ({"in_place": True}, "input")],
)
def test_a_stray_write_is_noticed(fault, message):
    with pytest.raises(StrayWriteError, match=message):
        launched(**fault)


def test_an_illegal_grid_is_refused():
    with pytest.raises(ValueError, match="grid"):
        Launch(center, (), (), {}, {}, (1, 65_536, 1), 1)
