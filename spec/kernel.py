"""`Kernel`: the Triton and CPU code that may stand in for a function of ops."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, TypeVar

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes

# A function; or its place, as "module:name", from which it is imported when it first runs.
_Function = TypeVar("_Function", bound=Callable[..., Any] | str)
_USUAL_DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Part:
    """One function of a kernel."""

    source: Callable[..., Any] | str
    needs: str | None = None  # a package, without which the plain form runs in silence
    is_optional: bool = False  # so that it does under "require" too, whatever keeps the part out

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.source) if isinstance(self.source, str) else self.source

    def keywords(self, offered: Iterable[str]) -> list[str]:
        """Those that it takes."""
        parameters = inspect.signature(self.load()).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return [name for name in offered if takes_any or name in parameters]


@dataclass(frozen=True, eq=False)
class Definition:
    """A kernel as it stood when a model was made. Attaching a part gives a new one."""

    name: str
    dtypes: tuple[str, ...] = _USUAL_DTYPES
    batched: tuple[str, ...] = ()
    tolerance: float = 2e-3
    saves_results: bool = False
    selects: bool = False
    cpu_takes_16_bits: bool = False
    is_verified: bool = False
    parts: Mapping[str, Part] = field(default_factory=dict)
    token: str = field(init=False, default_factory=lambda: secrets.token_hex(6))

    def has(self, kind: str, backward: bool = False) -> bool:
        """Whether one pass can run as "triton" or as "cpu"."""
        if not backward:
            return kind in self.parts
        gets_residuals = kind in self.parts or "residuals" not in self.parts
        return f"{kind}_backward" in self.parts and gets_residuals


class Kernel:
    """The fast parts of a function of ops. `ops.kernel` makes one, and the manual explains it.

    Make one yourself to keep the parts in a module of their own, for `ops.kernel(parts=...)`.
    Every part gets the arrays by position, and those of the function's keywords that it names.

    - `dtypes`: the floats that it takes. Others take the plain form.
    - `batched`: the arguments whose leading axes are independent rows, as those of every result and
      residual then are. `vmap` makes one call of them, and each device takes its own rows.
    - `tolerance`: on first use, as a share of the largest entry. 0 demands equal numbers.
    - `saves_results`: the backward parts get the results too, before the residuals.
    - `selects`: the result is the only argument with some entries zeroed. The parts also fill a
      bool array with those that they kept, from which every derivative follows.
    - `cpu_takes_16_bits`: otherwise the CPU parts get float32 in place of 16-bit floats.
    - `is_verified`: your own tests cover it, so its first use on a CPU makes no comparison, and
      `check` runs only its examples.

    >>> from isolayer.kernels import Kernel
    >>> double = Kernel("double", batched=["x"])
    >>> @double.cpu
    ... def on_cpu(x, out):
    ...     np.multiply(x, 2, out=out)
    >>> double
    <kernel double, with cpu>
    """

    def __init__(
        self,
        name: str,
        *,
        dtypes: Iterable[str] = _USUAL_DTYPES,
        batched: Iterable[str] = (),
        tolerance: float = 2e-3,
        saves_results: bool = False,
        selects: bool = False,
        cpu_takes_16_bits: bool = False,
        is_verified: bool = False,
    ) -> None:
        self._definition = Definition(
            name,
            _floats(name, dtypes),
            (batched,) if isinstance(batched, str) else tuple(batched),
            tolerance,
            saves_results,
            selects,
            cpu_takes_16_bits,
            is_verified,
        )
        self._reached: list[object] = []

    def triton(self, function: _Function) -> _Function:
        """It gets a `Layout` for each argument, result and residual, and returns its launches."""
        return self._attach("triton", function, "triton")

    def triton_backward(self, function: _Function) -> _Function:
        """The same, for the arguments, residuals, upstream gradients and gradients to fill."""
        return self._attach("triton_backward", function, "triton")

    def cpu(
        self, function: _Function, needs: str | None = None, optional: bool = False
    ) -> _Function:
        """It gets NumPy arrays in the order of `triton`, and fills the results and residuals.

        If it is `optional`, even `"require"` takes the plain form wherever it cannot be called.
        """
        return self._attach("cpu", function, needs, optional)

    def cpu_backward(self, function: _Function, needs: str | None = None) -> _Function:
        """It gets NumPy arrays in the order of `triton_backward`, and fills the gradients."""
        return self._attach("cpu_backward", function, needs)

    def residuals(self, function: _Function) -> _Function:
        """From the arguments' layouts, those of what the forward pass leaves for the backward."""
        return self._attach("residuals", function)

    def accepts(self, function: _Function) -> _Function:
        """From the arguments' layouts, whether the parts are right for them."""
        return self._attach("accepts", function)

    def pays(self, function: _Function) -> _Function:
        """From the arguments' layouts, whether `"auto"` should take the kernel."""
        return self._attach("pays", function)

    def examples(self, function: _Function) -> _Function:
        """It returns a list of calls to test on, each a tuple of arrays and then run-time sizes.

        Those whose shapes do not suit a call are left out. One must be left, unless the kernel
        `is_verified`.
        """
        return self._attach("examples", function)

    def _attach(self, role: str, function: _Function, *options: Any) -> _Function:
        name = self._definition.name
        if role.startswith("triton") and hasattr(function, "arg_names"):
            raise SpecError(
                f"@{name}.{role} was put on a Triton function. Put it on a plain function that "
                "returns Launch(that_function, grid, constants)."
            )
        if not (callable(function) or isinstance(function, str)):
            raise SpecError(f'{name}.{role} got {function!r}. Give a function, or "module:name".')
        parts = {**self._definition.parts, role: Part(function, *options)}
        self._definition = dataclasses.replace(self._definition, parts=parts)
        return function

    def __repr__(self) -> str:
        parts = ", ".join(self._definition.parts) or "no part"
        return f"<kernel {self._definition.name}, with {parts}>"


def definition_of(kernel: Kernel) -> Definition:
    """A new one if a part now calls other code, as it does when a notebook's cell has run again."""
    reached: dict[int, object] = {}
    pending: list[object] = [part.source for part in kernel._definition.parts.values()]
    while pending:
        if id(value := pending.pop()) not in reached:
            reached[id(value)] = value
            pending += _named_by(value)
    if [*reached] != [*map(id, kernel._reached)]:
        kernel._definition = dataclasses.replace(kernel._definition)
        kernel._reached = [*reached.values()]
    return kernel._definition


def _named_by(value: object) -> list[object]:
    """The functions and numbers of its own module. Triton and Numba wrap a function."""
    if not isinstance(value, FunctionType):
        inner = (getattr(value, name, None) for name in ("fn", "py_func"))
        return [each for each in inner if callable(each)]
    if value.__module__.partition(".")[0] in ("isolayer", "triton", *sys.stdlib_module_names):
        return []
    found = (value.__globals__.get(name) for name in names_in(value.__code__))
    return [x for x in found if callable(x) or isinstance(x, int | float) or hasattr(x, "fn")]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _floats(name: str, given: Iterable[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    if not names or not {*names} <= {*dtypes.NAMED_FLOATS}:
        raise SpecError(
            f"the kernel {name} has dtypes={given!r}. Name some of: "
            f"{', '.join(dtypes.NAMED_FLOATS)}. Ints and bools need no mention."
        )
    return names
