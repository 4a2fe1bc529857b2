"""`BoundKernel`: a kernel with the keywords and the shapes that one plain form gives it.

A bridge hands it flat lists of arrays. The forward pass takes the arguments, and gives results and
then residuals. The backward pass takes the arguments, what was saved and the float results'
cotangents, and gives the float arguments' gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from isolayer.spec.errors import SpecError, failing_line
from isolayer.spec.ir.values import Array
from isolayer.spec.kernel import Definition

_T = TypeVar("_T")
Sizes: TypeAlias = tuple[int, ...]
Example: TypeAlias = tuple[Sequence[Array], Sizes]
# For each float argument, whether anything will read its gradient. None stands for all.
Needed: TypeAlias = Sequence[bool] | None
_KEYWORDS = {"pays": ["context"], "cpu": ["threads"], "cpu_backward": ["threads", "needed"]}


class Layout(NamedTuple):
    """A dense row-major array without its values, as a kernel's Triton parts get each one.

    Make one for a residual, or for scratch memory that launches share.

    >>> from isolayer.kernels import Layout
    >>> x = Layout((2, 3, 4), "float32")
    >>> x.size, x.ndim, x.stride(0), x.stride()
    (24, 3, 12, (12, 4, 1))
    """

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Array) -> Layout:
        return cls(array.shape, array.dtype.name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def stride(self, axis: int | None = None) -> Any:
        """In entries, as in PyTorch: that of one axis, or of all."""
        strides = tuple(math.prod(self.shape[at + 1 :]) for at in range(self.ndim))
        return strides if axis is None else strides[axis]


class LaunchError(RuntimeError):
    """A Triton kernel could not be compiled or started."""


class MachineError(LaunchError):
    """No Triton kernel can run on this machine. The message names the cause and the fix."""


def well_formed(layout: Layout) -> Layout:
    """For one that a part has made. Each framework would forgive other mistakes."""
    if not (isinstance(layout.shape, tuple | list) and isinstance(layout.dtype, str)):
        raise LaunchError(f'it makes {layout!r}. Write one as Layout((rows,), "float32")')
    return layout


def described(error: BaseException) -> str:
    """With the user's line that raised it, unless it names its place itself."""
    if isinstance(error, LaunchError | SpecError):
        return str(error)
    line = failing_line(error)
    return f"{type(error).__name__}: {error}" + (f", at {line.quoted()}" if line else "")


@contextmanager
def as_launch_error() -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        raise LaunchError(described(error)) from error


class Context(NamedTuple):
    """What a kernel's `pays` gets, if it has a keyword `context`."""

    device: str  # "cpu" or "gpu"
    is_compiled: bool  # whether the plain form would be
    overhead: float  # of reaching a CPU kernel, as a share of PyTorch's


