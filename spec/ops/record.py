"""`Op`: everything about one operation, in one record."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.shapes import Dims, TensorType, broadcast, one_group, without_padding
from isolayer.spec.ir.sizes import Axes, Condition, Extent, Size
from isolayer.spec.ir.values import Array, as_numpy, is_array
from isolayer.spec.ops.complex_tensor import USE_PARTS, Complex, is_complex, parts_of, refusal
from isolayer.spec.tensor import Tensor
from isolayer.spec.writes import note_read

Operand: TypeAlias = Tensor | Size | ArrayLike
# One size or several. A slice of `x.shape` may hold `Axes`, which stands for its `...`.
Shape: TypeAlias = Extent | Iterable[Extent | Axes]
# Operands that are "float", "number" or "any" are promoted together, to at least that kind.
# "bool" and "int" must be just that. A "size" is an int or a run-time size, and never a tensor.
# One that is "as_given" is a tensor of any dtype.
Kind: TypeAlias = Literal["float", "number", "any", "bool", "int", "size", "as_given"]
# A Python expression over the operands and attributes, or a function that picks one from the
# tensors' types and the rest as they are. docs/architecture.md lists the other names it may use.
Spelling: TypeAlias = str | Callable[..., str]
# A function of NumPy arrays and of the op's attributes.
NumpyFunction: TypeAlias = Callable[..., Array]

OPS: dict[str, Op] = {}
# By an op's name, (op, *operands, **attributes) -> its result where an operand is complex.
COMPLEX_RULES: dict[str, Callable[..., Tensor]] = {}


@dataclass(frozen=True)
class Trial:
    """A call that the tests run on every backend, on drawn tensors of these shapes."""

    call: Callable[..., Any]
    shapes: tuple[str, ...]


def trial(call: Callable[..., Any], *shapes: str) -> Trial:
    return Trial(call, shapes)


def never(*operands: object, **attributes: object) -> bool:
    return False


def always(*operands: object, **attributes: object) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: Mapping[str, Kind]
    # (*types, **attributes) -> the result's type; raises SpecError for operands that do not fit.
    rule: Callable[..., TensorType]
    # (*arrays, **attributes) -> the op's meaning.
    numpy: NumpyFunction
    # For each operand, (g, y, *primals, **attributes) -> its cotangent, before any broadcasting
    # is summed away; None if it has none. `y` is the result, and `g` the result's cotangent.
    pullbacks: tuple[NumpyFunction | None, ...]
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    # In place of spellings: a kernel's place, as "module:name", and the op written with others.
    kernel: str | None = None
    plain: Callable[..., Tensor] | None = None
    trials: tuple[Trial, ...] = ()
    elementwise: bool = False
    # Whether the slope can be infinite or NaN, so that `where` must guard it.
    is_singular: Callable[..., bool] = never
    # Its rounding error: none; none on numbers of few bits; relative to the result; or absolute.
    rounding: Literal["exact", "exact_if_short", "relative", "absolute"] = "relative"
    # (result, *arrays, **attributes) -> a size that its error follows, where it exceeds the result.
    error_scale: NumpyFunction | None = None
    # (**attributes) -> the axes along which each entry's error follows the largest entry, as in a
    # Fourier transform or a factorisation.
    mixed_axes: Callable[..., tuple[int, ...]] | None = None
    # (*arrays) -> how far each matrix of the first operand is from one that has no definite result.
    clearance: NumpyFunction | None = None
    # (*arrays, **attributes) -> the discrete choices that rounding in an operand could flip.
    choices: NumpyFunction | None = None
    # (**attributes) -> whether its gradient is 0 everywhere, although it has pullbacks.
    is_flat: Callable[..., bool] = never
    # The result's entries are the first operand's, so indices that were in range still are.
    rearranges: bool = False
    # It is random. `numpy` and the pullbacks then also get `uniform`, a function of a shape.
    draws: bool = False
    is_listed: bool = True  # in OPS, whose trials the tests run
    is_users: bool = False  # its spellings are printed whole, with no keyword left out

    def __post_init__(self) -> None:
        if self.is_listed:
            OPS[self.name] = self

    def __call__(self, *operands: object, **attributes: object) -> Tensor:
        run = active_run(f"ops.{self.name}")
        attributes = plain_attributes(attributes)
        try:
            values = [_operand(x) for x in operands]
            if any(map(is_complex, values)):
                return self._on_parts(values, attributes)
            values, types = self._promoted(values)
            result = self.rule(*types, **attributes)
        except SpecError as error:
            problem = str(error).removeprefix(f"ops.{self.name}: ")
            raise SpecError(f"ops.{self.name}: {problem}") from None
        tensor = (run.draw if self.draws else run.apply)(self, values, attributes, result)
        tensor.bound = values[0].bound if self.rearranges else None
        return tensor

    def _on_parts(self, values: list[Any], attributes: Mapping[str, Any]) -> Tensor:
        rule = None if self.is_users else COMPLEX_RULES.get(self.name)
        for x, kind in zip(values, self.operands.values(), strict=True):
            if is_complex(x) and (rule is None or kind not in ("float", "number", "any")):
                raise refusal(x)
        assert rule
        return rule(self, *values, **attributes)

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
        types: list[TensorType | Extent] = []
        for i, (name, kind) in enumerate(self.operands.items()):
            if kind == "size":
                types.append(checked_size(name, values[i]))
                continue
            if i not in joint:
                values[i] = _of_kind(name, as_tensor(values[i]), kind)
            types.append(values[i].type if isinstance(values[i], Tensor) else TensorType((), dtype))
        return values, types


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Generated code has no NumPy to spell its scalars with."""
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in attributes.items()}


