"""Integer arguments across the whole range that a spec indexes with."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from isolayer.conformance.cases import styles
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.cases.tape import Slot, Source, Tape
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

# An index is compared with the length of its axis, so these ops show that length too.
_BOUNDING = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_BOUNDING |= {"maximum", "minimum", "remainder", "one_hot"}
_MOST_BOUNDS, _LARGEST = 5, 2**31 - 1  # JAX's ints have 32 bits


def with_wide_integers(traced: TracedSpec, case: Case, domains: Mapping[str, Domain]) -> Case:
    """Widens each int argument as far as gives no new NaN, which an index out of range would."""
    names = [
        k for k, x in case.arguments.items() if isinstance(x, np.ndarray) and x.dtype.kind in "iu"
    ]
    if not names:
        return case
    rng, tape = np.random.default_rng([case.seed, 2]), Tape(traced, case)
    bounds, most = {name: _bounds(tape, name) for name in names}, _count_unsound(tape)
    del tape

    def changed(name: str, x: Array) -> Case:
        return dataclasses.replace(case, arguments={**case.arguments, name: x})

    for name in names:
        like, domain = case.arguments[name], domains.get(name, (-math.inf, math.inf))
        if not callable(domain) and all(map(math.isfinite, domain)):
            ends = [math.floor(domain[1]), math.ceil(domain[0])]
            case = changed(name, _with_entries(styles.within(domain, like, rng), ends, rng))
            continue
        own = bounds[name]
        tries = [(own[:n], signed) for n in range(len(own), 0, -1) for signed in (True, False)]
        for reached, signed in tries:
            x = _spanning(like, reached, signed, rng)
            x = styles.within(domain, x, rng) if callable(domain) else np.clip(x, *domain)
            limits = np.iinfo(like.dtype)
            x = np.clip(x, max(limits.min, -_LARGEST), min(limits.max, _LARGEST))
            wider = changed(name, np.asarray(x).astype(like.dtype))
            if _count_unsound(Tape(traced, wider)) <= most:
                case = wider
                break
    return case


def _bounds(tape: Tape, name: str) -> list[int]:
    """What the argument is compared with, from the least up; and a bound beyond them all."""
    scales = {slot: 1 for slot, source in tape.sources.items() if source == Source(name, False)}
    found = set()
    for step in tape.steps:
        scale = max((scales.get(x, 0) for x in step.operands if isinstance(x, Slot)), default=0)
        if not scale:
            continue
        others = (getattr(x, "value", x) for x in step.operands if x not in scales)
        sizes = [int(np.abs(x).max(initial=0)) for x in others if np.asarray(x).dtype.kind == "i"]
        if step.op.name in _BOUNDING:
            found |= {scale * size for size in sizes}
        if step.result.dtype == dtypes.INT:  # ids // 64 may be the index
            scales[step.result] = scale * (
                max([1, *sizes]) if step.op.name == "floor_divide" else 1
            )
    bounds = sorted(bound for bound in found if 1 < bound < _LARGEST // 2)
    bounds += [2 * bound for bound in bounds[-1:]]
    return bounds if len(bounds) <= _MOST_BOUNDS else [bounds[0], *bounds[1 - _MOST_BOUNDS :]]


def _count_unsound(tape: Tape) -> int:
    ints = (step.result.value for step in tape.steps if step.result.dtype == dtypes.INT)
    overflows = sum(np.count_nonzero(np.abs(x) > _LARGEST) for x in ints)
    return int(overflows + sum(np.count_nonzero(~np.isfinite(y.value)) for y in tape.outputs))


def _spanning(like: Array, bounds: Sequence[int], signed: bool, rng: np.random.Generator) -> Array:
    x = np.asarray(rng.integers(0, rng.choice(bounds, like.shape)))
    edges = [*(bound - 1 for bound in bounds[::-1]), *bounds[:-1], 0]
    if signed:
        x, edges = np.where(rng.random(x.shape) < 0.25, -1 - x, x), [*edges, -bounds[-1]]
    return _with_entries(x, edges, rng)


def _with_entries(x: Array, entries: Sequence[int], rng: np.random.Generator) -> Array:
    count, x = min(len(entries), math.ceil(x.size / 2)), np.array(x)
    x.put(rng.choice(x.size, count, replace=False), entries[:count])
    return x