class Roles(NamedTuple):
    """Which arrays of a call take part in its derivatives."""

    arguments: int
    floats: tuple[int, ...]  # positions among the arguments
    results: int
    float_results: tuple[int, ...]
    first_saved: int  # the backward pass gets the forward pass's outputs from this one on

    @property
    def is_differentiable(self) -> bool:
        return len(self.floats) > 0 and len(self.float_results) > 0

    def of_floats(self, plain: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
        """The plain form from floats to floats, with the other arguments held fixed."""

        def function(*floats: Any) -> tuple[Any, ...]:
            results = plain(*replaced(arguments, self.floats, floats))
            return tuple(picked(results, self.float_results))

        return function


def picked(items: Sequence[_T], positions: Sequence[int]) -> list[_T]:
    return [items[at] for at in positions]


def replaced(items: Sequence[_T], positions: Sequence[int], new: Sequence[_T]) -> list[_T]:
    found = list(items)
    for at, item in zip(positions, new, strict=True):
        found[at] = item
    return found


class Slot(NamedTuple):
    """One array of a part's parameters."""

    name: str  # for messages
    layout: Layout | None  # None if the array is absent
    is_residual: bool = False


class BoundKernel:
    """`fits` and `results` take the arguments' layouts, and then the run-time sizes."""

    def __init__(
        self,
        definition: Definition,
        arguments: Sequence[str],
        sizes: Sequence[str],
        fits: Callable[..., bool],
        results: Callable[..., Sequence[tuple[Any, ...]]],
        options: Mapping[str, Any],
        absent: Sequence[int] = (),
    ) -> None:
        self.definition, self.name = definition, definition.name
        self.arguments, self.sizes, self.options = (*arguments,), (*sizes,), dict(options)
        self.fits, self._results, self._absent = fits, results, (*absent,)
        self.batched = tuple(name in definition.batched for name in arguments)
        self._loaded: dict[str, tuple[Callable[..., Any], list[str]]] = {}
        for role in {"accepts", "pays", "residuals"} & {*definition.parts}:
            self._load(role)  # torch.compile traces these

    def _load(self, role: str) -> None:
        part, extra = self.definition.parts[role], _KEYWORDS.get(role, ())
        self._loaded[role] = part.load(), part.keywords([*self.options, *self.sizes, *extra])

    def call(self, role: str, arrays: Sequence[Any], sizes: Sizes, **extra: object) -> Any:
        """Runs one of its parts, with the keywords that that names."""
        if role not in self._loaded:
            self._load(role)
        function, names = self._loaded[role]
        offered = {**extra, **self.options, **dict(zip(self.sizes, sizes, strict=False))}
        return function(*arrays, **{name: offered[name] for name in names if name in offered})

    def _with_absent(self, items: Sequence[_T]) -> list[_T | None]:
        found: list[_T | None] = list(items)
        for at in self._absent:
            found.insert(at, None)
        return found

    def misfit(self, layouts: Sequence[Layout], sizes: Sizes) -> str | None:
        """A user may have replaced a field, and no kernel checks an index."""
        if not self.fits(*layouts, *sizes):
            return "one of its arrays does not have the declared shape"
        if "accepts" in self._loaded and not self.call(
            "accepts", self._with_absent(layouts), sizes
        ):
            return "its `accepts` refuses these arrays"
        return None

    def pays(self, layouts: Sequence[Layout], sizes: Sizes, context: Context) -> bool:
        if "pays" not in self._loaded:
            return True
        return self.call("pays", self._with_absent(layouts), sizes, context=context)

    def results(self, layouts: Sequence[Layout], sizes: Sizes) -> list[Layout]:
        """A result with several dtypes has the one that they promote to."""
        found = []
        for shape, dtype, *others in self._results(*layouts, *sizes):
            for other in others:
                if other != dtype:
                    dtype = "float64" if "float64" in (dtype, other) else "float32"
            found.append(Layout(shape, "int64" if dtype == "int" else dtype))
        return found

    def roles(self, layouts: Sequence[Layout], sizes: Sizes) -> Roles:
        results = self.results(layouts, sizes)
        return Roles(
            len(layouts),
            tuple([at for at, x in enumerate(layouts) if x.is_float]),
            len(results),
            tuple([at for at, y in enumerate(results) if y.is_float]),
            0 if self.definition.saves_results else len(results),
        )

    def _residuals(self, layouts: Sequence[Layout], sizes: Sizes) -> list[Slot]:
        if self.definition.selects:
            return [Slot("the flags", Layout(layouts[0].shape, "bool"))]
        if "residuals" not in self._loaded:
            return []
        found = self.call("residuals", self._with_absent(layouts), sizes)
        found = [found] if found is None or isinstance(found, Layout) else found
        if not all(each is None or isinstance(each, Layout) for each in found):
            raise LaunchError(f"its `residuals` returns {found!r}. Return a list of Layouts")
        found = [each and well_formed(each) for each in found]
        return [Slot(f"residual {at}", each, is_residual=True) for at, each in enumerate(found)]

    def slots(
        self, inputs: Sequence[Layout], sizes: Sizes, backward: bool
    ) -> tuple[list[Slot], list[Slot]]:
        """The arrays that one pass reads, and those that it fills."""
        layouts, absent = inputs[: len(self.arguments)], Slot("an absent array", None)
        arguments = [x or absent for x in self._with_absent([*map(Slot, self.arguments, layouts)])]
        found = self.results(layouts, sizes)
        names = [f"result {at}" for at in range(len(found))] if found[1:] else ["the result"]
        results, residuals = [*map(Slot, names, found)], self._residuals(layouts, sizes)
        if not backward:
            return arguments, results + residuals
        saved = results + residuals if self.definition.saves_results else residuals
        floats = ((name, y) for name, y in zip(names, found, strict=True) if y.is_float)
        upstream = [Slot(f"the upstream gradient of {name}", y) for name, y in floats]
        gradients = [
            Slot(f"the gradient of {name}", x) for name, x, _ in arguments if not x or x.is_float
        ]
        return arguments + saved + upstream, gradients

    def outputs(self, inputs: Sequence[Layout], sizes: Sizes, backward: bool) -> list[Layout]:
        return [slot.layout for slot in self.slots(inputs, sizes, backward)[1] if slot.layout]

    def backward_inputs(self, layouts: Sequence[Layout], sizes: Sizes) -> tuple[Layout, ...]:
        return tuple(slot.layout for slot in self.slots(layouts, sizes, True)[0] if slot.layout)

    def takes_as_rows(
        self, layouts: Sequence[Layout], sizes: Sizes, is_shared: Sequence[bool], rows: int
    ) -> bool:
        """Whether one call can serve a `vmap`, with one more leading axis on batched arguments."""
        if not all(own or shared for own, shared in zip(self.batched, is_shared, strict=False)):
            return False
        pairs = zip(layouts, self.batched, strict=True)
        longer = [Layout((rows, *x.shape), x.dtype) if is_own else x for x, is_own in pairs]
        if not any(self.batched) or self.misfit(longer, sizes):
            return False
        before, after = (self.outputs(each, sizes, False) for each in (layouts, longer))
        return [(rows, *y.shape) for y in before] == [tuple(y.shape) for y in after]

    def with_rows(self, layouts: Sequence[Layout], rows: int) -> list[Layout]:
        """With another length for the first axis of each batched argument."""
        pairs = zip(layouts, self.batched, strict=True)
        return [Layout((rows, *x.shape[1:]), x.dtype) if is_own else x for x, is_own in pairs]

    def takes_in_shards(self, layouts: Sequence[Layout], sizes: Sizes, count: int) -> bool:
        """Whether it takes each of `count` parts of the first axis, and the results join up."""
        rows, *others = {x.shape[0] for x, own in zip(layouts, self.batched, strict=True) if own}
        shard = self.with_rows(layouts, rows // count)
        if others or self.misfit(shard, sizes):
            return False
        joined = [
            (*(n * count for n in y.shape[:1]), *y.shape[1:]) for y in self.results(shard, sizes)
        ]
        return all(joined) and joined == [tuple(y.shape) for y in self.results(layouts, sizes)]

    def examples(self) -> list[Example]:
        """Those that it brings itself, and that fit: a form fixes ranks, and each size of 1."""
        if "examples" not in self.definition.parts:
            return []
        count, found = len(self.arguments), list[Example]()
        for call in self.call("examples", [], ()):
            given = [x for at, x in enumerate(call) if at not in self._absent]
            if len(given) == count + len(self.sizes) and all(x is not None for x in given):
                found.append(([*map(np.asarray, given[:count])], tuple(given[count:])))
        return [(own, sizes) for own, sizes in found if self.fits(*map(Layout.of, own), *sizes)]


def in_slots(slots: Sequence[Slot], arrays: Sequence[_T]) -> list[_T | None]:
    """With None for each absent one."""
    given = iter(arrays)
    return [next(given) if slot.layout else None for slot in slots]