def checked_size(name: str, size: object) -> Extent:
    size = size.item() if isinstance(size, np.integer) else size
    if not isinstance(size, int | Size) or isinstance(size, bool):
        raise SpecError(f"{name} must be a whole number or a size, not {size!r}.")
    return size


def checked_number(name: str, number: object) -> float:
    number = number.item() if isinstance(number, np.generic) else number
    if not isinstance(number, int | float):
        raise SpecError(f"{name} must be a Python number, not {number!r}.")
    return number


def overflows_half(x: object) -> bool:
    """Whether this is a Python number that is finite, but not as a float16."""
    return isinstance(x, int | float) and 65504 < abs(x) < np.inf


def underflows_half(x: object) -> bool:
    """Whether this is a Python number that float16 would round to a denormal or to 0."""
    return isinstance(x, float) and 0 < abs(x) < 2**-14


def _of_kind(name: str, tensor: Tensor, kind: str) -> Tensor:
    if kind not in (tensor.dtype, "as_given"):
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
        note_read(value)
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
    if type(value) is int and abs(value) >= 2**63:  # no tensor holds it as an integer
        return float(value)
    try:
        if not isinstance(value, int | float) and np.iscomplexobj(value):
            return _complex_operand(np.asarray(value))
        array = as_numpy(value)
    except (ValueError, TypeError):
        raise SpecError(f"{value!r} is not a tensor, a number or an array of numbers.") from None
    if array.ndim == 0:
        return array.item()
    array = array.copy()
    tensor = run.constant(array, TensorType(array.shape, str(dtypes.kind_of(array.dtype))))
    tensor.literal = array if tensor.dtype == dtypes.FLOAT else None
    return tensor


def _complex_operand(array: Array) -> Complex | complex:
    return Complex(_operand(array.real), _operand(array.imag)) if array.ndim else array.item()


def _dtype_of(value: Tensor | Size | float) -> str:
    """For a complex value, that of its parts."""
    if is_complex(value):
        return value.any_part.dtype if isinstance(value, Complex) else dtypes.FLOAT
    if isinstance(value, Tensor):
        return value.dtype
    if type(value) is bool:
        return dtypes.BOOL
    return dtypes.FLOAT if type(value) is float else dtypes.INT


def _common_dtype(values: list[Tensor | Size | float], kind: Kind) -> str:
    values = [x.any_part if isinstance(x, Complex) else x for x in values]
    tensors = [x for x in values if isinstance(x, Tensor)]
    dtype = dtypes.promote(x.dtype for x in tensors if x.literal is None)
    if dtype not in ("float32", "float64"):  # else a constant takes that, as a number would
        dtype = dtypes.promote(x.dtype for x in tensors)
    if dtypes.is_float(dtype):
        return dtype  # a Python number never widens a float
    least = {"float": dtypes.FLOAT, "number": dtypes.INT}.get(kind, dtypes.BOOL)
    return dtypes.promote([least, *map(_dtype_of, values)])


def _in_dtype(value: Any, dtype: str, keeps_number: bool) -> Any:
    """A complex value stays one, and its parts get the dtype."""
    if isinstance(value, Complex) and all(_is_in(x, dtype) for x in value.parts if x is not None):
        return value
    if is_complex(value):
        return Complex(*(x if x is None else _in_dtype(x, dtype, False) for x in parts_of(value)))
    if isinstance(value, Tensor):
        if value.literal is not None and dtype in dtypes.NAMED_FLOATS:
            # Not by way of the model's float, which may be the narrower one.
            return value.run.constant(value.literal, TensorType(value.type.shape, dtype))
        if value.in_float and value.in_float[0] is value.value and dtypes.is_float(dtype):
            return value.in_float[1](dtype)
        return value if value.dtype == dtype else ASTYPE(value, dtype=dtype)
    if isinstance(value, bool) and dtype != dtypes.BOOL:
        value = int(value)
    if keeps_number:
        return value
    return active_run("An op").apply(SCALAR, [value], {}, TensorType((), dtype))


def _is_in(x: Tensor, dtype: str) -> bool:
    return x.dtype == dtype and (x.literal is None or dtype not in dtypes.NAMED_FLOATS)


def as_tensor(value: object) -> Tensor:
    operand = _operand(value)
    return _in_dtype(operand, _dtype_of(operand), keeps_number=False).handle()


