"""Hypothesis draws the cases: inputs, weights, masks and upstream gradients."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies
from numpy.typing import NDArray

from isolayer.conformance.shapes import admissible
from isolayer.spec import SpecError, dtypes, streams
from isolayer.spec.fields import ArrayField
from isolayer.spec.graph import Program, TracedMethod, Variant
from isolayer.spec.shapes import show
from isolayer.spec.structure import array_fields, join, label

# A style makes an array like the given one. Weights start from their initial values.
Style = Callable[[np.random.Generator, NDArray[Any]], Any]


def _scale(like: NDArray[Any]) -> float:
    return float(np.sqrt(np.mean(like**2))) or 1.0 if like.size else 1.0


def _normal(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    return _scale(like) * rng.normal(size=like.shape)


def _positive(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    return _scale(like) * rng.uniform(0.25, 2, like.shape)


def _tied(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    """Few distinct values, zero among them. Sums of these are exact, so ties stay exact."""
    return 2.0 ** np.round(np.log2(_scale(like))) * rng.integers(-2, 3, like.shape)


def _mostly_zero(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    return np.where(rng.random(like.shape) < 0.3, _normal(rng, like), 0)


def _unchanged(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    return like


def _flags(share: float) -> Style:
    return lambda rng, like: rng.random(like.shape) < share


def _dead_rows(rng: np.random.Generator, like: NDArray[Any]) -> Any:
    rows = like.shape[:1] + (1,) * (like.ndim - 1)
    return (rng.random(like.shape) < 0.7) & (rng.random(rows) < 0.6)


def _integers(low: int, high: int) -> Style:
    return lambda rng, like: rng.integers(low, high, like.shape)


_FLAG_STYLES = (*[_flags(0.5)] * 3, _flags(0.9), _flags(0.1), _dead_rows, _flags(1), _flags(0))
_INPUT_STYLES: dict[str, tuple[Style, ...]] = {
    dtypes.FLOAT: (_normal, _tied, _positive, _mostly_zero),
    dtypes.INT: (_integers(0, 3), _integers(-4, 9)),
    dtypes.BOOL: _FLAG_STYLES,
}


def _field_styles(field: ArrayField) -> tuple[Style, ...]:
    if field.dtype == dtypes.INT:
        return (_unchanged,)  # they are usually indices
    if field.dtype == dtypes.BOOL:
        return _FLAG_STYLES
    if field.role == "buffer":
        return (_positive, _unchanged)  # they are often variances or scales
    return (_normal, _tied, _unchanged, _normal)


@dataclass(frozen=True)
class Case:
    method: str
    training: bool
    arguments: Mapping[str, Any]  # float32, int64 and bool arrays, ints and Nones
    # Every field by path. Under a mask's zeros there may be any value: it must not be read.
    fields: Mapping[str, NDArray[Any]]
    is_as_built: bool  # the fields are the initial ones, so the backend should have them already
    seed: int  # for upstream gradients and rounding noise
    streams: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)  # as built

    @property
    def is_empty(self) -> bool:
        """Such a case can fail a check, but is no evidence that it passes."""
        return any(isinstance(x, np.ndarray) and not x.size for x in self.arguments.values())

    def __str__(self) -> str:
        shown = [
            f"{name}={x.dtype}{show(x.shape)}" if isinstance(x, np.ndarray) else f"{name}={x}"
            for name, x in self.arguments.items()
        ]
        return f"{self.method}({', '.join(shown + ['training=True'] * self.training)})"


def _numbers(bits: int) -> strategies.SearchStrategy[int]:
    """`integers` would mix in constants from the imported source files, so no seed would repeat."""
    flags = strategies.tuples(*[strategies.booleans()] * bits)
    return flags.map(lambda drawn: sum(flag << place for place, flag in enumerate(drawn)))


def _examples(strategy: strategies.SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    found: list[Any] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example: Any) -> None:
        found.append(example)

    collect()
    return found


def draw_cases(
    program: Program, initial: Mapping[str, NDArray[Any]], examples: int, seed: int
) -> Iterator[Case]:
    """Cases for each method of the root, in each mode and form that has code of its own."""
    for method in program.methods[program.root].values():
        for variant in method.graphs:
            if method.reads_training or not variant.training:
                yield from _method_cases(program, method, variant, initial, examples, seed)


def _method_cases(
    program: Program,
    method: TracedMethod,
    variant: Variant,
    initial: Mapping[str, NDArray[Any]],
    examples: int,
    seed: int,
) -> Iterator[Case]:
    choices = admissible(method, variant, seed)
    if not choices:
        raise SpecError(
            f"{label(program.root, '')}: no drawn shapes meet the limits of {method.name}. "
            "State its fixed sizes in @shaped."
        )
    fields = array_fields(program.root)
    paths = [program.paths[layer] for layer in program.drawing]
    positions = {join(path, streams.STREAM): streams.first_position(seed, path) for path in paths}
    arrays = len(fields) + len(method.parameters)
    # Large models reuse style numbers, since Hypothesis bounds the size of an example.
    recipes = strategies.tuples(
        _numbers(24), strategies.booleans(), *[_numbers(3)] * min(arrays, 64)
    )
    for index, (entropy, is_dirty, *numbers) in enumerate(_examples(recipes, examples, seed)):
        rng = np.random.default_rng([seed, index, entropy])
        # A tie survives a layer only if every array has few bits, which chance seldom gives.
        draw = _Drawer(rng, itertools.cycle(numbers), all_tied=index % 4 == 2)
        arguments = dict(choices[index % len(choices)])
        for parameter in method.parameters:
            if parameter.pattern and (shape := arguments[parameter.name]) is not None:
                dtype = parameter.pattern.dtype
                arguments[parameter.name] = draw(_INPUT_STYLES[dtype], np.ones(shape), dtype)
        is_as_built, values = index == 0, {}
        for path, field in fields.items():
            styles = (_unchanged,) if is_as_built else _field_styles(field)
            values[path] = draw(styles, initial[path], field.dtype)
            if field.mask and not is_dirty:
                values[path][~values[field.mask]] = 0
        case_seed = int(rng.integers(2**32))
        yield Case(
            method.name, variant.training, arguments, values, is_as_built, case_seed, positions
        )


@dataclass
class _Drawer:
    rng: np.random.Generator
    picks: Iterator[int]
    all_tied: bool

    def __call__(self, styles: tuple[Style, ...], like: NDArray[Any], dtype: str) -> NDArray[Any]:
        style = styles[next(self.picks) % len(styles)]
        style = _tied if self.all_tied and _tied in styles else style
        return np.array(style(self.rng, like), _stored_as(dtype))


def _stored_as(dtype: str) -> np.dtype[Any]:
    return dtypes.as_numpy_dtype("float32" if dtype == dtypes.FLOAT else dtype)
