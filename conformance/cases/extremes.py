"""Cases with special values (NaN, infinities, tiny inputs) and with large sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from isolayer.conformance.cases import styles
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.generator import CaseGenerator, Recipe
from isolayer.conformance.cases.integers import with_wide_integers
from isolayer.conformance.cases.shapes import Shapes, entries
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

# Powers of two, which change no rounding. Beside 1, float32 keeps 8 bits of the first scale and
# none of the second; the fourth power of either is still in its range.
_TINY_SCALES = 2.0**-16, 2.0**-28
_LOSS_SCALE = 2.0**20  # past float16's range, as a loss scaler makes it


class SpecialCase(NamedTuple):
    what: str
    shapes: Shapes
    draw: Callable[[], Case]


def special_cases(generator: CaseGenerator) -> Iterator[SpecialCase]:
    """The special cases, the most telling first, in shapes that the usual cases have too."""
    at, present = generator.shape_at(1), generator.shapes[0]
    kinds = {p.name: p.pattern.dtype for p in generator.method.parameters if p.pattern}
    kinds = {name: kind for name, kind in kinds.items() if present[name] is not None}
    floats = [name for name, kind in kinds.items() if dtypes.is_float(kind)]
    free = [name for name in floats if name not in generator.domains]  # no domain holds a NaN

    def special(
        what: str, change: Callable[..., Case], *details: object, at: int = at
    ) -> SpecialCase:
        shapes, training = generator.shapes[at], generator.mode_at(at)
        return SpecialCase(
            what, shapes, lambda: change(_plain(generator, shapes, training, what), *details)
        )

    if dtypes.INT in kinds.values():
        most = max(range(len(generator.shapes)), key=lambda at: entries(generator.shapes[at]))
        widened = functools.partial(with_wide_integers, generator.traced, domains=generator.domains)
        yield special("wide integers", widened, at=most)
    yield from (special("NaN", _with_value, name, math.nan) for name in free)
    yield special(
        "large upstream gradients", functools.partial(dataclasses.replace, loss_scale=_LOSS_SCALE)
    )
    for scale, infinity in zip(_TINY_SCALES[::-1], (-math.inf, math.inf), strict=True):
        if floats:
            yield special("tiny inputs", _tiny, generator, floats, scale)
        yield from (special("infinities", _with_value, name, infinity) for name in free)


def large_case(generator: CaseGenerator, shapes: Shapes) -> Case:
    case = _plain(generator, shapes, generator.variant.training, str(shapes))
    return with_wide_integers(generator.traced, case, generator.domains)


def _plain(generator: CaseGenerator, shapes: Shapes, training: bool, name: str) -> Case:
    """Normal numbers, in the arguments and in the fields."""
    return generator.case(1, Recipe(sum(name.encode()), False, [0]), training, shapes)


def _with_value(case: Case, name: str, value: float) -> Case:
    """In a few entries, so that the others show how far it spreads. Gradients are not defined."""
    rng, x = np.random.default_rng(case.seed), np.array(case.arguments[name])
    rows = x.reshape(len(x) if x.ndim > 1 else 1, -1) if x.size else ()
    for row in rows[: 2 if len(rows) > 2 else 1]:
        row[rng.integers(len(row))] = value
    if value == -math.inf and len(rows) > 3:  # as a row of scores is, where all is masked
        x[(2, *[0] * (x.ndim - 2))] = value
    return dataclasses.replace(case, arguments={**case.arguments, name: x}, loss_scale=0)


def _tiny(case: Case, generator: CaseGenerator, names: list[str], scale: float) -> Case:
    """A field that starts at 0 stays there, since a drawn bias would drown the inputs."""
    rng = np.random.default_rng(case.seed)

    def scaled(name: str) -> Array:
        x, domain = case.arguments[name], generator.domains.get(name, (0, 0))
        small = np.asarray(x * scale, x.dtype)
        if callable(domain):
            return styles.within(domain, small, rng)
        return small if domain[0] <= 0 <= domain[1] else x

    arguments = {**case.arguments, **{name: scaled(name) for name in names}}
    fields = {
        path: x
        for path, x in case.fields.items()
        if path in generator.domains or generator.traced.initial[path].any()
    }
    return dataclasses.replace(case, arguments=arguments, fields=fields)
