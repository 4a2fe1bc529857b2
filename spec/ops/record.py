"""`Op`: everything about one operation, in one record."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from isolayer.spec import dtypes
from isolayer.spec.context import active_run
from isolayer.spec.errors import SpecError
from isolayer.spec.fields import as_numpy, is_array
from isolayer.spec.shapes import TensorType, broadcast
from isolayer.spec.sizes import Condition, Size
from isolayer.spec.tensor import Tensor

Operand: TypeAlias = Tensor | Size | ArrayLike
# Operands that are "float", "number" or "any" are promoted together, to at least that kind.
# "bool" and "int" must be just that. A "size" is an int or a run-time size, and never a tensor.
Kind: TypeAlias = Literal["float", "number", "any", "bool", "int", "size"]
# A Python expression over the operands and attributes, or a function that picks one from the
# tensors' types and the rest as they are. docs/architecture.md lists the other names it may use.
Spelling: TypeAlias = str | Callable[..., str]

OPS: dict[str, Op] = {}


@dataclass(frozen=True)
class Trial:
    """A call that the tests run on every backend, on drawn tensors of these shapes."""

    call: Callable[..., Any]
    shapes: tuple[str, ...]


def trial(call: Callable[..., Any], *shapes: str) -> Trial:
    return Trial(call, shapes)


def never(*operands: Any, **attributes: Any) -> bool:
    return False


def always(*operands: Any, **attributes: Any) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: Mapping[str, Kind]
    # (*types, **attributes) -> the result's type; raises SpecError for operands that do not fit.
    rule: Callable[..., TensorType]
    # (*arrays, **attributes) -> the op's meaning.
    numpy: Callable[..., Any]
    # For each operand, (upstream, result, *arrays, **attributes) -> its gradient before any
    # broadcasting is summed away; None if it has none.
    pullbacks: tuple[Callable[..., Any] | None, ...]
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    # In place of spellings, for an op that has kernels: its plain form, written with other ops.
    plain: Callable[..., Tensor] | None = None
    trials: tuple[Trial, ...] = ()
    elementwise: bool = False
    # Whether the slope can be infinite or NaN, so that `where` must guard it.
    steep: Callable[..., bool] = never
    # How it errs: not at all; not on numbers of few bits; in proportion; or near zero too.
    rounding: Literal["exact", "exact_if_short", "relative", "absolute"] = "relative"
    # (*arrays, **attributes) -> the discrete choices that rounding in an operand could flip.
    choices: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, *operands: Any, **attributes: Any) -> Tensor:
        run = active_run(f"ops.{self.name}")
        try:
            values, types = self._promoted([_operand(x) for x in operands])
            result = self.rule(*types, **attributes)
        except SpecError as error:
            raise SpecError(f"ops.{self.name}: {error}") from None
        return run.apply(self, values, attributes, result)

    def _promoted(self, values: list[Any]) -> tuple[list[Any], list[Any]]:
        kinds = list(self.operands.values())
        joint = [i for i, kind in enumerate(kinds) if kind in ("float", "number", "any")]
        if joint:
            dtype = _common_dtype([values[i] for i in joint], kinds[joint[0]])
            # Frameworks take Python numbers only beside a tensor that says what dtype they have.
            has_tensor = any(isinstance(values[i], Tensor) for i in joint)
            for i in joint:
                keeps_number = self.elementwise and (has_tensor or i != joint[0])
                values[i] = _in_dtype(values[i], dtype, keeps_number)
        types = []
        for i, (name, kind) in enumerate(self.operands.items()):
            if kind == "size":
                types.append(checked_size(name, values[i]))
                continue
            if i not in joint:
                values[i] = _of_kind(name, as_tensor(values[i]), kind)
            types.append(values[i].type if isinstance(values[i], Tensor) else TensorType((), dtype))
        return values, types


def checked_size(name: str, size: Any) -> Any:
    size = size.item() if isinstance(size, np.integer) else size
    if not isinstance(size, int | Size) or isinstance(size, bool):
        raise SpecError(f"{name} must be a whole number or a size, not {size!r}.")
    return size


def _of_kind(name: str, tensor: Tensor, kind: str) -> Tensor:
    if tensor.dtype != kind:
        raise SpecError(
            f"{name} has dtype {tensor.dtype}, but must be {kind}. Convert it with ops.astype."
        )
    return tensor


def _operand(value: Any) -> Any:
    """A tensor of this run, a Python number or a size."""
    run = active_run("An op")
    if isinstance(value, Tensor):
        if value.run is not run:
            raise SpecError(
                "a tensor was kept from another call or another layer's method. "
                "Pass it as an argument, or keep it in a buffer."
            )
        return value
    if isinstance(value, Size):
        return value
    if isinstance(value, Condition):
        raise SpecError(
            f"`{value}` compares sizes, which only ops.require takes. "
            "To choose by a size, make it a tensor first: ops.astype(size, int) > 1."
        )
    if is_array(value) and not isinstance(value, np.ndarray):
        raise SpecError(
            f"a {type(value).__name__} of {type(value).__module__.partition('.')[0]} belongs to "
            "one framework. Make it a NumPy array, or declare it as a buffer."
        )
    try:
        array = as_numpy(value)
    except (ValueError, TypeError):
        raise SpecError(f"{value!r} is not a tensor, a number or an array of numbers.") from None
    if array.ndim == 0:
        return array.item()
    return run.constant(array.copy(), TensorType(array.shape, str(dtypes.kind_of(array.dtype))))


def _dtype_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return value.dtype
    return {bool: dtypes.BOOL, float: dtypes.FLOAT}.get(type(value), dtypes.INT)


def _common_dtype(values: list[Any], kind: Kind) -> str:
    dtype = dtypes.promote(x.dtype for x in values if isinstance(x, Tensor))
    if dtypes.is_float(dtype):
        return dtype  # a Python number never widens a float
    least = {"float": dtypes.FLOAT, "number": dtypes.INT}.get(kind, dtypes.BOOL)
    return dtypes.promote([least, *map(_dtype_of, values)])


def _in_dtype(value: Any, dtype: str, keeps_number: bool) -> Any:
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else ASTYPE(value, dtype=dtype)
    if isinstance(value, bool) and dtype != dtypes.BOOL:
        value = int(value)
    if keeps_number:
        return value
    return active_run("An op").apply(SCALAR, [value], {}, TensorType((), dtype))


def as_tensor(value: Any) -> Tensor:
    value = _operand(value)
    return _in_dtype(value, _dtype_of(value), keeps_number=False)


def elementwise(
    name: str,
    operands: Mapping[str, Kind],
    numpy: Callable[..., Any],
    *pullbacks: Callable[..., Any] | None,
    dtype: str | None = None,
    trials: tuple[Trial, ...] = (),
    torch: Spelling,
    jax: Spelling,
    tensorflow: Spelling,
    **details: Any,
) -> Op:
    """An op whose operands broadcast. Its result has `dtype`, or else its last operand's."""

    def rule(*types: TensorType, **attributes: Any) -> TensorType:
        shape = functools.reduce(broadcast, (type.shape for type in types))
        return TensorType(shape, attributes.get("dtype") or dtype or types[-1].dtype)

    def call(*tensors: Tensor) -> Tensor:
        return OPS[name](*tensors)

    shapes = [
        f"{kind if kind in ('bool', 'int') else 'float'}[{'n' if i else '... n'}]"
        for i, kind in enumerate(operands.values())
    ]
    return Op(
        name,
        operands,
        rule,
        numpy,
        pullbacks or (None,) * len(operands),
        {"torch": torch, "jax": jax, "tensorflow": tensorflow},
        trials=trials or (trial(call, *shapes),),
        elementwise=True,
        **details,
    )


