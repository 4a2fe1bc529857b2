"""Models of the reference: plain objects that hold NumPy arrays."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy import asarray as to_numpy

from isolayer.backends.runtime import arguments, edits, reprs
from isolayer.backends.runtime.models import modules, places, reach
from isolayer.backends.runtime.recipes import PicklesByRecipe, set_recipe
from isolayer.backends.runtime.setup import GIVEN, BaseSetup
from isolayer.spec import Layer, SpecError
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Program
from isolayer.spec.ir.nests import flatten
from isolayer.spec.ir.signatures import flattened, in_checking_order, nested
from isolayer.spec.ir.values import Array
from isolayer.spec.methods import Parameter
from isolayer.spec.passes.frozen_fields import slot_options
from isolayer.spec.structure import array_fields, path_to, structure_of
from isolayer.spec.tracing.reference import Reference, in_reference_dtype
from isolayer.spec.tracing.tracer import trace

__all__ = ["Module", "model_class", "move", "to_numpy"]

_KINDS = {dtypes.FLOAT: float, dtypes.INT: int, dtypes.BOOL: bool}


class _Setup(BaseSetup):
    backend = "numpy"

    def convert(self, array: Array, dtype: str) -> Array:
        return np.array(in_reference_dtype(array, dtype))

    def blank(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, in_reference_dtype([], dtype).dtype)


class Module(PicklesByRecipe):
    def _build(self, layer: Layer, program: Program, setup: _Setup) -> Module:
        self._manifest, self._layer = setup.adopt(self), layer
        # Without their graphs, which cannot be pickled.
        traced = program.methods[layer].items()
        self._methods = {name: dataclasses.replace(method, graphs={}) for name, method in traced}
        structure = structure_of(layer)
        self._manifest.path_names = structure.path_names
        self._manifest.path_aliases = structure.path_aliases
        vars(self).update(structure.statics, **dict.fromkeys(structure.absent))
        for name, field in structure.arrays.items():
            initial = field.initial if isinstance(field.initial, Initializer) else GIVEN
            more = slot_options(program, layer, name) | ({} if field.saved else {"saved": False})
            setattr(
                self,
                name,
                getattr(setup, field.role)(name, field.shape, initial, field.dtype, **more),
            )
        if layer in program.drawing:
            self._stream = setup.stream()

        def built(holder: Any, path: str) -> Any:
            if isinstance(holder, dict):
                return {key: built(item, f"{path}.{key}") for key, item in holder.items()}
            if isinstance(holder, list | tuple):
                return [built(item, f"{path}.{index}") for index, item in enumerate(holder)]
            if not isinstance(holder, Layer):
                return None
            if program.paths[holder] != path_to(layer, program.paths[layer], path):
                return setup.shared(path, program.paths[holder])
            return Module()._build(holder, program, setup.at(path))

        for name, holder in structure.holders.items():
            setattr(self, name, built(holder, name))
        return self

    def __setattr__(self, name: str, value: object) -> None:
        structure = structure_of(self._layer) if "_layer" in vars(self) else None
        if structure and name in (*structure.statics, *structure.absent):
            edits.check_static(self, name, value, vars(self))
        edits.check_assignment(self, name, value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return reprs.tree(self, _heading)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"{type(self).__name__} has no field or method {name!r}")
        return functools.partial(self._run, name)

    def _run(self, method: str, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        given = getattr(type(self._layer), method).bind(*args, **kwargs)
        traced = self._methods[method]
        self._refuse_other_children()
        try:
            leaves = flattened(traced.parameters, given)
        except SpecError as error:
            arguments.refuse(self, str(error))
        for name in (parameter.name for parameter in traced.parameters if parameter.is_flag):
            leaves[name] = arguments.accept_flag(self, name, leaves[name])
        if refusal := traced.refusal(leaves):
            arguments.refuse(self, refusal)
        sizes: dict[str, Any] = {}
        for parameter in in_checking_order(traced.parameters):
            leaves[parameter.name] = self._accept(parameter, leaves[parameter.name], sizes)
        accepted = nested(traced.parameters, leaves)
        found = places(self)
        arrays = {path: place.array for path, place in found.items()}
        run = Reference(self._layer, arrays, training=training, compute=self._manifest.compute)
        result = run.run(method, accepted)
        for path, place in found.items():
            setattr(place.module, place.name, arrays[path])
        tensors, nest = flatten(result)
        return nest.filled(np.array(tensor.value) for tensor in tensors)

    def _refuse_other_children(self) -> None:
        """The reference runs the spec, and takes only arrays from its children."""
        for module in modules(self).values():
            edits.check_containers(module)
            for path, layer in structure_of(module._layer).children.items():
                given = getattr(reach(module, path), "_layer", None)
                if given is not layer and repr(given) != repr(layer):
                    problem = f"{path} was replaced, but the reference runs the spec. Change that."
                    arguments.refuse(module, problem)

    def _accept(self, parameter: Parameter, value: object, sizes: dict[str, Any]) -> Any:
        name, pattern = parameter.name, parameter.pattern
        if parameter.is_flag or (value is None and parameter.optional):
            return value
        if pattern is None:
            return arguments.check_size(self, name, value)
        if parameter.is_number:
            arguments.check_number(self, name, value)
        array = arguments.foreign_array(self, name, value, _KINDS[pattern.dtype])
        if pattern.broadcasts:
            arguments.broadcastable(
                self, name, array, pattern.entries, sizes, pattern.optional_axis
            )
        else:
            arguments.check_shape(self, name, array.shape, pattern.entries, sizes)
        return in_reference_dtype(array, pattern.dtype)


def _heading(module: Module) -> reprs.Heading:
    """The reference has no class for each layer, so this asks the spec."""
    structure = structure_of(module._layer)
    return type(module._layer).__name__, {**structure.statics, **dict.fromkeys(structure.absent)}


def model_class(program: Program) -> tuple[type, dict[str, Array]]:
    """A class that takes the keywords of `lower`, and the arrays that the spec was given."""

    def __init__(self: Module, **options: Any) -> None:
        self._build(program.root, program, _Setup(**options, compute=program.compute))

    cls = type(type(program.root).__name__, (Module,), {"__init__": __init__})
    set_recipe(cls, _class_of, program.root, program.compute)
    initials = {path: field.initial for path, field in array_fields(program.root).items()}
    return cls, {path: x for path, x in initials.items() if not isinstance(x, Initializer)}


def _class_of(spec: Layer, compute: str | None = None) -> type:
    return model_class(trace(spec, compute=compute))[0]


def move(model: Module, device: object) -> Module:
    if device != "cpu":
        raise SpecError(f'the reference cannot move to {device!r}. Its only device is "cpu".')
    return model
