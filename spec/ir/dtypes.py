"""The dtypes of a spec. They are symbolic, so that one graph serves a model of any precision."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from isolayer.spec.errors import SpecError

BOOL = "bool"
INT = "int"
FLOAT = "float"  # whichever float the model has
WIDE = "wide"  # the wider of the model's float and float32
COMPLEX = "complex"  # two floats, inside a method: no graph, field or argument has it
NAMED_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NAMES = frozenset({BOOL, INT, FLOAT, WIDE, COMPLEX, *NAMED_FLOATS})
KEEP_PARTS = (
    "Complex values exist only inside a method: give the real and the imaginary part as floats, "
    "and join them there with ops.complex(real, imag)."
)


class Spelled(str):
    """A tensor's `.dtype`: it equals each spelling of itself, so `x.dtype == float` holds."""

    def __eq__(self, other: object) -> bool:
        if type(other) is str and other in _NAMES:
            return str.__eq__(self, other)
        try:
            return str(self) == parse(other, may_be_complex=True)
        except SpecError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def is_float(dtype: str) -> bool:
    return dtype not in (BOOL, INT)


def parse(dtype: Any, may_be_complex: bool = False) -> str:
    """Reads `bool`, `int`, `float`, a NumPy dtype, or the name of one."""
    name = str(dtype) if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name in (COMPLEX, "complex64", "complex128"):
        if may_be_complex:
            return COMPLEX
        raise SpecError(f"it cannot have the dtype {name}. {KEEP_PARTS}")
    if name in _NAMES:
        return name
    if name in ("int32", "int64"):
        return INT
    raise SpecError(
        f"{dtype!r} is not a dtype of a spec. Use bool, int, float (the model's own float), "
        f"or one of {', '.join(NAMED_FLOATS)}."
    )


def kind_of(dtype: np.dtype[Any]) -> str | None:
    """Whether a NumPy dtype is bool, int or float; None if it is none of them."""
    if dtype.name == "bfloat16":
        return FLOAT
    return {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}.get(dtype.kind)


def as_numpy_dtype(dtype: str) -> np.dtype[Any]:
    """How NumPy holds a dtype. The model's own float is the reference's: float64."""
    special = {INT: np.int64, FLOAT: np.float64, WIDE: np.float64}
    return np.dtype(special.get(dtype, dtype))


def held_as(dtype: str, model_float: str) -> str:
    """The name of a spec's dtype in a model of this float."""
    wide = "float64" if model_float == "float64" else "float32"
    return {FLOAT: model_float, WIDE: wide}.get(dtype, dtype)


def promote(dtypes: Iterable[str]) -> str:
    present = set(dtypes)
    floats = {dtype for dtype in present if is_float(dtype)}
    if not floats:
        return INT if INT in present else BOOL
    if len(floats) == 1:
        return floats.pop()
    if "float64" in floats:
        return "float64"
    return WIDE if floats & {FLOAT, WIDE} else "float32"
