"""The entries of a result that a NaN or an infinity leaves undefined. docs/ops.md lists them."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from isolayer.conformance.cases.tape import Step, is_float
from isolayer.spec.ir import windows
from isolayer.spec.ir.values import Array

_Flags: TypeAlias = Array | np.bool | bool


def undefined_entries(step: Step, values: Sequence[Array]) -> _Flags:
    """Flags that broadcast against the result. `values` are the operands."""
    name = step.op.name
    if step.op.is_users or not any(map(is_float, step.operands)):
        return False
    if name == "fourier":
        is_special = ~(np.isfinite(values[0]) & np.isfinite(values[1]))
        return is_special.any(step.attributes["axes"], keepdims=True)
    if name == "solve":
        return ~np.isfinite(values[1]).all(-2, keepdims=True)
    if name in ("conv", "conv_transpose"):
        return _times_zero(step, values) | _times_gaps(step, *values)
    if name == "einsum" and len(values) > 2:  # inf * (a + b) is not inf * a + inf * b
        return _times_zero(step, values) | _reached_by_infinity(step, values)
    if name in ("multiply", "matmul", "einsum"):
        return _times_zero(step, values)
    if name == "keep_top_k":  # what it drops may be multiplied by 0
        return ~np.isfinite(values[0]) & ~step.choices(values, step.result.value)
    if name == "dropout":
        is_dropped = step.op.numpy(np.ones(values[0].shape), *values[1:], **step.attributes) == 0
        return ~np.isfinite(values[0]) & is_dropped
    if name in ("softmax", "log_softmax"):
        return np.isposinf(values[0]).any(step.attributes["axis"], keepdims=True)
    if name == "signbit":
        return np.isnan(values[0])
    if name == "astype" and step.result.dtype == "int":
        return ~np.isfinite(values[0])
    return False


def _times_zero(step: Step, values: Sequence[Array]) -> _Flags:
    """A sparse kernel skips a zero, where a dense product makes NaN of it."""
    found: _Flags = False
    for special, zero in itertools.permutations(range(len(values)), 2):
        flags = [np.ones(np.shape(x)) for x in values]
        flags[special] = np.where(np.isfinite(values[special]), 0.0, 1.0)
        flags[zero] = np.where(values[zero] == 0, 1.0, 0.0)
        if np.any(flags[special]) and np.any(flags[zero]):
            found = found | (step.op.numpy(*flags, **step.attributes) > 0)
    return found


def _times_gaps(step: Step, x: Array, weight: Array) -> _Flags:
    """A library may skip the zeros of padding, strides and dilation, or multiply by them."""
    options, found = step.attributes, ~np.isfinite(weight).reshape(-1, weight.shape[-1]).all(0)
    if options["dilation"] == 1 or np.isfinite(x).all():
        return found
    filled = np.ones((*windows.spans(weight.shape[:-2], options["dilation"]), *weight.shape[-2:]))
    is_special = np.where(np.isfinite(x), 0.0, 1.0)
    return found | (step.op.numpy(is_special, filled, **{**options, "dilation": 1}) > 0)


def _reached_by_infinity(step: Step, values: Sequence[Array]) -> _Flags:
    finite = step.op.numpy(*(np.where(np.isinf(x), np.nan, 1) for x in values), **step.attributes)
    return np.isnan(finite)
