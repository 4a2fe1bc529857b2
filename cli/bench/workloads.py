"""`Workload`: a method of a spec with the shapes to time it on, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from isolayer.backends.live.timed_call import MethodCall
from isolayer.backends.runtime.setup import rounded
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.integers import with_wide_integers
from isolayer.conformance.cases.realistic_shapes import Given, realistic_shapes
from isolayer.conformance.cases.shapes import (
    Shapes,
    admissible_shapes,
    entries,
    size_names,
    with_entries,
)
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec import Layer, SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.graph import Program, TracedMethod, Variant
from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.signatures import arguments_of
from isolayer.spec.ir.values import Array
from isolayer.spec.methods import Parameter
from isolayer.spec.structure import array_fields
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace


class Input(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    greatest: int = 1  # of an int
    stored: str | None = None  # its kind of int, if that is declared
    value: float | None = None  # of a `float` argument

    def drawn(self, rng: np.random.Generator, precision: str) -> Array:
        if self.value is not None:
            return rounded(np.asarray(self.value), precision)
        if self.dtype == dtypes.INT:
            return np.asarray(rng.integers(self.greatest + 1, size=self.shape), self.stored)
        if self.dtype == dtypes.BOOL:
            return np.asarray(rng.random(self.shape) < 0.9)
        return rounded(rng.standard_normal(self.shape, np.float32), precision)


class Workload(NamedTuple):
    spec: str
    method: str
    inputs: Mapping[str, Input]
    sizes: Mapping[str, int]  # the arguments that are ints or flags
    kernels: Sequence[str]
    reads_training: bool
    has_gradients: bool
    nests: Mapping[str, Nest]  # the arguments whose inputs go by their paths

    def __str__(self) -> str:
        shown = [f"{name}={x.stored or x.dtype}{show(x.shape)}" for name, x in self.inputs.items()]
        shown += [f"{name}={size}" for name, size in self.sizes.items()]
        return f"{self.spec}.{self.method}({', '.join(shown)})"

    def call(self, precision: str, training: bool) -> MethodCall:
        rng = np.random.default_rng(0)
        arrays = {name: x.drawn(rng, precision) for name, x in self.inputs.items()}
        training &= self.reads_training
        return MethodCall(self.method, arrays, self.sizes, training, self.nests)


def workloads_of(
    specs: Mapping[str, Layer], methods: Sequence[str], given: Given
) -> Iterator[Workload]:
    """With no `methods`, each spec's `forward`, or every method of one that has none."""
    programs = {name: trace(spec) for name, spec in specs.items()}
    public = {
        name: {key: x for key, x in program.methods[program.root].items() if key[0] != "_"}
        for name, program in programs.items()
    }
    _require_known("method", methods, [key for own in public.values() for key in own])
    chosen = [
        (name, own[key])
        for name, own in public.items()
        for key in dict.fromkeys(methods or (["forward"] if "forward" in own else own))
        if key in own
    ]
    _require_known("size", [*given], [x for _, method in chosen for x in size_names(method)])
    return (_workload(name, programs[name], method, given) for name, method in chosen)


def _require_known(option: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in (name for name in names if name not in known):
        fix = f"Use one of: {', '.join(map(repr, sorted({*known})))}." if known else "Leave it out."
        raise SpecError(f"--{option} names {name!r}, which nothing that is timed has. {fix}")


def _workload(name: str, program: Program, method: TracedMethod, given: Given) -> Workload:
    variant = Variant(False, _absent(method, given))
    try:
        shapes = realistic_shapes(method, variant.absent, given)
    except SpecError as error:
        options = " ".join(f"--size {size}=N" for size in sorted(size_names(method)))
        raise SpecError(
            f"{name}.{method.name}: no sizes were found that meet its limits: {error} "
            f"Give sizes that do, with {options}; or choose other specs with --layer."
        ) from None
    passed = [p for p in method.parameters if p.name not in variant.absent]
    inputs = {
        p.name: Input(p.pattern.dtype, shapes[p.name], stored=p.pattern.stored, value=_value(p))
        for p in passed
        if p.pattern
    }
    flags = {p.name: p.name not in variant.absent for p in method.parameters if p.is_flag}
    if any(x.dtype == dtypes.INT for x in inputs.values()):
        small = min([shapes, *with_entries(admissible_shapes(method, variant, 0))], key=entries)
        inputs = _with_ranges(program.root, method.name, inputs, small | flags)
    varies = any(x.dtype == dtypes.FLOAT for x in inputs.values())
    varies |= any(field.role == "trainable" for field in array_fields(program.root).values())
    gives_floats = any(dtypes.is_float(y.type.dtype) for y in method.graphs[variant].results)
    return Workload(
        name,
        method.name,
        inputs,
        {p.name: shapes[p.name] for p in passed if p.is_size} | flags,
        [*dict.fromkeys(form.name for form in kernel_forms(program))],
        method.reads_training,
        varies and gives_floats,
        {x.name: _portable(x.nest) for x in arguments_of(passed) if not x.nest.is_leaf},
    )


def _value(parameter: Parameter) -> float | None:
    usual = parameter.default if isinstance(parameter.default, float) else 1.0
    return usual if parameter.is_number else None


def _portable(nest: Nest) -> Nest:
    """With plain tuples for named ones, whose classes a worker could not import. Paths stay."""
    members = tuple(map(_portable, nest.members))
    if fields := getattr(nest.kind, "_fields", None):
        return Nest(tuple, members, fields)
    return Nest(nest.kind, members, nest.keys)


def _absent(method: TracedMethod, given: Given) -> frozenset[str]:
    """Every optional argument that may be left out, unless only it has a given size.

    Flags have their defaults.
    """
    on = {p.name for p in method.parameters if p.is_flag and p.default is True}

    def merit(absent: frozenset[str]) -> tuple[int, int]:
        return len(size_names(method, absent) & given.keys()), len(absent - on) - len(absent & on)

    return max((variant.absent for variant in method.graphs), key=merit)


def _with_ranges(
    spec: Layer, method: str, inputs: Mapping[str, Input], shapes: Shapes
) -> dict[str, Input]:
    """Ints reach as far as the spec indexes with them, which a small case shows."""
    rng = np.random.default_rng(0)
    arrays = {k: x._replace(shape=shapes[k]).drawn(rng, "float32") for k, x in inputs.items()}
    wide = with_wide_integers(TracedSpec(spec), Case(shapes | arrays, method), {}).arguments
    return {k: x._replace(greatest=int(wide[k].max(initial=0))) for k, x in inputs.items()}
