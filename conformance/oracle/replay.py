"""`Replay`: a tape run again, forwards and backwards, exactly or with rounding errors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isolayer.conformance.cases.tape import Slot, Source, Step, Tape, is_float
from isolayer.conformance.oracle.noise import Rounding
from isolayer.conformance.oracle.undefined import undefined_entries
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.logic import WHERE
from isolayer.spec.ops.record import OPS
from isolayer.spec.tracing.reference import in_reference_dtype

MEAN, SQUARE, SUBTRACT = OPS["mean"], OPS["square"], OPS["subtract"]
_TINY = 2.0**-12
# PyTorch's batch norm errs by 500 epsilons on 40,000 rows, and so its variance by twice that. A few
# random draws must reach as far.
_ROWS_PER_ERROR = 256
_REACH = 2  # how far errors move a singular value or an eigenvalue, in units of the largest


class Backward(NamedTuple):
    totals: dict[Slot, Array]  # the gradient of each array that one reaches
    shares: dict[tuple[Step, int], Array]  # what each step sends to each of its operands
    gradients: dict[Source, Array]


class Replay:
    def __init__(self, tape: Tape, noise: Rounding | None = None) -> None:
        self.tape, self._noise = tape, noise
        self._changed: dict[Slot, Array] = {}
        self._rounded: set[Slot] = set()  # in a recheck, changed by more than a zero's sign
        self.operands: dict[Step, list[Any]] = {}  # as each step used them
        self._choices: dict[Step, Any] = {}
        with np.errstate(all="ignore"):
            for step in tape.steps:
                values = self.operands[step] = [*map(self.value, step.operands)]
                if noise:
                    self._disturb(noise, step, values)

    def _disturb(self, noise: Rounding, step: Step, values: list[Any]) -> None:
        result, y = step.result, self._noisy_result(noise, step, values)
        if y is not None and noise.level.holds_ties and noise.spares_exact_ops and result.is_float:
            # A recheck keeps the ties of a choice, and lets all others show their conditioning.
            is_held = noise.level.trusts_libraries or self.tape.is_chosen_from(result)
            y = _with_ties_of(result, y, noise) if is_held and not step.op.mixed_axes else y
        if not (y is None or noise.level.trusts_libraries or np.array_equal(y, result.value)):
            self._rounded.add(result)
        if result.is_float and step.op.rounding != "exact" and (zero := noise.zero()) is not None:
            y = result.value if y is None else y
            y = np.where(y == 0, zero, y)
        if self.tape.has_special_input and (other := noise.anything(result.value)) is not None:
            is_open = undefined_entries(step, values) | self.tape.undefined.get(result, False)
            y = np.where(is_open, other, result.value if y is None else y) if np.any(is_open) else y
        if y is not None:
            self._changed[result] = in_reference_dtype(y, result.dtype)

    def value(self, operand: Any) -> Any:
        return self._changed.get(operand, operand.value) if isinstance(operand, Slot) else operand

    def choices(self, step: Step) -> Any:
        if step not in self._choices:
            self._choices[step] = step.choices(self.operands[step], self.value(step.result))
        return self._choices[step]

    def _noisy_result(self, noise: Rounding, step: Step, values: list[Any]) -> Array | None:
        """None if the result is the exact one. It leaves in `values` the operands that it used."""
        op, result = step.op, step.result
        dtype = next((x.dtype for x in (result, *step.operands) if is_float(x)), None)
        if not noise.level.trusts_libraries and noise.spares_exact_ops and not result.is_float:
            # A compiler may compute a value twice, so it need not equal itself.
            rounded = [
                at for at, x in enumerate(step.operands) if is_float(x) and x in self._rounded
            ]
            for at in rounded[1:]:
                values[at] = noise(values[at], step.operands[at].dtype)
        is_changed = any(isinstance(x, Slot) and x in self._changed for x in step.operands)
        is_exact = op.rounding == "exact" or not result.is_float
        if dtype is None or (noise.spares_exact_ops and is_exact):
            return op.numpy(*values, **step.attributes) if is_changed else None
        if op.mixed_axes and noise.spares_exact_ops:
            return _mixed(noise, step, values, op.mixed_axes(**step.attributes))
        if not (noise.spares_exact_ops and op.rounding == "exact_if_short"):
            return _rounded(noise, step, values, dtype)
        y = op.numpy(*values, **step.attributes) if is_changed else result.value
        if not (short := noise.is_short(y, dtype)).any() and short.size:
            return _rounded(noise, step, values, dtype)
        shorts = [short, *(noise.is_short(x, dtype) for x in values)]
        if all(short.all() for short in shorts):
            return y if is_changed else None
        given, noisy = list(values), _rounded(noise, step, values, dtype)
        if not (op.elementwise and (is_spared := functools.reduce(np.logical_and, shorts)).any()):
            return noisy
        values[:] = [
            x if x is used else np.where(is_spared, x, used)
            for x, used in zip(given, values, strict=True)
        ]
        return np.where(is_spared, y, noisy)

    def backward(self, upstream: Sequence[Array | None], keeps: bool = True) -> Backward:
        """Unless it `keeps` them, totals and shares are freed once they have been passed on."""
        found = Backward({}, {}, {})
        # False where only untaken branches of `where` lead to an entry.
        taken: dict[Slot, Any] = {}

        def add(slot: Slot, gradient: Array, is_taken: Any, floor: Array | float = 0) -> Array:
            gradient, shape = np.asarray(gradient, np.float64), slot.value.shape
            if self._noise:
                gradient = self._noise(gradient, slot.dtype, floor)
            share = _summed_to(gradient, shape)
            found.totals[slot] = found.totals[slot] + share if slot in found.totals else share
            if is_taken is not True:
                is_taken = _summed_to(np.broadcast_to(is_taken, gradient.shape), shape) > 0
            taken[slot] = True if is_taken is True else taken.get(slot, False) | is_taken
            return share

        with np.errstate(all="ignore"):
            for output, gradient in zip(self.tape.outputs, upstream, strict=True):
                if gradient is not None:
                    add(output, gradient, True)
            for step in reversed(self.tape.steps):
                result, values = step.result, self.operands[step]
                if self._noise and step.op is MEAN and result in found.totals:
                    found.totals[result] = found.totals[result] + self._left_out(step, found)
                for at, operand in enumerate(step.operands if result in found.totals else ()):
                    if (pullback := step.op.pullbacks[at]) and is_float(operand):
                        g, y = found.totals[result], self.value(result)
                        sent = pullback(g, y, *values, **step.attributes)
                        if self._noise and step.op.mixed_axes:
                            axes = step.op.mixed_axes(**step.attributes)
                            sent = self._noise.mixed(sent, operand.dtype, axes)
                        is_taken = taken[result] if step.op.elementwise else True
                        if step.op is WHERE:
                            is_taken = is_taken & (values[0] == (at == 1))
                        sent = sent if is_taken is True else np.where(is_taken, sent, 0)
                        # A function that errs near zero has a slope that does.
                        is_rough = step.op.elementwise and step.op.rounding == "absolute"
                        floor = np.abs(g) if is_rough else 0
                        share = add(operand, sent, is_taken, floor)
                        if keeps or step.op is SQUARE:  # for `_left_out`
                            found.shares[step, at] = share
                if not (keeps or result in self.tape.sources):
                    found.totals.pop(result, None)
        for slot, source in self.tape.sources.items():
            if slot in found.totals:
                earlier, total = found.gradients.get(source), found.totals[slot]
                found.gradients[source] = total if earlier is None else earlier + total
        return found

    def _left_out(self, mean: Step, found: Backward) -> Array | int:
        """Takes back what a variance sends to its own mean, which only rounding keeps from 0.

        The closed formula of a norm's gradient has no such term. So its entries share one error,
        and a bias before the norm gets their sum in place of 0.
        """
        users, [x] = self.tape.users, mean.operands
        centring = [s for s in users[mean.result] if s.op is SUBTRACT and s.operands[0] is x]
        squares = [s for step in centring for s in users[step.result] if s.op is SQUARE]
        shares = (found.shares[step, 0] for step in squares if (step, 0) in found.shares)
        return sum(_summed_to(share, mean.result.value.shape) for share in shares)


def _with_ties_of(exact: Slot, noisy: Array, noise: Rounding) -> Array:
    """Entries that are equal without noise stay so, and round numbers stay as they are."""
    _, firsts, groups = np.unique(exact.value, return_index=True, return_inverse=True)
    tied = np.ravel(noisy)[firsts][groups].reshape(exact.value.shape)
    held = np.where(noise.is_short(exact.value, exact.dtype), exact.value, tied)
    # A zero keeps the sign that the noise gave it.
    return np.where(held == 0, np.copysign(0, noisy), held)


def _rounded(noise: Rounding, step: Step, values: list[Any], dtype: str) -> Array:
    """The result with errors in it, and in `values` too: they show what cancellation does."""
    op = step.op
    is_arithmetic = op.elementwise and op.rounding == "exact_if_short"
    keeps_ties = is_arithmetic or (
        noise.level.trusts_libraries and (op.elementwise or bool(op.error_scale))
    )
    for at, x in enumerate(step.operands):
        if is_float(x):
            values[at] = noise(values[at], x.dtype, 0, keeps_ties)
        elif isinstance(x, float) and not noise.spares_exact_ops and abs(x) < 65504:
            values[at] = float(noise(x, dtype))
    y = op.numpy(*values, **step.attributes)
    if not step.result.is_float or (op.choices is op.numpy and noise.is_short(y, dtype).all()):
        return y  # a result that is itself a choice is wrong or exact
    scale = op.error_scale(y, *values, **step.attributes) if op.error_scale else 0
    floor = np.maximum(scale, _unit(step)) if op.rounding == "absolute" else scale
    if op is MEAN and not noise.level.trusts_libraries:
        floor = np.maximum(floor, np.abs(y) * _rows_summed(step) / _ROWS_PER_ERROR)
    return noise(y, dtype, floor, keeps_ties)


def _mixed(noise: Rounding, step: Step, values: list[Any], axes: tuple[int, ...]) -> Array:
    """A stable algorithm gives the exact result for operands that are near these in norm.

    If a singular matrix, or one with a repeated eigenvalue, is that near, any result will do.
    """
    dtype, exact = step.result.dtype, step.operands[0].value
    is_open: Any = False
    if step.op.clearance:
        moved = np.abs(values[0] - exact).max(axes, initial=0)
        reach = moved + noise.mixed_error(exact, dtype, axes).squeeze(axes)
        is_open = step.op.clearance(exact) < _REACH * reach
    values[:] = [noise.mixed(x, dtype, axes) for x in values]
    y = _rounded(noise, step, values, dtype)
    if y.ndim >= exact.ndim:  # and not one number, or one row, for each matrix
        y = noise.mixed(y, dtype, axes)
    if step.op.clearance:
        is_open = is_open[(..., *[None] * min(2, y.ndim - np.ndim(is_open)))]
    # Where the exact result is NaN, a number stands for any other.
    return np.where(is_open, np.where(np.isnan(step.result.value), 0, np.nan), y)


def _rows_summed(mean: Step) -> int:
    """For a mean that keeps the last axis, as a batch norm's does; 0 for any other.

    PyTorch's CPU kernel adds such rows one by one in float32, so its error grows with their number.
    """
    x, y = mean.operands[0].value, mean.result.value
    keeps_last = x.ndim > 1 and y.size > 1 and y.shape[-1] == x.shape[-1]
    return x.size // y.size if keeps_last else 0


def _unit(step: Step) -> float:
    """What an error near 0 is a share of. On tiny inputs, our ops are held to a relative one."""
    if step.op.is_users or not step.operands or not is_float(x := step.operands[0]):
        return 1
    largest = float(np.abs(x.value).max(initial=0))
    return largest if 0 < largest < _TINY else 1


def _summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if x.shape == shape:
        return x
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return np.asarray(x).sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)
