"""A recurrence that is linear in its state, as in gated and state-space layers."""

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import agree_shapes, around, volume
from isolayer.spec.ops.control_flow import scan
from isolayer.spec.ops.creation import zeros
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.manipulation import broadcast_arrays, reshape
from isolayer.spec.ops.record import (
    Operand,
    checked_axes,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.tensor import Tensor


@with_trials(
    trial(lambda a, b: (linear_recurrence(a, b, 0), linear_recurrence(a, b, -1)), "n", "m ... n")
)
@kernel(parts="isolayer.kernels.linear_recurrence:kernel")
def _linear_recurrence(a: Tensor, b: Tensor) -> Tensor:
    """Both are [..., time, width]."""

    def step(h: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h = given[0] * h + given[1]
        return h, h

    agree_shapes(a.type.shape, b.type.shape, "a and b differ in shape. Broadcast them first.")
    factors, terms = widened(a), widened(b)
    start = zeros((*b.shape[:-2], b.shape[-1]), terms.dtype)
    return narrowed(scan(step, start, (factors, terms), axis=-2)[1], b)


def linear_recurrence(a: Operand, b: Operand, axis: int) -> Tensor:
    """Every `h[t] = a[t] * h[t - 1] + b[t]` along `axis`, starting from h = 0.

    `a` and `b` broadcast, and `axis` is one of their common shape. 16-bit floats are carried in
    float32. To start from another state, add `a[0]` times that state to `b[0]`.

    >>> run(lambda: ops.linear_recurrence(0.5, [4, 0, 1], axis=0))
    array([4., 2., 2.])
    """
    with errors_of("linear_recurrence"):
        if type(axis := checked_axes(axis)) is not int:
            raise SpecError(f"axis is {axis!r}. Give the one axis that is time, as an int.")
        a, b = broadcast_arrays(*promoted(a, b, kind="float"))
        before, length, after = around(b.type.shape, axis)
        flat = volume(before), length, volume(after)
        return reshape(_linear_recurrence(reshape(a, flat), reshape(b, flat)), b.shape)
