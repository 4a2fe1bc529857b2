"""`Verdict`: the outcome of one check on one case, and the array comparisons that fill it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from isolayer.conformance.cases.tape import Source
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.targets import Target, centred_on
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import Array

_NAN_HINT = (
    "; ops.where hides a NaN from gradients only if the expression feeds that one branch, "
    "so compute it afresh for each"
)


Comparison: TypeAlias = Callable[[Array, Target], str | None]  # how they differ, if they do
ZeroPattern: TypeAlias = tuple[Array, Target]


class Problem(NamedTuple):
    field: str | None  # a path or an argument
    text: str
    got: Array | None = None
    expected: Array | None = None
    origin: int | Source | None = None  # the output or the gradient, if it is one


@dataclass
class Verdict:
    """The outcome of one check on one case. Its comparisons add problems, and return it."""

    is_judged: bool = True
    skipped: str | None = None  # why some or all of it was not
    problems: list[Problem] = field(default_factory=list)
    error: float = 0.0  # the largest, as a share of its tolerance
    notes: list[str] = field(default_factory=list)
    has_crashed: bool = False
    patterns: dict[str, ZeroPattern] = field(default_factory=dict)

    @classmethod
    def unjudged(cls, reason: str | None = None) -> Self:
        """For a case that the check does not apply to, or must skip for a reason."""
        return cls(is_judged=False, skipped=reason)

    @classmethod
    def unless_skipped(cls, reason: str | None) -> Self:
        return cls.unjudged(reason) if reason else cls()

    @classmethod
    def left_to_values(cls) -> Self:
        note = "some cases were not judged, because the plain call fails; see values"
        return cls(is_judged=False, skipped="did not run", notes=[note])

    def add(
        self,
        field: str | None,
        text: str | None,
        got: Array | None = None,
        expected: Array | None = None,
        origin: int | Source | None = None,
    ) -> None:
        if text:
            self.problems.append(Problem(field, text, got, expected, origin))

    def has_failed_to_run(self, seen: Observation) -> bool:
        self.add(None, seen.error)
        self.has_crashed |= seen.has_crashed
        if seen.refusal:
            self.is_judged = False
            self.notes.append(seen.refusal)
        return bool(seen.error or seen.refusal)

    def compare(self, got: Array, target: Target) -> str | None:
        """Says how an array misses its tolerance, if it does, and keeps the largest error."""
        if problem := wrong_type(got, target):
            return problem
        got, expected = got.astype(np.float64), np.asarray(target.values, np.float64)
        with np.errstate(all="ignore"):
            shares = np.asarray(np.abs(got - expected) / target.tolerance)
        if not np.isfinite(shares).all():
            is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            is_same |= np.isinf(target.tolerance)
            shares = np.where(is_same, 0, np.where(np.isnan(shares), np.inf, shares))
        self.error = max(self.error, largest := float(shares.max(initial=0)))
        if largest <= 1:
            return None
        tolerance = target.tolerance[shares > 1].ravel()[:1].sum()
        within = f" to within {tolerance:.1e}" if tolerance else ""
        return first_of(shares > 1, got, expected, within)

    def outputs(self, seen: Observation, expected: Expectation, compare: Comparison) -> Self:
        if (count := len(expected.outputs)) != len(seen.outputs):
            self.add(None, f"it gives {len(seen.outputs)} outputs, and should give {count}")
            return self
        for index, (got, target) in enumerate(zip(seen.outputs, expected.outputs, strict=True)):
            if problem := compare(got, target):
                self.add(None, f"{output_name(index, seen)} {problem}", got, target.values, index)
        return self

    def gradients(self, seen: Observation, expected: Expectation, compare: Comparison) -> Self:
        for source, target in expected.gradients.items():
            if (got := seen.gradients.get(source)) is None:
                is_due = np.any(np.abs(target.values) > target.tolerance)
                problem = (
                    "it got no gradient" if is_due and not expected.gradients_skipped else None
                )
            elif problem := compare(got, target):
                problem = f"its gradient {problem}" + (_NAN_HINT if np.isnan(got).any() else "")
            self.add(source.name, problem, got, target.values, source)
        return self

    def buffers(self, arrays: Mapping[str, Array], expected: Expectation) -> Self:
        for path, target in expected.buffers.items():
            got = arrays[path]  # a port may keep a mask as floats
            if problem := self.compare(got, dataclasses.replace(target, dtype=got.dtype)):
                self.add(path, f"after the call, this buffer {problem}", got, target.values)
        return self

    def same_fields(
        self,
        what: str,
        got: Mapping[str, Array],
        given: Mapping[str, Array],
        masks: Mapping[str, str],
    ) -> Self:
        """Fields must be exactly equal, except where their mask in `masks` is false."""
        for path, array in got.items():
            where = given[masks[path]] if path in masks else True
            if problem := inequality(array, given[path], where):
                self.add(path, f"{what} {problem}", array, given[path])
        return self

    def results(self, seen: Observation, expected: Expectation) -> Self:
        """Outputs and buffers, and gradients where they are defined."""
        self.outputs(seen, expected, self.compare).buffers(seen.after_call, expected)
        return self if expected.gradients_skipped else self.gradients(seen, expected, self.compare)

    def prefixed(self, text: str) -> Self:
        self.problems = [p._replace(text=f"{text}, {p.text}") for p in self.problems]
        return self


def output_name(index: int, seen: Observation) -> str:
    if len(seen.outputs) == 1:
        return "the output"
    return f"output {seen.output_paths[index] if index < len(seen.output_paths) else index}"


def like(seen: Observation, expected: Expectation) -> Expectation:
    """The same tolerances, around what another run gave."""
    outputs = dict(enumerate(seen.outputs))
    return dataclasses.replace(
        expected,
        outputs=[centred_on(t, outputs.get(index)) for index, t in enumerate(expected.outputs)],
        buffers={p: centred_on(t, seen.after_call.get(p)) for p, t in expected.buffers.items()},
        gradients={
            source: centred_on(t, seen.gradients.get(source, np.zeros(t.values.shape, t.dtype)))
            for source, t in expected.gradients.items()
        },
    )


def wrong_shape(got: Array, target: Target) -> str | None:
    if got.shape != target.values.shape:
        return f"has shape {show(got.shape)}, should have {show(target.values.shape)}"
    return None


def wrong_type(got: Array, target: Target) -> str | None:
    if problem := wrong_shape(got, target):
        return problem
    is_int = dtypes.kind_of(got.dtype) == dtypes.kind_of(target.dtype) == dtypes.INT
    if got.dtype != target.dtype and not is_int:  # JAX's ints have 32 bits
        return f"has dtype {got.dtype}, should have {target.dtype}"
    return None


def broken_zeros(got: Array, target: Target) -> str | None:
    """Structural zeros must be exactly 0, and what is clearly not 0 must not be."""
    if got.shape != target.values.shape or dtypes.kind_of(target.dtype) != dtypes.FLOAT:
        return None
    leaked, vanished = zero_faults(got, target)
    return first_of(leaked | vanished, got, target.values)


def zero_faults(got: Array, target: Target) -> tuple[Array, Array]:
    return target.zeros & (got != 0), (got == 0) & (np.abs(target.values) > target.tolerance)


def inequality(got: Array, expected: Array, where: Array | bool = True) -> str | None:
    if got.dtype == expected.dtype and np.array_equal(got, expected):
        return None
    a, b = got.astype(np.float64), expected.astype(np.float64)
    return first_of((a != b) & ~(np.isnan(a) & np.isnan(b)) & where, a, b)


def first_of(wrong: Array, got: Array, expected: Array, suffix: str = "") -> str | None:
    if not np.any(wrong):
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    own, wanted = float(got[index]), float(expected[index])
    digits = 7 if f"{own:.6g}" != f"{wanted:.6g}" else 15
    return (
        f"at {show(index)} is {own:.{digits}g}, should be {wanted:.{digits}g}"
        f"{suffix} ({np.count_nonzero(wrong)} of {got.size} entries differ)"
    )