def everywhere(spelling: Spelling) -> dict[str, Any]:
    return dict.fromkeys(("torch", "jax", "tensorflow"), spelling)


# Promotion itself needs these two.
ASTYPE: Op = elementwise(
    "astype",
    {"x": "any"},
    lambda x, dtype: np.asarray(x).astype(dtypes.as_numpy_dtype(dtype)),
    lambda g, y, x, dtype: g,
    rounding="exact_if_short",
    torch="x.to(DTYPE)",
    jax="x.astype(DTYPE)",
    tensorflow="tf.cast(x, DTYPE)",
    trials=(
        trial(lambda x, flags: x * flags, "... n", "bool[n]"),
        trial(lambda x: ASTYPE(x, dtype=dtypes.INT) * 0.5, "n"),
        trial(lambda x: ASTYPE(x, dtype=dtypes.BOOL), "n"),
        trial(lambda x: ASTYPE(x, dtype="float32") * x, "n"),
    ),
)

SCALAR = Op(
    "scalar",
    {"number": "any"},
    rule=lambda number: number,
    numpy=np.asarray,
    pullbacks=(None,),
    spellings=everywhere("tensor(number)"),
    rounding="exact_if_short",
    trials=(trial(lambda x: x * as_tensor(0.1) + 1 / (x.shape[-1] + 1), "... n"),),
)
