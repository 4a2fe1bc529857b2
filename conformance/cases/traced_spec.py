"""`TracedSpec`: a spec with its graphs, its fields and their initial values."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from isolayer.backends.lowering import model_maker
from isolayer.backends.runtime import models
from isolayer.conformance.cases.arrays import LAYOUTS, stored_as
from isolayer.conformance.cases.case import Case, shapes_of
from isolayer.conformance.cases.costs import Cost, cost_of
from isolayer.conformance.cases.shapes import Label, run_time_axes
from isolayer.spec import Layer, SpecError
from isolayer.spec.fields import checked_initial
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.graph import Apply, Graph, TracedMethod, Variant
from isolayer.spec.ir.signatures import arguments_of, flattened, nested
from isolayer.spec.ir.values import Array, join
from isolayer.spec.methods import Parameter
from isolayer.spec.structure import array_fields
from isolayer.spec.tracing.tracer import trace

_LARGE = 256
Form: TypeAlias = tuple[str, Variant]  # a method, in one mode and with one set of arguments


class TracedSpec:
    def __init__(
        self, spec: Layer, seed: int = 0, compute: str | None = None, has_chance: bool = True
    ) -> None:
        self.has_chance = has_chance
        self.spec, self.seed, self.program = spec, seed, trace(spec, compute=compute)
        self.fields = array_fields(spec)
        self.masks = {path: field.mask for path, field in self.fields.items() if field.mask}
        self._make_reference = model_maker(self.program, "numpy")
        self.initial = {
            path: models.read(place).astype(stored_as(self.fields[path].dtype))
            for path, place in models.places(self.reference()).items()
            if place.slot.is_field
        }
        self.weights = sum(x.size for x in self.initial.values())
        paths = [self.program.paths[layer] for layer in self.program.drawing]
        self.streams = {join(p, streams.STREAM): streams.first_position(seed, p) for p in paths}
        own = self.program.methods[spec].items()
        self.methods = {name: method for name, method in own if not name.startswith("_")}

    def reference(self, seed_offset: int = 0) -> Any:
        """A new model on the NumPy backend."""
        options = {"dtype": "float32", "kernels": "off", "random": "portable"}
        return self._make_reference(seed=self.seed + seed_offset, **options)

    def method(self, name: str) -> TracedMethod:
        if name not in self.methods:
            raise SpecError(f"there is no method {name!r}. Use one of: {', '.join(self.methods)}.")
        return self.methods[name]

    def variant(self, case: Case) -> Variant:
        """Modes that have the same code are one variant."""
        absent = frozenset(name for name, x in case.arguments.items() if x is None or x is False)
        return Variant(case.training and self.methods[case.method].reads_training, absent)

    def form(self, case: Case) -> Form:
        """Cases of one form run the same code."""
        return case.method, self.variant(case)

    def graph(self, case: Case) -> Graph:
        return self.methods[case.method].graphs[self.variant(case)]

    def cost(self, case: Case) -> Cost:
        return cost_of(self.graph(case), shapes_of(case))

    def run_time_axes(self, case: Case) -> dict[Label, dict[str, list[int]]]:
        return run_time_axes(self.methods[case.method], shapes_of(case))

    def is_large(self, case: Case) -> bool:
        """Whether a run-time size is far above the usual ones."""
        sizes = [x for x in case.arguments.values() if isinstance(x, int)]
        for places in self.run_time_axes(case).values():
            sizes += [case.arguments[name].shape[axes[0]] for name, axes in places.items()]
        return max(sizes, default=0) > _LARGE

    def arrays(self, case: Case) -> dict[str, Array]:
        """The value of every field in a case."""
        return {**self.initial, **case.fields}

    def saved_arrays(self, case: Case) -> dict[str, Array]:
        return {path: x for path, x in self.arrays(case).items() if self.fields[path].saved}

    def applied(self) -> list[Apply]:
        """Every use of an op, in any layer."""
        nodes = (node for layer in self.program.paths for node in self.program.nodes(layer))
        return [node for node in nodes if isinstance(node, Apply)]

    def checked(self, case: Case) -> Case:
        """A user's case, with every argument named and every array in its stored dtype."""
        if not (isinstance(case, Case) and isinstance(case.arguments, Mapping)):
            raise SpecError(
                f'{case!r} is not a Case with arguments by name. Write Case({{"x": array}}).'
            )
        if case.layout not in LAYOUTS:
            raise SpecError(f"layout={case.layout!r} is unknown. Use one of: {', '.join(LAYOUTS)}.")
        if not isinstance(case.seed, Integral) or case.seed < 0:
            raise SpecError(f"a case has seed={case.seed!r}. Give a whole number from 0 up.")
        if not (isinstance(case.loss_scale, Real) and 0 <= float(case.loss_scale) < math.inf):
            raise SpecError(
                f"a case has loss_scale={case.loss_scale!r}. Give a finite number from 0 up."
            )
        parameters = self.method(case.method).parameters
        whole = getattr(type(self.spec), case.method).bind(**_by_name(parameters, case.arguments))
        # The reference says what is wrong with an argument.
        getattr(self.reference(), case.method)(**whole, training=case.training)
        leaves = flattened(parameters, whole)
        arguments = {p.name: _as_stored(p, leaves[p.name]) for p in parameters}
        fields = {}
        for path, given in case.fields.items():
            if (field := self.fields.get(path)) is None:
                raise SpecError(f"{path!r} is no field. Use one of: {', '.join(self.fields)}.")
            try:
                values = checked_initial(given, field.shape, field.dtype)
            except SpecError as error:
                raise SpecError(f"the case's field {path!r}: {error}") from None
            fields[path] = np.array(values, stored_as(field.dtype))
        scale = float(case.loss_scale)
        return dataclasses.replace(case, arguments=arguments, fields=fields, loss_scale=scale)

    def rounded(self, case: Case, precision: str) -> Case:
        """With numbers that a model of this precision holds exactly."""
        if precision == "float32":
            return case
        narrow = dtypes.as_numpy_dtype(precision)
        arguments = {
            name: x.astype(narrow) if getattr(x, "dtype", None) == np.float32 else x
            for name, x in case.arguments.items()
        }
        fields = {
            path: x.astype(narrow).astype(x.dtype) if self.fields[path].dtype == dtypes.FLOAT else x
            for path, x in self.arrays(case).items()
        }
        return dataclasses.replace(case, arguments=arguments, fields=fields)


def _by_name(parameters: Sequence[Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    """Puts the arrays that go by path into their nests."""
    arguments = dict(given)
    for name, nest, leaves in arguments_of(parameters):
        paths = [leaf.name for leaf in leaves]
        if nest.is_leaf or arguments.keys().isdisjoint(paths):
            continue
        if name in arguments or not arguments.keys() >= {*paths}:
            raise SpecError(f"give the case either {name}, or each of {', '.join(paths)}.")
        arguments |= nested(leaves, {path: arguments.pop(path) for path in paths})
    return arguments


def _as_stored(parameter: Parameter, given: Any) -> Any:
    """A Python float stays one, and an array of ints keeps its dtype."""
    if given is None:
        return None
    if parameter.pattern is None:
        return bool(given) if parameter.is_flag else int(given)
    if parameter.is_number and type(given) in (int, float):
        return float(given)
    dtype = parameter.pattern.dtype
    if dtype == dtypes.INT and isinstance(given, np.ndarray) and given.dtype.kind in "iu":
        return np.array(given)
    return np.array(given, stored_as(dtype))
