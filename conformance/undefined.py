"""The entries of a result that a NaN or an infinity leaves undefined. docs/ops.md lists them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.conformance.tape import Step, is_float

_PRODUCTS = ("multiply", "matmul", "einsum", "conv", "conv_transpose")


def undefined_entries(step: Step, values: Sequence[Any]) -> Any:
    """Flags that broadcast against the result. `values` are the operands."""
    name = step.op.name
    if step.op.is_users or not any(map(is_float, step.operands)):
        return False
    if name in _PRODUCTS:
        return _times_zero(step, values)
    if name == "keep_top_k":  # what it drops may be multiplied by 0
        return np.isinf(values[0]) & ~step.choices(values, step.result.value)
    if name in ("softmax", "log_softmax"):
        return np.isposinf(values[0]).any(step.attributes["axis"], keepdims=True)
    if name == "astype" and step.result.dtype == "int":
        return ~np.isfinite(values[0])
    return False


def _times_zero(step: Step, values: Sequence[Any]) -> Any:
    """A sparse kernel skips a zero, where a dense product makes NaN of it."""
    found: Any = False
    for special, zero in itertools.permutations(range(len(values)), 2):
        flags = [np.ones(np.shape(x)) for x in values]
        flags[special], flags[zero] = 1.0 * ~np.isfinite(values[special]), 1.0 * (values[zero] == 0)
        if np.any(flags[special]) and np.any(flags[zero]):
            found = found | (step.op.numpy(*flags, **step.attributes) > 0)
    return found
