"""The Hypothesis strategies that `check` draws from, for tests of your own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from hypothesis import strategies
from hypothesis.strategies import SearchStrategy
from numpy.typing import NDArray

from isolayer.conformance.cases import generator, styles
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.cases.traced_spec import Subject, stored_as
from isolayer.spec import Layer
from isolayer.spec.ir import dtypes

__all__ = ["arrays", "cases", "shapes"]


def arrays(
    shape: tuple[int, ...], dtype: Any = float, domain: Domain | None = None
) -> SearchStrategy[NDArray[Any]]:
    """Floats with ties, zeros, kinks or a large offset; small ints; or bool masks.

    A mask may be empty or full, or have dead rows.
    """
    kind = dtypes.parse(dtype)
    choices = styles.of_argument(kind) + (styles.offset,) * dtypes.is_float(kind)
    if domain is not None:
        styles.check_domain("the array", domain)

    def make(style: styles.Style, entropy: int) -> NDArray[Any]:
        rng, like = np.random.default_rng(entropy), np.ones(shape, stored_as(kind))
        x = np.array(style(rng, like), like.dtype)
        return x if domain is None else styles.within(domain, x, rng)

    return strategies.builds(make, strategies.sampled_from(choices), generator.numbers(16))


def _drawers(
    spec: Layer, method: str, domains: Mapping[str, Domain] | None
) -> list[generator.Drawer]:
    subject = Subject(spec)
    generator.check_domains(subject, domains or {})
    traced = subject.method(method)
    return [generator.Drawer(subject, traced, form, domains or {}, True) for form in traced.graphs]


def shapes(
    spec: Layer, method: str = "forward", *, domains: Mapping[str, Domain] | None = None
) -> SearchStrategy[dict[str, Any]]:
    """For each argument a shape, an int or None, such that every `ops.require` holds."""
    choices = [choice for drawer in _drawers(spec, method, domains) for choice in drawer.shapes]
    return strategies.sampled_from(choices).map(dict)


def cases(
    spec: Layer, method: str = "forward", *, domains: Mapping[str, Domain] | None = None
) -> SearchStrategy[Case]:
    """Calls of a method in either mode, with values for the fields. `domains` is as in `check`."""
    drawers = _drawers(spec, method, domains)
    return strategies.builds(
        lambda drawer, turn, recipe: drawer.case(turn, recipe, drawer.variant.training),
        strategies.sampled_from(drawers),
        strategies.sampled_from(range(50)),
        generator.recipes(len(drawers[0].subject.fields)),
    )
