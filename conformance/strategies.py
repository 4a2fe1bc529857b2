"""The Hypothesis strategies that `check` draws from, for tests of your own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from hypothesis import strategies
from hypothesis.strategies import SearchStrategy
from numpy.typing import DTypeLike

from isolayer.conformance.cases import styles
from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.generator import CaseGenerator, check_domains, numbers, recipes
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec import Layer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

__all__ = ["arrays", "cases", "shapes"]


def arrays(
    shape: tuple[int, ...], dtype: DTypeLike = float, domain: Domain | None = None
) -> SearchStrategy[Array]:
    """Draws floats with ties, zeros, kinks or a large offset; small ints; or bool masks.

    A mask may be empty or full, or have dead rows.

    >>> from hypothesis import find
    >>> from isolayer.conformance import strategies
    >>> find(strategies.arrays((2, 3), domain=(0, 1)), lambda x: x.max() <= 1).shape
    (2, 3)
    """
    kind = dtypes.parse(dtype)
    choices = styles.of_argument(kind)
    if dtypes.is_float(kind):
        choices += (styles.offset,)
    if domain is not None:
        styles.check_domain("the array", domain)

    def make(style: styles.Style, entropy: int) -> Array:
        rng, like = np.random.default_rng(entropy), np.ones(shape, stored_as(kind))
        x = np.array(style(rng, like), like.dtype)
        return x if domain is None else styles.within(domain, x, rng)

    return strategies.builds(make, strategies.sampled_from(choices), numbers(16))


def _generators(
    spec: Layer, method: str, domains: Mapping[str, Domain] | None
) -> list[CaseGenerator]:
    traced = TracedSpec(spec)
    check_domains(traced, domains or {})
    called = traced.method(method)
    return [CaseGenerator(traced, called, form, domains or {}, True) for form in called.graphs]


def shapes(
    spec: Layer, method: str = "forward", *, domains: Mapping[str, Domain] | None = None
) -> SearchStrategy[dict[str, Any]]:
    """Draws for each tensor or size a shape, an int or None, such that every `ops.require` holds.

    >>> from hypothesis import find
    >>> from isolayer.conformance import strategies
    >>> from isolayer.layers import Dense
    >>> find(strategies.shapes(Dense(4, 2)), lambda shapes: len(shapes["x"]) == 1)
    {'x': (4,)}
    """
    choices = [
        choice for generator in _generators(spec, method, domains) for choice in generator.shapes
    ]
    return strategies.sampled_from(choices).map(dict)


def cases(
    spec: Layer, method: str = "forward", *, domains: Mapping[str, Domain] | None = None
) -> SearchStrategy[Case]:
    """Draws calls of a method in either mode, with values for the fields.

    `domains` is as in `check`.

    >>> from hypothesis import find
    >>> from isolayer.conformance import strategies
    >>> from isolayer.layers import Dense
    >>> sorted(find(strategies.cases(Dense(4, 2)), lambda case: bool(case.fields)).fields)
    ['bias', 'weight']
    """
    generators = _generators(spec, method, domains)
    return strategies.builds(
        lambda generator, turn, recipe: generator.case(turn, recipe, generator.variant.training),
        strategies.sampled_from(generators),
        strategies.sampled_from(range(50)),
        recipes(len(generators[0].traced.fields)),
    )