def promoted(*operands: Operand | None, kind: Kind = "any") -> list[Any]:
    """Tensors of one dtype, which is at least of this kind. None stays None.

    Beside a complex tensor a real one stays real, with the dtype of the other's parts.
    """
    values = [None if x is None else _operand(x) for x in operands]
    dtype = _common_dtype([x for x in values if x is not None], kind)
    return [None if x is None else _in_dtype(x, dtype, False).handle() for x in values]


def converted(value: Operand, dtype: str) -> Tensor:
    value = _operand(value)
    if dtype == dtypes.COMPLEX:
        [x] = promoted(value, kind="float")
        return x if is_complex(x) else Complex(x, None)
    if is_complex(value):
        raise SpecError(
            f"{as_tensor(value).type} cannot become {dtype} without losing its imaginary part. "
            f"{USE_PARTS} A tensor to write it into starts as ops.zeros(shape, complex)."
        )
    is_direct = isinstance(value, float) and dtypes.is_float(dtype)
    return _in_dtype(value if is_direct else as_tensor(value), dtype, keeps_number=False).handle()


def widened(x: Tensor) -> Tensor:
    """A float with at least float32's precision, to accumulate in."""
    return _in_dtype(x, dtypes.promote([_dtype_of(x), "float32"]), False)


def narrowed(x: Tensor | Extent, like: Tensor) -> Tensor:
    return _in_dtype(x, str(_dtype_of(like)), False)


@contextmanager
def errors_of(function: str) -> Iterator[None]:
    """Puts a public function's name on the errors of the ops that it is made of."""
    try:
        yield
    except SpecError as error:
        if error.located:
            raise
        problem = re.sub(r"^ops\.[\w.]+: ", "", str(error))
        raise SpecError(f"ops.{function}: {problem}") from None


def checked_shape(shape: Shape) -> Dims:
    sizes = without_padding(shape if isinstance(shape, Iterable) else [shape])
    return one_group(
        tuple(size if isinstance(size, Axes) else checked_size("a size", size) for size in sizes)
    )


def checked_axes(axis: Any) -> Any:
    """None, an int or a tuple of ints, with NumPy's integers as Python's."""
    axis = None if axis is None else np.asarray(axis).tolist()
    return tuple(axis) if isinstance(axis, list) else axis


def elementwise(
    name: str,
    operands: Mapping[str, Kind],
    numpy: NumpyFunction,
    *pullbacks: NumpyFunction | None,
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


def unary(
    name: str,
    numpy: NumpyFunction,
    slope: Callable[[Array, Array], ArrayLike] | None,
    doc: str,
    *,
    example: str | None = None,
    kind: Kind = "float",
    domain: Callable[[Tensor], Tensor] = lambda x: x,
    **details: Any,
) -> Callable[[Operand], Tensor]:
    """The public function of an elementwise op of one operand. `slope` takes x and the result.

    Unless a backend's spelling is given, it is that backend's function of the same name.
    `example` becomes the docstring's, and has 3 decimals: "[0, 1] -> [1.0, 2.718]".
    """

    def function(x: Operand) -> Tensor:
        return op(x)

    usual = {
        "torch": f"torch.{name}(x)",
        "jax": f"jnp.{name}(x)",
        "tensorflow": f"tf.math.{name}(x)",
        "is_singular": always if slope else never,
        "trials": (trial(lambda x: function(domain(x)), "... n"),),
    }
    pullback = None if slope is None else lambda g, y, x: g * slope(x, y)
    op = elementwise(name, {"x": kind}, numpy, pullback, **{**usual, **details})
    if example:
        given, expected = example.split(" -> ")
        rounded = ".round(3)" if slope else ""
        doc += f"\n\n>>> run(lambda: ops.{name}({given})){rounded}.tolist()\n{expected}"
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = __package__, doc
    return function


def everywhere(spelling: Spelling) -> dict[str, Any]:
    return dict.fromkeys(("torch", "jax", "tensorflow"), spelling)


def _cast(usual: str) -> Spelling:
    return lambda x, dtype: (
        "iso.wide(x)" if (x.dtype, dtype) == (dtypes.FLOAT, dtypes.WIDE) else usual
    )


def accumulating(function: str, keywords: str) -> Spelling:
    """The call of a framework's function that would add 16-bit floats up as they are."""

    def pick(x: TensorType, **attributes: object) -> str:
        if x.dtype in (dtypes.FLOAT, "float16", "bfloat16"):
            return f"iso.widened({function}, x, {keywords})"
        return f"{function}(x, {keywords})"

    return pick


# Promotion itself needs these two.
ASTYPE: Op = elementwise(
    "astype",
    {"x": "any"},
    lambda x, dtype: np.asarray(x).astype(dtypes.as_numpy_dtype(dtype)),
    lambda g, y, x, dtype: g,
    rounding="exact_if_short",
    torch=_cast("x.to(DTYPE)"),
    jax=_cast("x.astype(DTYPE)"),
    tensorflow=_cast("tf.cast(x, DTYPE)"),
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
